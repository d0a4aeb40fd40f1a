"""The bodies of OpenAI requests, and their checks. A field that would be ignored is refused."""

import hashlib
import random
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from engines.llmeng.api.chat import Message
from engines.llmeng.api.limits import (
    MAX_BIASES,
    MAX_BODY_PARTS,
    MAX_BODY_VALUES,
    MAX_EVENT_LOGPROBS,
    MAX_MESSAGES,
    has_too_many_parts,
)
from engines.llmeng.api.tools import Offered, ResponseFormat, Tool, ToolChoice, calls_schema, functions_of
from engines.llmeng.config import ModelConfig
from engines.llmeng.messages import Generate, Rules, Sampling

GREEDY_BELOW = 1e-5
DEFAULT_COMPLETION_TOKENS = 16

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(min_length=1, max_length=256)]

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Biases = Annotated[dict[int, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=MAX_BIASES)]

NEUTRAL = {
    "best_of": 1,
    "suffix": "",
    "store": False,
    "service_tier": "auto",
    # vLLM's and SGLang's routers add these to every request.
    **dict.fromkeys(("no_stop_trim", "return_hidden_states", "continue_final_message"), False),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning", "include_reasoning"), True),
}
"""Features that the engine lacks, and the value with which clients say that they do not want them."""


class ApiError(Exception):
    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    max_tokens: Natural | None = None
    echo: bool = False
    min_tokens: Natural = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.1, le=10)] = 1.0
    logit_bias: Biases = {}
    response_format: ResponseFormat = msgspec.field(default_factory=ResponseFormat)
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    stop: StopString | Annotated[list[StopString], Meta(max_length=16)] = []
    stop_token_ids: Annotated[list[Natural], Meta(max_length=256)] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    user: str = ""  # This and the next three are labels, which change no reply anywhere.
    metadata: dict[str, str] = {}
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    cache_salt: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None

    @property
    def alternatives(self) -> int | None:
        """How many top logprobs to report; None for no logprobs at all."""
        raise NotImplementedError

    def output_limit(self, room: int) -> int:
        raise NotImplementedError

    def schema(self) -> dict[str, Any] | None:
        """What the reply must fit."""
        return self.response_format.schema


class CompletionBody(Body, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens must be at least 1, unless echo is set")

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    def output_limit(self, room: int) -> int:
        default = min(room, max(DEFAULT_COMPLETION_TOKENS, self.min_tokens))
        return default if self.max_tokens is None else self.max_tokens

    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        kinds = set(map(type, prompt)) if isinstance(prompt, list) else {int}
        if kinds <= {int}:
            return [prompt]
        if int in kinds:
            raise ApiError("prompt must be text, a list of token ids, or a list of those")
        return list(prompt)


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool = True
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    tools: Offered = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    def __post_init__(self) -> None:
        if self.max_tokens == 0:
            raise ValueError("max_tokens must be at least 1")
        if self.echo:
            raise ValueError("echo works only on /v1/completions")
        names = {each.name for each in functions_of(self.tools)}
        if self.must_call and not (
            self.tool_choice.function.name in names if isinstance(self.tool_choice, Tool) else names
        ):
            raise ValueError("tool_choice needs a tool that is among the request's tools")

    @property
    def may_call(self) -> bool:
        """Whether it is left to the model to call a tool or not."""
        return bool(self.tools) and self.tool_choice == "auto"

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def asks_for_reasoning(self) -> bool:
        return self.include_reasoning is not None or self.reasoning_effort is not None

    def schema(self) -> dict[str, Any] | None:
        return calls_schema(functions_of(self.tools), self.tool_choice, self.parallel_tool_calls) or super().schema()

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def output_limit(self, room: int) -> int:
        return self.max_completion_tokens or self.max_tokens or room


B = TypeVar("B", bound=Body)


def parse_body(data: bytes, kind: type[B]) -> B:
    if has_too_many_parts(data):
        raise ApiError(
            f"a body may hold at most {MAX_BODY_PARTS:,} strings, lists and objects, and {MAX_BODY_VALUES:,} values "
            "in all; send several requests"
        )
    try:
        given = msgspec.json.decode(data, type=dict[str, Any])
        fields = {name: value for name, value in given.items() if value is not None}
        for name, neutral in NEUTRAL.items():
            if name not in kind.__struct_fields__ and fields.pop(name, neutral) != neutral:
                raise ApiError(f"{name} is not supported; leave it out")
        return msgspec.convert(fields, kind, str_keys=True)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(f"invalid request: {error}") from error


def plan(
    body: Body, request: int, prompt: list[int], copy: int, config: ModelConfig, max_context: int, grammar: str = ""
) -> Generate:
    """The command for one choice. `copy` tells apart the `n` choices of one prompt."""
    if not prompt:
        raise ApiError("the prompt is empty")
    max_tokens = body.output_limit(room=max(1, max_context - len(prompt)))
    if len(prompt) + max_tokens > max_context:
        raise ApiError(
            f"the maximum context length is {max_context} tokens, but this request has {len(prompt)} in its prompt "
            f"and asks for {max_tokens} more; shorten the prompt or lower max_tokens",
            code="context_length_exceeded",
        )
    if body.stream and body.echo and len(prompt) * (body.alternatives or 0) > MAX_EVENT_LOGPROBS:
        raise ApiError(f"a stream may echo at most {MAX_EVENT_LOGPROBS:,} logprobs of a prompt; go without stream")
    ids = [*prompt, *body.stop_token_ids, *body.logit_bias]
    if min(ids) < 0 or max(ids) >= config.vocab:
        raise ApiError(f"token ids must be from 0 to {config.vocab - 1}")
    if body.min_tokens > max_tokens:
        raise ApiError(f"min_tokens ({body.min_tokens}) must not exceed max_tokens ({max_tokens})")

    seed = random.getrandbits(31)
    if body.seed is not None:
        seed = int.from_bytes(hashlib.sha256(f"{body.seed} {copy}".encode()).digest()[:4]) >> 1
    sampling = Sampling(
        temperature=body.temperature if body.temperature >= GREEDY_BELOW else 0.0,
        top_k=body.top_k if 0 < body.top_k < config.vocab else 0,
        top_p=body.top_p,
        seed=seed,
        logprobs=None if body.alternatives is None else min(body.alternatives, config.vocab),
    )
    # Once a grammar is complete, it allows nothing but the end.
    stop_ids = (*body.stop_token_ids, *(() if body.ignore_eos and not grammar else config.eos_ids))
    min_tokens = 0 if grammar else body.min_tokens
    penalties = body.presence_penalty, body.frequency_penalty, body.repetition_penalty
    rules = Rules(*penalties, body.min_p, body.logit_bias, grammar)
    score_prompt = body.echo and body.alternatives is not None
    # With max_tokens 0 the loop still samples once. That token takes no room in the cache, and the reply drops it.
    limits = max(max_tokens, 1), sampling, min_tokens, stop_ids
    return Generate(request, prompt, *limits, score_prompt, body.cache_salt or "", None if rules == Rules() else rules)
