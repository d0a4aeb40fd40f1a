"""`harness report`."""

from typing import Annotated

import typer

from harness.cli.options import DEFAULT_OUT, Out
from harness.cli.output import print_summary


def main(
    paths: Annotated[
        list[str] | None,
        typer.Argument(help="Runs by path, tag or id, results.json files, or other tools' results. Default: --out."),
    ] = None,
    out: Out = DEFAULT_OUT,
    with_records: Annotated[
        bool, typer.Option("--with-records", help="Copy the raw records into --out, so that it stands alone.")
    ] = False,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="LABEL", help="The standings' baseline. Default: the run's."),
    ] = None,
    peak: Annotated[
        float | None, typer.Option(metavar="X", help="Requests/s or sessions/s to size for. Default: the run's.")
    ] = None,
) -> None:
    """Rebuild results.json and results.html, or merge several runs into them."""
    from harness.plan.remask_stored import masked, masking
    from reports.lookup import find_input
    from reports.publish import report
    from reports.with_records import carry_records

    sources = [find_input(path, out) for path in paths or []] or [out]
    if with_records:
        sources = carry_records(sources, out, masking)
    print_summary(report(sources, out, masked, baseline, peak), out)
