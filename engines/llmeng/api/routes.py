"""The HTTP routes."""

import asyncio
import hmac
import itertools
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import jinja2
import msgspec
from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from tokenizers import Tokenizer

from engines import PROJECT_VERSION
from engines.llmeng.api.bodies import ApiError, Body, ChatBody, CompletionBody, parse_body, plan
from engines.llmeng.api.calls import BareCalls, TaggedCalls, reader_for
from engines.llmeng.api.grammar import TAGS, cause_of, reply_grammar, special_texts
from engines.llmeng.api.limits import MAX_BODY_BYTES, MAX_CHOICES, MAX_GRAMMAR_CHARACTERS, MAX_PROMPT_TOKENS
from engines.llmeng.api.link import Link
from engines.llmeng.api.reasoning import stage_after
from engines.llmeng.api.replies import ChatReply, Reading, Reply, event
from engines.llmeng.api.text import encode_within
from engines.llmeng.api.tools import functions_of
from engines.llmeng.config import ModelConfig
from engines.llmeng.messages import Ready
from engines.llmeng.scheduling.grammars import Grammars
from engines.llmeng.settings import PACKED_CACHES, TAGGED_CALLS, UNQUANTIZED_TOKENS

OPEN_PATHS = ("/health", "/metrics")
INLINE_CHARACTERS = 1000  # Longer text is tokenized in a thread, so that it does not hold up the streams.
INLINE_MESSAGES = 16  # and a longer conversation, or one with tools, is rendered in one
IDS_A_CHARACTER = 50  # token ids that take no longer to check than a character does to tokenize
CHECKED_GRAMMARS = 64  # whose verdicts are remembered


class Api(Collector):
    def __init__(
        self,
        link: Link,
        ready: Ready,
        config: ModelConfig,
        tokenizer: Tokenizer,
        template: jinja2.Template | None,
        grammars: Grammars,
    ) -> None:
        self._link = link
        self._settings = ready.settings
        self._cache_tokens = ready.cache_tokens
        self._config = config
        self._tokenizer = tokenizer
        self._template = template
        named = ready.settings.tool_call_parser
        self._call_reader = reader_for(template, tokenizer)
        if named:
            self._call_reader = TaggedCalls if named in TAGGED_CALLS else BareCalls
        self._tags = {token: tag for tag in TAGS if (token := tokenizer.token_to_id(tag)) is not None}
        self._special = special_texts(tokenizer)
        self._compile = lru_cache(CHECKED_GRAMMARS)(grammars.compile)
        self._ids = itertools.count()
        self._created = int(time.time())

    def application(self, api_key: str) -> web.Application:
        expected = f"Bearer {api_key}".encode(errors="surrogateescape")

        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            try:
                if api_key and request.path not in OPEN_PATHS:
                    offered = request.headers.get("Authorization", "").encode(errors="surrogateescape")
                    if not hmac.compare_digest(offered, expected):
                        raise ApiError("send the API key as 'Authorization: Bearer KEY'", 401, "invalid_api_key")
                return await handler(request)
            except web.HTTPClientError as error:
                return web.json_response(ApiError(error.text or "", error.status).body(), status=error.status)
            except ApiError as error:
                return web.json_response(error.body(), status=error.status)

        app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
        app.router.add_post("/v1/completions", self.completions)
        app.router.add_post("/v1/chat/completions", self.chat)
        app.router.add_post("/reset_prefix_cache", self.reset_prefix_cache)
        app.router.add_get("/v1/models", self.models)
        app.router.add_get("/health", self.health)
        app.router.add_get("/version", self.version)
        app.router.add_get("/metrics", self.metrics)
        return app

    async def completions(self, request: web.Request) -> web.StreamResponse:
        body = parse_body(await request.read(), CompletionBody)
        return await self._answer(request, body, body.prompts(), body.add_special_tokens, Reading())

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = parse_body(await request.read(), ChatBody)
        long = len(body.messages) > INLINE_MESSAGES or body.tools
        text = await asyncio.to_thread(self._render, body) if long else self._render(body)
        return await self._answer(request, body, [text], body.add_special_tokens, self._reading(body, text))

    async def reset_prefix_cache(self, request: web.Request) -> web.Response:
        return web.json_response({"success": await self._link.reset_prefix_cache()})

    async def models(self, request: web.Request) -> web.Response:
        model = {"id": self._settings.served_name, "object": "model", "created": self._created, "owned_by": "llmeng"}
        return web.json_response({"object": "list", "data": [{**model, "max_model_len": self._settings.max_context}]})

    async def health(self, request: web.Request) -> web.Response:
        self._link.check_alive()
        return web.Response()

    async def version(self, request: web.Request) -> web.Response:
        settings = {**msgspec.structs.asdict(self._settings), "kv_cache_tokens": self._cache_tokens}
        if self._settings.kv_cache in PACKED_CACHES:
            settings["kv_unquantized_tokens"] = UNQUANTIZED_TOKENS
        return web.json_response({"version": PROJECT_VERSION, "settings": settings})

    async def metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self), headers={"Content-Type": "text/plain; version=0.0.4"})

    def collect(self) -> Iterator[Metric]:
        stats = self._link.stats
        yield GaugeMetricFamily("llmeng:num_requests_running", "Sequences in the batch.", stats.running)
        yield GaugeMetricFamily("llmeng:num_requests_waiting", "Sequences waiting to join it.", stats.waiting)
        yield GaugeMetricFamily("llmeng:kv_cache_usage_perc", "Share of blocks held, from 0 to 1.", stats.cache_usage)
        yield CounterMetricFamily("llmeng:num_preemptions", "Sequences put back for lack of blocks.", stats.preemptions)
        yield CounterMetricFamily("llmeng:prefix_cache_hits", "Prompt tokens found in the cache.", stats.prefix_hits)
        yield CounterMetricFamily("llmeng:prefix_cache_queries", "Prompt tokens looked up.", stats.prefix_queries)
        yield CounterMetricFamily("llmeng:request_success", "Sequences that have finished.", self._link.finished)
        yield CounterMetricFamily("llmeng:generation_tokens", "Tokens generated.", self._link.generated)
        if self._settings.draft_tokens:
            yield CounterMetricFamily("llmeng:draft_tokens", "Tokens guessed.", stats.draft_tokens)
            yield CounterMetricFamily("llmeng:accepted_tokens", "Guesses that were right.", stats.accepted_tokens)
        if self._settings.draft_is_separate:
            yield CounterMetricFamily("llmeng:ssd_queries", "Times that a sequence needed guesses.", stats.draft_rounds)
            yield CounterMetricFamily("llmeng:ssd_hits", "Times that they had been prepared.", stats.prepared_rounds)

    async def _answer(
        self, request: web.Request, body: Body, prompts: list[str | list[int]], add_special: bool, reading: Reading
    ) -> web.StreamResponse:
        name = self._settings.served_name
        if body.model not in (None, name):
            raise ApiError(f"the model {body.model!r} is not served here; {name!r} is", 404, "model_not_found")
        if len(prompts) * body.n > MAX_CHOICES:
            raise ApiError(f"a request may have at most {MAX_CHOICES} choices (prompts times n)")
        grammar = await self._grammar(body, reading)
        if len(grammar) * len(prompts) * body.n > MAX_GRAMMAR_CHARACTERS:
            raise ApiError(f"a schema, times its choices, may have at most {MAX_GRAMMAR_CHARACTERS:,} characters")
        prepare = partial(self._prepare, body, prompts, add_special, reading, grammar)
        size = sum(len(each) if isinstance(each, str) else len(each) // IDS_A_CHARACTER for each in prompts)
        reply = await asyncio.to_thread(prepare) if body.echo or size * body.n > INLINE_CHARACTERS else prepare()
        if body.stream:
            return await self._stream(request, reply)
        await self._link.generate(reply)
        whole = reply.whole() if body.alternatives is None else await asyncio.to_thread(reply.whole)
        return web.Response(body=whole, content_type="application/json")

    def _render(self, body: ChatBody) -> str:
        if self._template is None:
            raise ApiError("this model has no chat template; use /v1/completions")
        remedy = 'set tool_choice to "required", a tool or "none"'
        if body.may_call and not self._call_reader:
            raise ApiError(
                f"the engine cannot read this model's own tool calls, if it makes any; {remedy}, "
                "or start it with --tool-call-parser"
            )
        if body.may_call and self._call_reader is not TaggedCalls and body.response_format.schema is not None:
            raise ApiError(f"this model's own tool calls cannot be told from a reply under response_format; {remedy}")
        messages = [each.for_template() for each in body.messages]
        names: dict[str, Any] = {"messages": messages, "add_generation_prompt": body.add_generation_prompt}
        names |= {"tools": body.tools} if body.tools else {}
        effort = body.reasoning_effort
        defaults: dict[str, Any] = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        try:
            return self._template.render(defaults | body.chat_template_kwargs | names)
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise ApiError(f"the model's chat template refused these messages: {error}") from error

    def _reading(self, body: ChatBody, prompt: str) -> Reading:
        stage = stage_after(prompt) if self._settings.reasoning_parser or body.asks_for_reasoning else "content"
        kind = BareCalls if body.must_call else self._call_reader if body.may_call else None
        calls = partial(kind, functions_of(body.tools), parallel=body.parallel_tool_calls) if kind else None
        return Reading(
            stage, body.include_reasoning is not False, calls, self._tags if calls or stage != "content" else {}
        )

    async def _grammar(self, body: Body, reading: Reading) -> str:
        """Empty if the reply is free. It is tried here, so that the step loop only ever gets one that works."""
        chat = body if isinstance(body, ChatBody) else None
        if body.response_format.schema is None and not (chat and chat.must_call):
            return ""

        def write() -> str:
            schema, or_calls = body.schema() or {}, bool(chat and chat.may_call)
            return reply_grammar(schema, reading.stage, or_calls=or_calls, tags=self._tags, special=self._special)

        try:
            grammar = await asyncio.to_thread(write)
            # Others may be waiting for the same one, so a client that leaves must not cancel it.
            matcher = await asyncio.shield(asyncio.wrap_future(self._compile(grammar)))
            if matcher.is_error():
                raise ValueError(cause_of(matcher.get_error()))
        except ImportError as error:
            raise ApiError("schemas need llguidance; in the checkout, run: pip install '.[llmeng]'") from error
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the schema cannot be enforced: {error}") from error
        return grammar

    def _prepare(
        self, body: Body, prompts: list[str | list[int]], add_special: bool, reading: Reading, grammar: str
    ) -> Reply:
        commands = [
            plan(body, next(self._ids), prompt, copy, self._config, self._settings.max_context, grammar)
            for prompt in self._encode(prompts, body, add_special)
            for copy in range(body.n)
        ]
        kind = ChatReply if isinstance(body, ChatBody) else Reply
        return kind(self._settings.served_name, body, commands, self._tokenizer, reading)

    def _encode(self, prompts: list[str | list[int]], body: Body, add_special: bool) -> Iterator[list[int]]:
        """It stops at the first limit, and reads no further."""
        context, total = self._settings.max_context, 0
        copies = body.n * ((body.echo and body.alternatives) or 1)
        for each in prompts:
            ids = (
                encode_within(self._tokenizer, each, context, add_special=add_special)
                if isinstance(each, str)
                else each
            )
            if ids is None:
                message = f"the maximum context length is {context} tokens; shorten the prompt"
                raise ApiError(message, code="context_length_exceeded")
            if (total := total + len(ids) * copies) > max(MAX_PROMPT_TOKENS, context):
                times = "n" if copies == body.n else "n and the logprobs to echo"
                message = f"the prompts, times {times}, may have at most {MAX_PROMPT_TOKENS:,} tokens; send fewer"
                raise ApiError(message, code="context_length_exceeded")
            yield ids

    async def _stream(self, request: web.Request, reply: Reply) -> web.StreamResponse:
        self._link.check_room(len(reply.choices))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        transport, chunked = request.transport, request.version >= HttpVersion11

        def write(data: bytes) -> None:
            if transport and not transport.is_closing():
                transport.write(b"%x\r\n%b\r\n" % (len(data), data) if chunked else data)

        with suppress(ConnectionError):
            await response.prepare(request)
            try:
                await self._link.generate(reply, write)
                await response.write_eof(reply.closing_events())
            except ApiError as error:
                await response.write_eof(event(error.body()))
        return response
