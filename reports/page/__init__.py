"""results.html: one file that loads nothing, and whose tables need no JavaScript."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from operator import attrgetter
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from reports import findings
from reports.analysis.capacity import is_broken, is_overloaded_probe
from reports.analysis.comparability import shows_throughput
from reports.analysis.ranking import leads
from reports.analysis.ranking.rivals import split_label
from reports.grouping import group_by
from reports.page import captions, standings, styles, tables, trends, workloads
from reports.page.charts import chart_data
from reports.page.members import member_shares
from reports.regression.nightly.nights import Night
from reports.results import Results, value_of
from reports.store.cell_names import describe_load
from reports.text import answer, conclusions, score_tables, tuning, why
from reports.text.formatting import counted, number, spelled_interval

SCRIPTS = ("controls", "commands", "charts", "tradeoff", "grid", "cell", "table", "history", "main")


def render(results: Results, records: Mapping[str, Path] = {}, history: Sequence[Night] = ()) -> str:
    """The page. `records` maps a cell's id to one of its raw trial files."""
    cells = tables.in_reading_order(results.cells)
    shown = trends.recent(history)
    palette = styles.assign([*results.cells, *(cell for night in shown for cell in night.results.cells)])
    data = chart_data(results, cells, palette, records, shown)
    has_charts = data["panels"] or data["history"] or any(cell["detail"] for cell in data["cells"])
    by_workload = workloads.workloads(cells)
    environment = _environment()
    environment.globals["styles"] = palette
    return environment.get_template("page.html").render(
        results=results,
        context=tables.context(cells),
        cells=cells,
        data=data,
        answer=answer.answer(results, [each.leaders for each in by_workload if each.leaders]),
        by_workload=by_workload,
        gaps=why.gaps(each.leaders for each in by_workload if each.leaders),
        limits=why.limits(cells),
        finding_kinds=findings.KINDS.values(),
        warnings=workloads.warnings(cells),
        unranked_reasons=conclusions.unranked_by_reason(cells),
        overloads=[cell for cell in cells if is_overloaded_probe(cell)],
        invalid=[cell for cell in cells if is_broken(cell)],
        members=member_shares(cells),
        busiest=tables.busiest(cells),
        score_tables=score_tables.tables(results.scores),
        score_notes=score_tables.notes(results),
        regressions=trends.regressions(shown),
        runs_in_history=len(history),
        style=_asset("page.css"),
        payload=_inert_json(data),
        plotly=Markup((files("plotly") / "package_data/plotly.min.js").read_text("utf-8")) if has_charts else None,
        script=Markup("\n").join(_asset(f"{name}.js") for name in SCRIPTS),
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        leads=leads,
        group_by=group_by,
        value_of=value_of,
        shows_throughput=shows_throughput,
        tables=tables,
        wording=answer,
        scale=standings.scale,
        conclusions=conclusions,
        tuning=tuning,
        why=why,
        split_label=split_label,
        spelled_interval=spelled_interval,
        captions=captions,
        attribute=attrgetter,
    )
    environment.filters.update(number=number, load=describe_load)
    environment.filters.update(workload=captions.workload, hardware=captions.hardware)
    environment.globals["counted"] = counted
    return environment


def _asset(name: str) -> Markup:
    return Markup((files(__name__) / "static" / name).read_text("utf-8"))


def _inert_json(data: dict[str, Any]) -> Markup:
    """Without a "<", no text in it can end the script element that holds it."""
    return Markup(msgspec.json.encode(data).decode().replace("<", "\\u003c"))
