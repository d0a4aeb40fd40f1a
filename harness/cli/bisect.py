"""`harness bisect`."""

from typing import Annotated, Any

import typer

from harness.cli.options import ALL_FLAGS, DEFAULT_OUT, Out, option, suite_from, with_flags
from harness.cli.output import INVALID, command_line, console
from harness.suite.spec import RESULTS
from harness.terminal import say

BISECTING = "Bisecting"
_BUILD = "A shell command that builds a revision. It runs in the revision's checkout, which is also {checkout}."
_METRIC = "The figures to look at. Default: those of the gate, or capacity for that search."
_THRESHOLD = "The least loss between the ends that counts. Default: 5."


@with_flags(ALL_FLAGS)
def main(
    suite: Annotated[str | None, typer.Argument(help="A YAML file, or a built-in suite. Flags override it.")] = None,
    repo: Annotated[str | None, option(BISECTING, "DIR", "The engine's git repository.", "--repo")] = None,
    good: Annotated[str | None, option(BISECTING, "REV", "A revision from before the regression.", "--good")] = None,
    bad: Annotated[str | None, option(BISECTING, "REV", "A later revision that has it.", "--bad")] = None,
    build: Annotated[str | None, option(BISECTING, "COMMAND", _BUILD, "--build")] = None,
    metric: Annotated[list[str] | None, option(BISECTING, "M,M", _METRIC, "--metric")] = None,
    threshold: Annotated[str | None, option(BISECTING, "PERCENT", _THRESHOLD, "--threshold")] = None,
    out: Out = DEFAULT_OUT,
    track: Annotated[str | None, option(RESULTS, "swanlab", "Log throughput and memory as it goes.")] = None,
    resume: Annotated[bool, option(RESULTS, None, "Go on with the latest bisection in --out.", "--resume")] = False,
    dry_run: Annotated[bool, option(RESULTS, None, "Print the plan; build and start nothing.", "--dry-run")] = False,
    **flags: Any,
) -> None:
    """Find the commit that made an engine slower or broke it, and write bisect.json. Exits 1 if none is named."""
    from harness.studies.bisect import bisector, progress, setup
    from harness.suite.flags import apply_flags, split

    keys = {"repo": repo, "good": good, "bad": bad, "build": build, "threshold": threshold}
    given = {key: value for key, value in (keys | {"metric": metric and split(metric)}).items() if value is not None}
    asked = apply_flags(suite_from(flags, suite), given)
    if dry_run:
        say("\n".join(progress.setup_lines(setup.set_up(asked, command_line(), dry_run=True), in_full=True)))
    elif bisector.bisect(asked, command_line(), out, console(), resume=resume, track=track).first_bad is None:
        raise typer.Exit(INVALID)
