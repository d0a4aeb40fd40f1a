"""OpenAI's Chat Completions API: the prompt is a list of messages."""

from harness.loadgen.protocols import openai
from harness.loadgen.protocols.base import Protocol

PROTOCOL = Protocol(
    name="chat",
    forms=("chat",),
    route="/chat/completions",
    headers=openai.headers,
    body=lambda request: {
        "messages": request.prompt,
        **request.chat_fields,
        "max_tokens": request.output_tokens,
        "stream": True,
    },
    optional_fields=openai.USAGE_FIELDS,
    length_fields=openai.LENGTH_FIELDS,
    reader=openai.ChunkReader,
)
