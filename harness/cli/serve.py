"""`harness serve`."""

from typing import Annotated, Any

from harness.cli.options import option, suite_from, with_flags
from harness.suite.spec import ENGINES, FLAGS, TRAFFIC
from harness.terminal import say

OF_PLACES = [key for key, flag in FLAGS.items() if flag.only_on and flag.panel != TRAFFIC]


@with_flags(["engine", "settings", "models", "on", "api_key_env", *OF_PLACES])
def main(
    port: Annotated[int, option(ENGINES, "P", "On loopback. Default: 8000.", min=1, max=65535)] = 8000, **flags: Any
) -> None:
    """Start one engine with the settings that a run would give it, and keep it up."""
    from harness.run.serve import serve

    serve(suite_from(flags | {"engine": flags["engine"] or ["llmeng"]}), port, say)
