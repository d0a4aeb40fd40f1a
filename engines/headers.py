"""HTTP headers as they are planned and stored: ${NAME} stands for an environment variable's value, which is a secret.

The load generator's workers import this module, so it must import nothing heavy.
"""

import os
import re
from collections.abc import Mapping

VARIABLE = re.compile(r"\$\{([^{}]+)\}")


def variables_in(headers: Mapping[str, str]) -> list[str]:
    return list(dict.fromkeys(name for value in headers.values() for name in VARIABLE.findall(value)))


def secret_in(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def expanded(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers as they are sent. Raises ValueError, which names no variable: that name may be the key itself."""
    sent = {name: VARIABLE.sub(lambda match: secret_in(match[1]), value) for name, value in headers.items()}
    for name, value in sent.items():
        if not all(map(secret_in, VARIABLE.findall(headers[name]))):
            raise ValueError(f"the variable that the header {name} is read from is not set")
        if not (value.isascii() and value.isprintable()):
            raise ValueError(f"the value of {name} holds characters that an HTTP header cannot carry")
    return sent


def overlaid(*layers: Mapping[str, str]) -> dict[str, str]:
    """A later header replaces an earlier one of its name, in any case."""
    return dict({name.lower(): (name, value) for layer in layers for name, value in layer.items()}.values())
