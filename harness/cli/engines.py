"""`harness engines` and `harness engines install`."""

from typing import Annotated

import typer

from harness.cli.output import console
from harness.suite.spec import Suite
from harness.terminal import say

app = typer.Typer()


@app.callback(invoke_without_command=True)
def main(context: typer.Context) -> None:
    """Show which engines can run here, and how to get the rest."""
    if context.invoked_subcommand is None:
        print_engines()


@app.command()
def install(
    name: Annotated[str, typer.Argument(help="An engine that pip can install, vllm-router or sglang-router.")],
) -> None:
    """Install an engine in an environment of its own, which later runs find."""
    from engines.launchers.process.install import install

    install(name, say)


def print_engines() -> None:
    from rich.table import Table
    from rich.text import Text

    from harness.backends import backend_for
    from harness.host.machine import hardware_name, this_machine
    from harness.plan.candidates import UnavailableError, admit
    from harness.plan.grid import expand_engines

    backend = backend_for(Suite())
    table = Table("Engine", "Here", "Version, or why not and what to do", box=None, header_style="bold")
    for engine, _ in expand_engines(backend):
        try:
            version = admit(engine, backend, assume_installed=False).version
            table.add_row(Text(engine.name), Text("yes", style="green"), Text(version or "unknown"))
        except UnavailableError as error:
            why = f"{error.skipped.reason.rstrip('.')}. {error.skipped.remedy}"
            table.add_row(Text(engine.name), Text("no", style="yellow"), Text(why, overflow="fold"))
    console().print(Text(hardware_name(this_machine(), backend.gpus)), table, sep="\n")
