"""The probe of a server that embeds or ranks, which needs no generation."""

import itertools
from collections.abc import Callable, Sequence

from msgspec import structs

from engines.spec import EngineError
from harness.job.probe import PROBE_TOKENS, Route, raise_if_hopeless, send_patiently, send_until_ready
from harness.loadgen.protocols import protocol_for
from harness.loadgen.spec import Target
from reports.analysis.batch_answers import QUERIES, TEXTS, as_answer
from workloads.request import PromptForm, Request
from workloads.tokenizer.overhead import expected_overhead

MOST_ADDED_TOKENS = 64  # an instruction that the server puts before each text


def find_batch_route(
    target: Target, tokenizer: str | None, *, bases: Sequence[str], key_remedy: str, still_starting: Callable[[], bool]
) -> Route:
    protocol, refusals = protocol_for(target.api, "text"), {}
    for base, optional in itertools.product(bases, (protocol.optional_fields, {})):
        body = {key: value for key, value in (optional | target.body).items() if value is not None}
        candidate = structs.replace(target, base=base, body=body)
        url = candidate.address(protocol.route).partition("?")[0]
        reply = send_until_ready(candidate, "text", tokenizer, still_starting)
        if reply.error is None:
            counted = reply.input_tokens if protocol.task == "embeddings" else None
            return Route(candidate, PromptForm("text", _overhead(tokenizer, counted)), False, reply.model)
        raise_if_hopeless(reply, url, key_remedy if base == bases[0] else None)
        refusals[url] = reply.error
    said = "; ".join(f"{url} gave {error}" for url, error in refusals.items())
    raise EngineError(f"The server does not serve {target.api} for {target.model!r}: {said}. Check its model and mode.")


def _overhead(tokenizer: str | None, counted: int | None) -> int:
    """The tokens that the server adds to each text."""
    if tokenizer is None or counted is None:
        return expected_overhead(tokenizer, "text") if tokenizer else 0
    if not 0 <= counted - PROBE_TOKENS <= MOST_ADDED_TOKENS:
        raise EngineError(
            f"The server counted a text of {PROBE_TOKENS} tokens as {counted}, so it has another tokenizer. "
            "Name the right one with --tokenizer."
        )
    return counted - PROBE_TOKENS


def collect_batch_answers(route: Route) -> list[str] | None:
    """Embeddings or rankings that can be set beside other engines'. None if a request fails."""
    task = route.target.api or ""
    asked = QUERIES.items() if task == "rerank" else (("", (text,)) for text in TEXTS)
    answers = []
    for query, documents in asked:
        if (reply := send_patiently(route.target, Request(query, None, 0, documents=documents), 0)).error:
            return None
        answers.append(as_answer(task, reply.vectors))
    return answers
