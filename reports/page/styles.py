"""A colour and a marker for each label, the same in every section."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from reports.analysis.ranking.rivals import split_label
from reports.grouping import group_by
from reports.metrics.precision import quantization_settings
from reports.store.records import Cell
from reports.text.answer import engine_behind
from reports.text.formatting import counted

COLOURS = 12  # --c0 to --c11 in page.css
SHAPES = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "pentagon", "hourglass")
DASHES = ("solid", "dash", "dot", "dashdot")
RESERVED = {"vllm": 0, "sglang": 1, "llmeng": 2}
"""These keep their colour from one report to the next."""


class Style(Struct, frozen=True):
    index: int
    label: str
    engine: str  # its name, where the label does not give it away
    name: str  # the label without the run that a merge added
    detail: str  # what tells it from its namesakes
    colour: str  # a CSS variable's name
    shape: str  # both a CSS class and a plotly symbol
    dash: str


Styles = dict[tuple[str, int | None], Style]
"""By label and GPU count, which together identify an engine in a ranking."""


def assign(cells: Sequence[Cell]) -> Styles:
    """Labels that ran the same model, and so meet in a chart, share a colour only when all the colours are taken."""
    entrants = group_by(cells, lambda cell: (cell.label, cell.gpus))
    sizes = Counter(label for label, gpus in entrants if gpus)
    names = {(label, n): f"{label} ({counted(n, 'GPU')})" if n and sizes[label] > 1 else label for label, n in entrants}
    by_name = group_by(cells, lambda cell: names[cell.label, cell.gpus])
    colours = _colours(by_name)
    named = {}
    uses: Counter[str] = Counter()
    for index, (name, (cell, *_)) in enumerate(by_name.items()):
        shape, dash = SHAPES[index % len(SHAPES)], DASHES[uses[cell.engine] % len(DASHES)]
        engine, (own, run) = engine_behind(cell.label, cell.engine), split_label(name)
        precision = [setting for setting in quantization_settings(cell.settings) if run and setting not in own]
        detail = " · ".join(filter(None, (engine, *precision, run)))
        named[name] = Style(index, name, engine, own, detail, f"c{colours[name]}", shape, dash)
        uses[cell.engine] += 1
    return {entrant: named[name] for entrant, name in names.items()}


def _colours(by_name: dict[str, list[Cell]]) -> dict[str, int]:
    overall: Counter[int] = Counter()
    by_model: defaultdict[str, Counter[int]] = defaultdict(Counter)
    reserved = {RESERVED[cell.engine] for cell, *_ in by_name.values() if cell.engine in RESERVED}
    colours = {}
    for name in sorted(by_name, key=lambda name: name not in RESERVED):
        own, models = RESERVED.get(by_name[name][0].engine), {cell.model for cell in by_name[name]}
        crowding = (
            (sum(by_model[model][slot] for model in models), overall[slot], slot != own, slot in reserved, slot)
            for slot in range(COLOURS)
        )
        colours[name] = min(crowding)[-1]
        for uses in (overall, *(by_model[model] for model in models)):
            uses[colours[name]] += 1
    return colours
