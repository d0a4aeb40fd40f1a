"""`harness runs`."""

from harness.cli.options import DEFAULT_OUT, Out
from harness.cli.output import console
from harness.terminal import say


def main(out: Out = DEFAULT_OUT) -> None:
    """List the runs in --out, oldest first, with the ids and tags that other commands take."""
    from harness.plan.remask_stored import masked
    from reports.lookup import runs_in
    from reports.store.study_folder import unfinished_search
    from reports.text.run_list import run_table

    if runs := runs_in(out):
        console().print(run_table(runs, masked))
    elif unfinished := unfinished_search(out):
        say(unfinished)
    else:
        say(f"{out} holds no runs. Give another folder with --out, or start one with `harness run`.")
