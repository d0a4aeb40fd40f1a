"""The simulated engine's replies in the Responses, Messages, embeddings and rerank APIs. No I/O."""

import zlib
from typing import Any

Event = dict[str, Any]

APIS = {"/v1/responses": "responses", "/v1/messages": "messages"}
BATCH_APIS = ("/v1/embeddings", "/v1/rerank")
DIMENSIONS = 64


def opening(api: str, model: str, prompt_tokens: int, cached_tokens: int) -> list[Event]:
    if api == "responses":
        return [{"type": "response.created", "response": {"model": model, "status": "in_progress"}}]
    usage = {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "output_tokens": 1,
    }
    return [
        {"type": "message_start", "message": {"model": model, "role": "assistant", "content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    ]


def token(api: str, text: str) -> Event:
    if api == "responses":
        return {"type": "response.output_text.delta", "output_index": 0, "content_index": 0, "delta": text}
    return {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}


def ending(api: str, model: str, prompt_tokens: int, cached_tokens: int, tokens: int, at_limit: bool) -> list[Event]:
    if api == "messages":
        delta = {"stop_reason": "max_tokens" if at_limit else "end_turn"}
        return [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": delta, "usage": {"output_tokens": tokens}},
            {"type": "message_stop"},
        ]
    status = "incomplete" if at_limit else "completed"
    response = {
        "model": model,
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if at_limit else None,
        "usage": {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens},
            "output_tokens": tokens,
        },
    }
    return [{"type": f"response.{status}", "response": response}]


def batch_reply(model: str, query: str | None, texts: list[str], tokens: int, salt: str) -> Event:
    """An embedding counts a text's words by their hash, and a score is its product with the query's."""

    def vector(text: str) -> list[float]:
        places = [zlib.crc32(f"{word}{salt}{word}".encode()) % 9973 % DIMENSIONS for word in text.lower().split()]
        return [float(places.count(place)) for place in range(DIMENSIONS)]

    reply = {"model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    if query is None:
        return reply | {"data": [{"index": index, "embedding": vector(text)} for index, text in enumerate(texts)]}
    scores = [sum(a * b for a, b in zip(vector(query), vector(text), strict=True)) for text in texts]
    ranked = sorted(enumerate(scores), key=lambda pair: -pair[1])
    return reply | {"results": [{"index": index, "relevance_score": score} for index, score in ranked]}
