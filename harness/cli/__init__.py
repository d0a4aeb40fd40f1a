"""The `harness` command. Each command's module imports what it needs when it runs, so that --help is quick."""

import io
import logging
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from engines import PROJECT_VERSION
from engines.redact import redact
from harness.cli import bisect, calibrate, compare, engines, eval, export, history, report, run, runs, serve, tune
from harness.cli.output import BAD_INPUT, INTERRUPTED, INVALID
from harness.errors import StoppedError, bad_input_errors
from harness.terminal import Warnings, say, visible


class Commands(TyperGroup):
    """A usage error repeats what was typed, and typer prints it by itself."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = visible(message)
            raise


app = typer.Typer(
    cls=Commands,
    help="Benchmark LLM inference engines on the same requests, and check that they did the same work.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    pretty_exceptions_enable=False,
)
for module in (run, tune, eval, serve, runs, report, compare, history, bisect, export, calibrate):
    app.command(module.__name__.rpartition(".")[2])(module.main)
app.add_typer(engines.app, name="engines")


def print_version(asked: bool) -> None:
    if asked:
        say(f"harness {PROJECT_VERSION}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=print_version)] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a label or a server's message must not end a run in an ASCII locale
    logging.basicConfig(handlers=[Warnings()], level=logging.WARNING)
    try:
        app(prog_name="harness")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        if not isinstance(error, (*bad_input_errors(), StoppedError)):
            raise
        say(f"error: {redact(str(error))}", stderr=True)
        sys.exit(INVALID if isinstance(error, StoppedError) else BAD_INPUT)
