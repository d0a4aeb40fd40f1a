import io
import re
from pathlib import Path

import pytest
from rich.console import Console

from reports import findings
from reports.analysis.ranking.leads import leaders
from reports.export.formats import export
from reports.findings import KINDS, Kind
from reports.loading import load_results
from reports.publish import report
from reports.store.records import Finding
from reports.text.terminal import print_results

ROOT = Path(__file__).parents[2]


def effects(kind):
    applies = {
        "Never ranked": kind.ranked == "never",
        "Ranked only against its like": kind.ranked == "separately",
        "Named with a lead": kind.lead_note,
        "Counts as overload": kind.capacity == "overload",
        "Fails a capacity probe": kind.capacity == "fails the probe",
        "Ends a capacity search": kind.capacity == "ends the search",
        "Ends a sweep": kind.ends_sweep,
    }
    return ". ".join(text for text, holds in applies.items() if holds)


def table_rows(severity):
    kinds = [kind for kind in KINDS.values() if kind.severity == severity]
    return [f"| `{kind.code}` | {kind.description} | {kind.remedy.rstrip('.')} | {effects(kind)} |" for kind in kinds]


@pytest.mark.parametrize("severity", ["problem", "warning", "score warning"])
def test_the_docs_tables_are_the_declarations(severity):
    text = (ROOT / "docs" / "findings.md").read_text()
    table = re.search(rf"^\| {severity.capitalize()} \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    assert table[1].splitlines() == table_rows(severity)


def test_every_finding_is_made_from_a_declaration_and_every_declaration_is_used():
    source = "".join(path.read_text() for name in ("harness", "reports") for path in (ROOT / name).rglob("*.py"))
    assert not re.findall(r"\bFinding\(\s*f?[\"']", source)
    assert set(re.findall(r"\bfindings\.([A-Z_]+)\b", source)) - {"KINDS"} == {code.upper() for code in KINDS}


def test_a_message_ends_with_the_declared_remedy_or_a_more_exact_one():
    assert findings.ROWS_REUSED.finding("Seen.") == Finding("rows_reused", "Seen. Measure it again.")
    assert findings.ROWS_REUSED.finding("Seen.", "Add rows.").message == "Seen. Add rows."


def duel(make, warning):
    return [*make.paced("a", [2, 2.01], warnings=[warning]), *make.paced("b", [1, 1.01])]


def test_one_declaration_decides_the_verdict_the_lead_and_the_page(make, tmp_path, monkeypatch):
    def declare(severity, **effects):
        monkeypatch.setitem(KINDS, "new", Kind("new", severity, "", "", **effects))
        return report([folder], tmp_path / "report").cells

    folder = make.folder(duel(make, Finding("new", "Seen.")))
    assert not next(cell for cell in declare("problem") if cell.label == "a").valid
    assert not leaders(declare("warning", ranked="never"))
    assert leaders(declare("warning", lead_note="Doubtful", tag="a new tag", banner="Beware."))
    assert load_results(tmp_path / "report").standings[0].caveats == ["Doubtful: a."]
    page = (tmp_path / "report" / "results.html").read_text()
    assert ">a new tag<" in page and "<b>Doubtful: a.</b> Beware." in page


def test_a_stored_code_that_is_not_declared_opens_and_keeps_its_severity(make, tmp_path):
    invalid = make.paced("c", [3], problems=[Finding("future_problem", "Broken.")])
    results = report([make.folder([*duel(make, Finding("future_warning", "Odd.")), *invalid])], tmp_path)
    assert {cell.label: cell.valid for cell in results.cells} == {"a": True, "b": True, "c": False}
    assert [cell.label for cell in leaders(results.cells)[0].latency.ranked] == ["a", "b"]
    terminal = io.StringIO()
    print_results(Console(file=terminal), results)
    [markdown] = export(tmp_path, "markdown", tmp_path)
    for text in (terminal.getvalue(), markdown.read_text(), (tmp_path / "results.html").read_text()):
        assert "future_warning" in text and "future_problem" in text
