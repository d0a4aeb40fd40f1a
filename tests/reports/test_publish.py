import json
import shutil

import pytest

from reports.analysis.ranking.leads import leaders
from reports.errors import ReportError
from reports.export.formats import export
from reports.loading import load_results
from reports.publish import publish, report
from reports.regression.nightly.job import add_night

THEIRS = json.dumps({"completed": 1, "output_throughput": 5})
PAGE = '<!doctype html>\n<head>\n<title>a · engine-harness</title>\n<link rel="icon" href="data:,">'

pytestmark = pytest.mark.usefixtures("stub_page")


def test_both_top_files_are_rebuilt_from_the_records(published):
    before = (published / "results.json").read_bytes()
    add_night(published / "history", load_results(published))
    (published / "results.json").unlink()
    report([], published)
    assert (published / "results.json").read_bytes() == before
    assert (published / "results.html").read_text() == "2 cells, 2 files, 1 nights"
    assert (
        load_results(published / "results.json")
        == load_results(published)
        == load_results(next((published / "runs").iterdir()))
    )


def test_a_page_that_fails_leaves_the_json_and_no_stale_page(make, published, stub_page, caplog):
    (published / "results.html").write_text(PAGE)
    stub_page.render = lambda *_: 1 / 0
    publish(published, make.folder(make.paced("c", [1])))
    assert [cell["label"] for cell in json.loads((published / "results.json").read_text())["cells"]] == ["c"]
    assert not (published / "results.html").exists() and "ZeroDivisionError" in caplog.text


def test_a_page_that_fails_leaves_a_users_page(make, published, stub_page):
    (published / "results.html").write_text("mine")
    stub_page.render = lambda *_: 1 / 0
    publish(published, make.folder(make.paced("c", [1])))
    assert (published / "results.html").read_text() == "mine"


def test_runs_merge_and_twins_are_told_apart(make, published, tmp_path):
    second = make.folder(make.paced("a", [4, 4.1]), out=tmp_path / "second")
    (tmp_path / "theirs.json").write_text(THEIRS)
    results = report([tmp_path / "theirs.json", published, second, published / "results.json"], tmp_path / "merged")
    assert (tmp_path / "merged" / "results.html").read_text() == "4 cells, 3 files, 0 nights"
    assert len({cell.id for cell in results.cells}) == 4 and len(results.merged_runs) == 2
    ranked = leaders(results.cells)[0].latency.ranked
    assert [cell.label for cell in ranked] == [f"a ({second.name})", "b", f"a ({results.run.id})"]


def test_a_folder_stands_for_the_merged_report_in_it_until_the_next_run(make, published, tmp_path):
    (tmp_path / "theirs.json").write_text(THEIRS)
    report([published / "results.json", tmp_path / "theirs.json"], published)
    assert len(load_results(published).cells) == 3
    make.folder(make.paced("c", [1]))
    assert len(load_results(published).cells) == 1


def test_inputs_are_never_destroyed(make, published, tmp_path):
    theirs = tmp_path / "results.json"
    theirs.write_text(THEIRS)
    for given in (theirs, tmp_path):
        with pytest.raises(ReportError, match="one of the inputs"):
            report([given], tmp_path)
    report([published], tmp_path)
    assert [path.read_text() for path in tmp_path.glob("results.*.json")] == [THEIRS]

    shutil.rmtree(published / "runs")
    only_copy = (published / "results.json").read_bytes()
    assert len(report([], published).cells) == 2
    with pytest.raises(ReportError, match="one of the inputs"):
        report([published, theirs], published)
    assert (published / "results.json").read_bytes() == only_copy

    (tmp_path / "results.csv").write_text(THEIRS)
    with pytest.raises(ReportError, match="one of the inputs"):
        export(tmp_path / "results.csv", "csv", tmp_path)


def test_results_that_cannot_be_rebuilt_are_kept_aside(make, published, tmp_path):
    publish(published, make.folder(make.paced("c", [1])))
    (tmp_path / "theirs.json").write_text(THEIRS)
    copy = tmp_path / "copy"
    for _ in range(2):
        report([published, tmp_path / "theirs.json"], copy)
    assert not [*published.glob("results.*.json"), *copy.glob("results.*.json")]
    only_copy = (copy / "results.json").read_bytes()
    publish(copy, make.folder(make.paced("d", [1]), out=copy))
    assert [path.read_bytes() for path in copy.glob("results.*.json")] == [only_copy]
