"""Which of a server's models is measured. The harness never picks one of several, nor trusts an unlisted name."""

import re
import shlex
from collections.abc import Sequence

from engines.launchers.url import api_bases, base_url
from engines.spec import Engine, ServerFacts
from harness.errors import InputError

MOST_CHOICES = 20


class ModelChoiceError(InputError):
    """Only the user can say which model is meant. Behind a command, that shows once the server has started."""


def served_model(engine: Engine, facts: ServerFacts) -> str:
    """What requests call the model. The setting served_name is taken at its word, as some servers hide their names."""
    if "served_name" in engine.settings or (engine.model and not facts.listed):
        return facts.served_name
    if not facts.listed:
        urls = [f"{base_url(engine)}{base}/models" for base in api_bases(engine)] if engine.url else ["/v1/models"]
        raise ModelChoiceError(
            f"{engine.label} names no model at {' or '.join(urls)}. Check the address, or give --model."
        )
    choices = ", ".join(facts.listed[:MOST_CHOICES])
    if len(facts.listed) > MOST_CHOICES:
        choices += f" and {len(facts.listed) - MOST_CHOICES:,} more"
    if not engine.model and len(facts.bases) != 1:
        raise ModelChoiceError(f"{engine.label} serves several models: {choices}. Choose one with --model.")
    if facts.served_name not in facts.listed:
        if len(facts.bases) == 1 and any(_is_copy_of(engine.model, each or "") for each in (*facts.bases, facts.root)):
            return facts.bases[0]
        name = facts.bases[0] if len(facts.bases) == 1 else "NAME"
        owner = re.sub(r" \w+=.*", "", engine.label)  # without its point of the grid
        setting = shlex.quote(f"{owner}.served_name={name}")
        raise ModelChoiceError(
            f"{engine.label} does not list {engine.model}, but {choices}. Give a listed name with --model. "
            f"If it serves {engine.model} under another name, or without listing it, add: --set {setting}"
        )
    return facts.served_name


def check_adapters(names: Sequence[str], listed: Sequence[str]) -> None:
    """Some servers answer to any name, with the base model. SGLang also calls an adapter BASE:NAME."""
    unknown = [name for name in names if name not in listed and name.rpartition(":")[2] not in listed]
    if listed and unknown:
        raise ModelChoiceError(
            f"The data names the model {unknown[0]!r}, and the server lists {', '.join(listed[:MOST_CHOICES])}. "
            "Load that adapter, or name those that it serves."
        )


def _is_copy_of(model: str, listed: str) -> bool:
    """Whether a folder, a bare name or an unquantized GGUF file is named after the model."""
    own = re.escape(model.rstrip("/").rpartition("/")[2])
    return bool(re.fullmatch(rf"([/.~](.*/)?)?{own}([-.](b?f16|f32)\.gguf|/)?", listed, re.IGNORECASE))
