import json
from pathlib import Path
from typing import Annotated

import msgspec
import pytest
from msgspec import structs

from reports.analysis.capacity import searches
from reports.analysis.comparability import comparable
from reports.regression.compare import compare
from reports.results import CellResult, Results
from reports.store.identity import cell_id, cell_key
from reports.store.records import Cell, Part
from reports.store.trial_file import read_header

STORED = Path(__file__).parents[1] / "stored" / "v1"
REFERENCE = Path(__file__).parents[3] / "results" / "reference"


class LaterCell(CellResult, kw_only=True):
    sampling: Annotated[dict[str, float], Part.WORKLOAD] = {}
    warmup: Annotated[int | None, Part.CONDITIONS] = None


def later(cell, **fields):
    return LaterCell(**structs.asdict(cell) | fields)


@pytest.mark.parametrize("folder", [STORED, *sorted(REFERENCE.iterdir())], ids=lambda folder: folder.name)
def test_version_1_cells_keep_their_ids(folder):
    stored = json.loads((folder / "results.json").read_text())["cells"]
    assert stored
    for kind in (Cell, LaterCell):
        assert [cell_id(msgspec.convert(cell, kind)) for cell in stored] == [cell["id"] for cell in stored]


@pytest.mark.parametrize("folder", sorted(REFERENCE.iterdir()), ids=lambda folder: folder.name)
def test_a_published_run_points_to_no_records_outside_its_folder(folder):
    cells = json.loads((folder / "results.json").read_text())["cells"]
    paths = [Path(repeat["records"]) for cell in cells for repeat in cell["repeats"] if repeat.get("records")]
    assert not [path for path in paths if path.is_absolute() or ".." in path.parts]


def test_version_1_trials_keep_their_file_names():
    trials = {path.stem: read_header(path) for path in STORED.rglob("*.npz")}
    assert trials and list(trials) == [f"{cell_id(trial.cell)}-{trial.repeat}" for trial in trials.values()]


def test_every_field_of_a_cell_that_does_not_follow_from_others_has_a_part(make):
    chosen = set(Cell.__struct_fields__) - {"gpus", "unit", "named_by_size"}
    assert len(cell_key(make.trial().cell, ~Part(0))) == len(chosen)


def test_a_new_part_enters_the_id_only_when_it_is_set(make):
    cell = make.cell(make.steady())
    changes = ({}, {"warmup": 0}, {"warmup": 5}, {"sampling": {"top_p": 0.9}}, {"sampling": {"top_p": 0.5}})
    ids = [cell_id(later(cell, **change)) for change in changes]
    assert ids[0] == cell.id and len(set(ids)) == len(ids)


def test_a_new_part_reaches_ranking_capacity_and_the_gate(make):
    cell = make.cell(make.steady(), rate=1, search="capacity")
    greedy, sampled, warmed = later(cell), later(cell, sampling={"top_p": 0.9}), later(cell, warmup=5)
    assert comparable(greedy, later(cell)) and not comparable(greedy, sampled) and not comparable(greedy, warmed)
    assert searches([greedy, sampled, warmed]) == [[greedy, warmed], [sampled]]

    def gate(new):
        new.id = cell_id(new)
        return compare(Results(run=make.run(), cells=[greedy]), Results(run=make.run(), cells=[new]))

    assert gate(sampled).vanished == [greedy]
    assert gate(warmed).changes and any("differs in its content" in text for text in gate(warmed).warnings)
