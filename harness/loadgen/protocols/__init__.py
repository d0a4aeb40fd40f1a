"""The APIs that requests can be sent to. Each is one module without I/O, and one entry in PROTOCOLS.

Workers import this package, so it must import nothing heavy.
"""

from typing import TYPE_CHECKING, Literal

from harness.loadgen.protocols import chat, completions, embeddings, messages, rerank, responses
from harness.loadgen.protocols.base import Protocol

PROTOCOLS: dict[str, Protocol] = {
    each.PROTOCOL.name: each.PROTOCOL for each in (completions, chat, responses, messages, embeddings, rerank)
}
DEFAULT_APIS = ("completions", "chat")  # those that a server is tried on if no API is named

if TYPE_CHECKING:
    from workloads.request import PromptKind, Task

    ApiName = str
else:
    ApiName = Literal[*PROTOCOLS]  # the values of --api, as a type that msgspec checks


def forms_of(api: ApiName | None) -> "tuple[PromptKind, ...]":
    """The prompt forms that this API carries, best first. With None, those that any API carries."""
    return tuple(dict.fromkeys(form for each in PROTOCOLS.values() if api in (None, each.name) for form in each.forms))


def protocol_for(api: ApiName | None, form: "PromptKind") -> Protocol:
    """The named API's protocol. With None, the first in the table that carries prompts of this form."""
    return PROTOCOLS[api] if api else next(each for each in PROTOCOLS.values() if form in each.forms)


def task_of(api: ApiName | None) -> "Task | None":
    """None for an API that generates text."""
    return PROTOCOLS[api].task if api else None
