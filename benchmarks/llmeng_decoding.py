"""Time the in-tree engine's decoding, without HTTP: plain, under a schema, and with guesses.

    python -m benchmarks.llmeng_decoding CASE... --model MODEL [any other flag of the engine]

A case is KIND:STREAMS, such as plain:64 schema:64 guess:1. Each stream is a chat request, answered at --temperature.
Only steps in which all streams decode are timed, and the cases take turns. `guess` needs --speculative and always
guesses; `auto` stops where it is a loss, as the server does. `ssd` is `guess` with the draft in a process of its own,
so that one run can compare both kinds; the model keeps all its threads, so on a CPU set OMP_NUM_THREADS.
`schema` bounds its strings, which makes masks dear, and `unbounded` does not.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import asdict, replace

from engines.llmeng.api.chat import load_chat_template
from engines.llmeng.api.grammar import reply_grammar
from engines.llmeng.api.text import load_tokenizer
from engines.llmeng.config import find_model, read_config
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.loop import Engine, make_engine
from engines.llmeng.messages import Generate, Rules, Sampling
from engines.llmeng.scheduling.blocks import BlockPool
from engines.llmeng.scheduling.grammars import Grammars
from engines.llmeng.settings import parse_flags
from engines.llmeng.speculation.ssd.client import DraftProcess

QUESTIONS = [
    "Explain how a rainbow forms.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Give me a plan for three days in Rome.",
    "What caused the French Revolution?",
]
NAMES = {"schema": {"type": "string", "maxLength": 40}, "unbounded": {"type": "string"}}


def people(name: dict[str, object]) -> dict[str, object]:
    fields = {"name": name, "age": {"type": "integer"}, "role": {"enum": ["admin", "user"]}}
    person = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": person, "minItems": 200}  # so that no reply ends early


def prompts(folder: Path) -> list[list[int]]:
    template, tokenizer = load_chat_template(folder), load_tokenizer(folder)
    assert template, "the model has no chat template"
    chats = ([{"role": "user", "content": question}] for question in QUESTIONS)
    return [tokenizer.encode(template.render(messages=chat, add_generation_prompt=True)).ids for chat in chats]


def decode(engine: Engine, requests: list[Generate]) -> Counter[str]:
    """Seconds, steps and tokens, from when every request has two tokens until the first ends; and the counters."""
    for request in requests:
        engine.scheduler.add(request)
    produced: Counter[int] = Counter()
    while len(produced) < len(requests) or min(produced.values()) < 2:
        produced.update(token.request for token in engine.step())
    before, began, steps, tokens = asdict(engine.stats()), time.perf_counter(), 0, 0
    while True:
        new = engine.step()
        if any(token.finish_reason for token in new):
            break
        steps, tokens, ended, after = steps + 1, tokens + len(new), time.perf_counter(), engine.stats()
    for request in requests:
        engine.scheduler.abort(request.request)
    while not engine.idle:
        engine.step()
    counters = {name: value - before[name] for name, value in asdict(after).items()}
    return Counter({"microseconds": round(1e6 * (ended - began)), "steps": steps, "tokens": tokens, **counters})


def summary(turns: list[Counter[str]], first_case: list[Counter[str]]) -> str:
    total = sum(turns, Counter[str]())
    step = statistics.median(turn["microseconds"] / turn["steps"] for turn in turns)
    text = (
        f"{1e6 * total['tokens'] / total['microseconds']:.1f} tokens/s, {step:.0f} us a step, {total['tokens']} tokens"
    )
    if turns is not first_case:
        pairs = zip(turns, first_case, strict=True)
        ratios = [a["tokens"] / a["microseconds"] * b["microseconds"] / b["tokens"] for a, b in pairs]
        text += f", {statistics.geometric_mean(ratios):.2f} of the first case's speed"
        text += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    if total["draft_tokens"]:
        text += f", {total['accepted_tokens'] / total['draft_tokens']:.0%} of {total['draft_tokens']} guesses accepted"
    if total["prepared_rounds"]:
        text += f", {total['prepared_rounds'] / total['draft_rounds']:.0%} of {total['draft_rounds']} rounds hit"
    return text


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("cases", nargs="+", metavar="CASE")
    parser.add_argument("--tokens", type=int, default=128, help="in each reply")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--temperature", type=float, default=0.0)
    own, flags = parser.parse_known_args(arguments)
    asked = parse_flags(flags)
    folder = find_model(asked.model, with_weights=not asked.dummy_weights)
    config = read_config(folder)
    with ExitStack() as stack:
        separate = asked.draft_is_separate or any(case.startswith("ssd") for case in own.cases)
        process = stack.enter_context(closing(DraftProcess())) if separate else None
        settings, (runner, *drafts) = load_runners(asked, config, folder)
        blocks = process.load(settings, config, runner.cache.blocks) if process else runner.cache.blocks
        grammars, texts, ids = Grammars(folder, config), prompts(folder), itertools.count()
        engines = {
            case: make_engine(
                settings if case.startswith(("guess", "auto", "ssd")) else replace(settings, speculative="none"),
                BlockPool(blocks, runner.cache.block_size),
                runner,
                process.ask if process and (case.startswith("ssd") or not drafts) else next(iter(drafts), None),
                grammars=grammars,
                always_guess=not case.startswith("auto"),
            )
            for case in own.cases
        }
        results: dict[str, list[Counter[str]]] = {case: [] for case in own.cases}
        for turn, case in itertools.product(range(own.turns), own.cases):
            kind, streams = case.split(":")
            rules = Rules(grammar=reply_grammar(people(NAMES[kind]))) if kind in NAMES else None
            requests = [
                Generate(next(ids), texts[n % len(texts)], own.tokens, Sampling(own.temperature, seed=n), rules=rules)
                for n in range(turn, turn + int(streams))
            ]
            engines[case].scheduler.reset_prefix_cache()  # The cases share the cache.
            results[case].append(decode(engines[case], requests))
            print(
                f"turn {turn + 1} of {own.turns}, {case}: {summary(last := results[case][-1:], last)}", file=sys.stderr
            )
    for case, turns in results.items():
        print(f"{case}: {summary(turns, results[own.cases[0]])}")


if __name__ == "__main__":
    main(sys.argv[1:])
