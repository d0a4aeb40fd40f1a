"""OpenAI's Completions API: the prompt is text or token ids."""

from harness.loadgen.protocols import openai
from harness.loadgen.protocols.base import Protocol

PROTOCOL = Protocol(
    name="completions",
    forms=("ids", "text"),
    route="/completions",
    headers=openai.headers,
    body=lambda request: {"prompt": request.prompt, "max_tokens": request.output_tokens, "stream": True},
    optional_fields=openai.USAGE_FIELDS,
    length_fields=openai.LENGTH_FIELDS,
    reader=openai.ChunkReader,
)
