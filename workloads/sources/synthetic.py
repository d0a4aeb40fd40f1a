"""Prompts of chosen lengths: alone, in groups that share a prefix, or as conversations."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from workloads.definition import MAX_TOKENS, SyntheticData
from workloads.errors import WorkloadError
from workloads.request import History, PromptForm, Request, Selection, Session
from workloads.sources.images import generated_image
from workloads.tokenizer.template import chat_template
from workloads.tokenizer.tokens import encode, load_tokenizer
from workloads.tokenizer.vocabulary import Vocabulary, WordIndices, load_vocabulary
from workloads.workload import OpenOptions, Workload


def open_synthetic(lengths: SyntheticData, options: OpenOptions) -> Workload:
    longest = int(lengths.turns.max * (lengths.input.max + lengths.output.max))
    if longest > (context := min(options.context or MAX_TOKENS, MAX_TOKENS)):
        raise WorkloadError(
            f"The longest request has {longest:,} tokens with its output, and the context holds {context:,}. "
            "Choose shorter lengths, or raise max_context."
        )
    tokenizer = options.need_tokenizer()
    vocabulary = load_vocabulary(tokenizer)
    is_chat = lengths.turns.max > 1 or bool(lengths.images)
    template = _template_overhead(tokenizer, vocabulary) if lengths.turns.max > 1 else None
    digest = hashlib.sha256(lengths.fingerprint().encode()).hexdigest()[:16]
    source = Synthetic(lengths, vocabulary, digest, template)
    source.check_input_length(PromptForm("chat", template[0] if template else 0) if is_chat else PromptForm("ids"))
    turns = np.array([lengths.turns.quantile((step + 0.5) / 1000) for step in range(1000 if is_chat else 1)])
    earlier_turns = float((turns * (turns - 1) / 2).sum() / turns.sum())
    prompt, output = lengths.input.average(), lengths.output.average()
    return Workload(
        digest=digest,
        source=source,
        longest=longest,
        mean_input=prompt + earlier_turns * (prompt + output),
        mean_output=output,
        mean_turns=float(turns.mean()),
        think_s=float(np.quantile(turns, 0.95) - 1) * lengths.think.quantile(0.75),
        images=lengths.images * int(lengths.turns.max),
        forms=("chat",) if is_chat else ("ids", "text", "chat"),
    )


@dataclass(frozen=True)
class Synthetic:
    lengths: SyntheticData
    vocabulary: Vocabulary
    salt: str  # gives two workloads of one run different tokens
    template: tuple[int, int] | None  # the tokens that the chat template adds to the first turn, and to each later one

    def sessions(self, form: PromptForm, selection: Selection, warmup: int) -> Callable[[int], Session]:
        self.check_input_length(form)
        key, words_key = f"{selection.key}/{self.salt}", f"{selection.words_key}/{self.salt}"
        if self.lengths.images:
            return lambda index: self._with_images(self._session(form, key, words_key, index), f"{words_key}/{index}")
        return lambda index: self._session(form, key, words_key, index)

    def _with_images(self, session: Session, key: str) -> Session:
        """They follow each of the user's texts, which keeps a shared prefix at the start."""
        requests: list[Request] = []
        for turn, request in enumerate(session):
            *earlier, own = cast(list[dict[str, Any]], request.prompt)
            images = [
                generated_image(f"{key}/{turn}/{n}", *self.lengths.image_size) for n in range(self.lengths.images)
            ]
            requests.append(
                replace(
                    request,
                    prompt=[*earlier, own | {"content": [{"type": "text", "text": own["content"]}, *images]}],
                    input_tokens=None,
                    likely_tokens=request.input_tokens,
                    images=len(images) * (turn + 1),
                    history=History(requests[-1].history, requests[-1].prompt) if requests else None,
                )
            )
        return tuple(requests)

    def check_input_length(self, form: PromptForm) -> None:
        added = self.vocabulary.added(form)
        least = max(added + self.lengths.prefix, self.template[1] if self.template else 0) + 1
        if self.lengths.input.min < least:
            prefix = f", and the prefix takes {self.lengths.prefix}" if self.lengths.prefix else ""
            raise WorkloadError(
                f"An input of {self.lengths.input.min} tokens is too short: sent as {form.kind}, {added} of them are "
                f"a BOS or a chat template{prefix}. Ask for at least {least}."
            )

    def _session(self, form: PromptForm, key: str, words_key: str, index: int) -> Session:
        added = self.vocabulary.added(form)
        total = int(self.lengths.input.sample(f"{key}/{index}/input"))
        output = int(self.lengths.output.sample(f"{key}/{index}/output"))
        prompt = self.vocabulary.prompt(self._first_prompt(words_key, index, total - added), form)
        shared = added + self.lengths.prefix if self.lengths.prefix and index >= self.lengths.groups else 0
        first = Request(prompt, total, output, shared)
        turns = int(self.lengths.turns.sample(f"{key}/{index}/turns"))
        if turns == 1:
            return (first,)
        return self._conversation(first, total, turns, form, f"{key}/{index}", f"{words_key}/{index}")

    def _first_prompt(self, key: str, index: int, count: int) -> WordIndices:
        if not (prefix := self.lengths.prefix):
            return self.vocabulary.text_start(key, index, count)
        member, group = divmod(index, self.lengths.groups)
        rest = self.vocabulary.after_prefix(f"{key}/group{group}", member, count - prefix)
        return np.concatenate([self.vocabulary.text_start(key, group, prefix), rest])

    def _conversation(
        self, first: Request, total: int, turns: int, form: PromptForm, key: str, words_key: str
    ) -> Session:
        # A server that counts a first turn as our copy of the template does is taken to use that template.
        exact = self.template is not None and self.template[0] == form.overhead
        turn_overhead = self.template[1] if self.template else 0
        requests = [first]
        for turn in range(1, turns):
            reply = requests[-1].output_tokens
            more = int(self.lengths.input.sample(f"{key}/{turn}/input"))
            messages = [
                _message(self.vocabulary, "assistant", f"{words_key}/reply", turn, reply),
                _message(self.vocabulary, "user", f"{words_key}/user", turn, more - turn_overhead),
            ]
            shared, total = total, total + reply + more
            output = int(self.lengths.output.sample(f"{key}/{turn}/output"))
            think = self.lengths.think.sample(f"{key}/{turn}/think")
            history = History(requests[-1].history, requests[-1].prompt)
            requests.append(Request(messages, total if exact else None, output, shared, think, history=history))
        return tuple(requests)


def _message(vocabulary: Vocabulary, role: str, key: str, turn: int, count: int) -> dict[str, str]:
    return {"role": role, "content": vocabulary.as_text(vocabulary.text_start(key, turn, count))}


def _template_overhead(tokenizer: str, vocabulary: Vocabulary) -> tuple[int, int] | None:
    """The tokens that the chat template adds to the first turn, and to each later one.

    None if there is no template, or if later turns differ in what they add.
    """
    if not (render := chat_template(tokenizer)):
        return None
    messages = [_message(vocabulary, ("user", "assistant")[turn % 2], "costs", turn, 4) for turn in range(7)]
    added = [len(encode(load_tokenizer(tokenizer), render(messages[:count]))) - 4 * count for count in (1, 3, 5, 7)]
    steps = set(np.diff(added).tolist())
    return (added[0], steps.pop()) if len(steps) == 1 else None
