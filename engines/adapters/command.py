"""Any OpenAI-compatible server, started by the user's own command."""

import shlex

from engines.settings import GPU_FACTORS
from engines.spec import Adapter, Engine, EngineError, Launch, Setting, Site

_OPERATORS = {"&&", "||", "|", ";", "&", ">", ">>", "2>&1"}


def launch(engine: Engine, site: Site) -> Launch:
    text = engine.command or ""
    which = "The command" if engine.label == "command" else f"The command of {engine.label}"
    if "{port}" not in text:
        raise EngineError(f"{which} must say where the server listens, as in --port {{port}}.")
    try:
        words = [word.replace("{port}", str(site.port)) for word in shlex.split(text)]
    except ValueError as error:
        raise EngineError(f"{which} cannot be split into words: {error}.") from None
    if operators := _OPERATORS.intersection(words):
        raise EngineError(f"{which} runs without a shell, so {min(operators)} means nothing. Use sh -c '...'.")
    env = {}
    while len(words) > 1 and "=" in words[0] and words[0].partition("=")[0].isidentifier():
        name, _, env[name] = words.pop(0).partition("=")
    # The harness cannot set these, but they say how many GPUs to hand over.
    declared = {key: value for key, value in engine.settings.items() if key in GPU_FACTORS}
    served_name = engine.settings.get("served_name", engine.model)
    return Launch(commands=(tuple(words),), served_name=served_name, env=env, effective=declared)


ADAPTER = Adapter(name="command", version="", launch=launch, generic=True, settings={"served_name": Setting(str)})
