"""A running engine as a model for lm-eval.

lm-eval's own HTTP client needs transformers, takes proxies from the environment, and sums whatever logprobs come
back: a server that ignores `echo` would get a score. This one checks that every token of the prompt was scored.
"""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import requests
from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS, DEFAULT_MAX_LENGTH
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from requests.adapters import HTTPAdapter, Retry
from tokenizers import Tokenizer

from engines.redact import redact
from engines.server.ask import authorities, sent_headers
from engines.server.facts import server_facts
from engines.server.reply_limit import bounded
from engines.spec import EngineError
from harness.job.server import ReadyServer

R = TypeVar("R")

IN_FLIGHT = {"cpu": 4, "cuda": 16}
MOST_STOPS = 4  # OpenAI's limit. The reply is cut at the others afterwards
WHEN_BUSY = Retry(
    5, connect=0, read=0, status_forcelist=(429, 503), allowed_methods=None, backoff_factor=1, raise_on_status=False
)
NO_LOGPROBS = "Only generative tasks, such as gsm8k, can score this engine."


class Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class Choice(msgspec.Struct):
    text: str | None = None
    logprobs: Logprobs | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None


class Completion(msgspec.Struct):
    choices: tuple[Choice]
    usage: Usage | None = None


class ServedModel(TemplateLM):  # type: ignore[misc]
    """Tokenizes, windows and truncates as lm-eval's transformers back end does."""

    def __init__(self, server: ReadyServer, task: str, say: Callable[[str], None]) -> None:
        super().__init__()
        if server.tokenizer is None:
            raise EngineError(f"No tokenizer is known for {server.model}. Name it with --tokenizer.")
        self.server, self.task, self.say = server, task, say
        self.route = server.route(("ids", "text"))
        self.tokens = Tokenizer.from_file(server.tokenizer)
        self.tokens.no_truncation()
        self.tokens.no_padding()
        self.config = Path(server.tokenizer).with_name("tokenizer_config.json")
        limits = (server.job.context, server_facts(server.running).context)
        self.context: int = min(filter(None, limits), default=DEFAULT_MAX_LENGTH)
        self.truncated = 0
        self.windowed = 0  # texts that were scored in several windows
        self.lengths: list[int] = []  # of each request, in the tokens that the model read
        self.generated = False

    @cached_property
    def opening(self) -> str | None:
        """The token that stands for an empty context: BOS, or else EOS."""
        try:
            config = json.loads(self.config.read_bytes())
            token = config.get("bos_token") or config.get("eos_token")
        except (OSError, ValueError, AttributeError):
            return None
        return token.get("content") if isinstance(token, dict) else token

    @property
    def eot_token_id(self) -> int:
        if (token := self.tokens.token_to_id(self.opening or "")) is None:
            raise EngineError(f"{self.config} names no BOS or EOS token. Give a whole folder with --tokenizer.")
        return int(token)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not (self.opening and string.startswith(self.opening))
        return list(self.tokens.encode(string, add_special_tokens=add_special_tokens).ids)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self.likelihoods([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        room = self.context - 2  # for a window's first token, and the one that the server has to generate
        texts = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.eot_token_id, room, 1))
            for request in requests
        ]
        self.windowed += sum(len(windows) > 1 for windows in texts)
        scored = iter(self.likelihoods([make_disjoint_window(window) for windows in texts for window in windows]))
        return [sum(next(scored)[0] for _ in windows) for windows in texts]

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        asked, prompts = [], []
        for text, options in (request.args for request in requests):
            options = normalize_gen_kwargs(options, DEFAULT_MAX_GEN_TOKS)
            whole = self.tok_encode(text) or [self.eot_token_id]
            ids = self.fit(whole, reply=options["max_gen_toks"], keep=1)
            if len(ids) < len(whole):
                text = self.tokens.decode(ids, skip_special_tokens=False)
            asked.append((ids if self.route.form.kind == "ids" else text, options))
            prompts.append(len(ids))
        replies = self.each(self.generate, asked)
        self.generated = True
        self.lengths += [
            size + len(self.tok_encode(reply, False)) for size, reply in zip(prompts, replies, strict=True)
        ]
        return replies

    def likelihoods(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        if self.route.form.kind != "ids":
            raise EngineError(f"The server takes no token ids, so it cannot give their prompt logprobs. {NO_LOGPROBS}")
        fitted = [(self.fit(context + rest, reply=1, keep=len(rest) + 1), len(rest)) for context, rest in pairs]
        self.lengths += [len(ids) - 1 for ids, _ in fitted]
        return self.each(self.likelihood, fitted)

    def fit(self, ids: list[int], *, reply: int, keep: int) -> list[int]:
        room = self.context - reply
        if room < keep:
            raise EngineError(f"An answer does not fit the context of {self.context:,} tokens. Raise max_context.")
        self.truncated += len(ids) > room
        return ids[-room:]

    def likelihood(self, ids: list[int], count: int) -> tuple[float, bool]:
        """Of the last `count` tokens; and whether greedy decoding would have chosen them all."""
        try:
            reply = self.complete({"prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 1})
        except RefusedError as error:
            raise EngineError(f"A request for prompt logprobs failed. {error}") from None
        logprobs = reply.choices[0].logprobs or Logprobs()
        every, wanted = logprobs.token_logprobs or [], slice(len(ids) - count, len(ids))
        chosen = [value for value in every[wanted] if value is not None]
        best = [max(top.values()) for top in (logprobs.top_logprobs or [])[wanted] if top]
        # The generated token follows the prompt's, unless the server drops it for being EOS.
        if len(every) - len(ids) not in (0, 1) or not len(chosen) == len(best) == count:
            raise EngineError(
                f"The server does not serve prompt logprobs: with `echo` it gave {len(every)} "
                f"for {len(ids)} tokens. {NO_LOGPROBS}"
            )
        if reply.usage and reply.usage.prompt_tokens not in (None, len(ids)):
            raise EngineError(
                f"The server read {len(ids)} token ids as {reply.usage.prompt_tokens}, so its logprobs "
                f"are of another prompt. {NO_LOGPROBS}"
            )
        return sum(chosen), all(value >= top for value, top in zip(chosen, best, strict=True))

    def generate(self, prompt: list[int] | str, options: dict[str, Any]) -> str:
        stops = [stop for stop in options["until"] if stop]
        body = {key: value for key, value in options.items() if key not in ("until", "do_sample", "max_gen_toks")}
        body |= {"prompt": prompt, "max_tokens": options["max_gen_toks"]}
        reply = self.complete(body | ({"stop": stops[:MOST_STOPS]} if stops else {}))
        return str(postprocess_generated_text(reply.choices[0].text or "", stops, None))

    def complete(self, body: dict[str, Any]) -> Completion:
        target = self.route.target
        levelled = {key: value for key, value in target.body.items() if key != "stream_options"}
        named = {target.length_field if key == "max_tokens" else key: value for key, value in body.items()}
        try:
            with requests.Session() as session:
                session.trust_env = False
                session.mount(target.url, HTTPAdapter(max_retries=WHEN_BUSY))
                reply = session.post(
                    target.address("/completions"),
                    json=levelled | named | {"model": target.model},
                    headers=sent_headers(self.server.job.engine),
                    timeout=target.timeout_s + body["max_tokens"],
                    allow_redirects=False,
                    hooks=bounded(target.timeout_s),
                    verify=authorities() if target.url.startswith("https:") else True,
                )
            if reply.status_code != 200:
                raise RefusedError(
                    f"{redact(reply.url)} answered {reply.status_code}: {redact(reply.text)[:300].strip()}"
                )
            return msgspec.json.decode(reply.content, type=Completion)
        except requests.RequestException as error:
            raise EngineError(f"The server did not answer ({type(error).__name__}). Check that it works.") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise RefusedError(f"The server's reply is not a completion: {error}.") from None

    def each(self, ask: Callable[..., R], questions: Sequence[tuple[Any, ...]]) -> list[R]:
        """In order. The pool's threads are daemons, so neither an error nor Ctrl-C waits for an open request."""
        engine, answers = self.server.job.engine, []
        with ThreadPool(IN_FLIGHT[engine.device if self.server.job.launcher.managed else "cuda"]) as pool:
            for answer in pool.imap(lambda question: ask(*question), questions):
                answers.append(answer)
                self.say(f"{self.task}, {len(answers):,} of {len(questions):,} requests")
        return answers


class RefusedError(EngineError):
    """The server answered, but not with a completion."""
