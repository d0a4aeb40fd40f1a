"""How far the in-tree engine's greedy output is from transformers' in float32, on real weights.

    python -m benchmarks.llmeng_accuracy TEXT_FILE EXACT_MODEL --model MODEL [any other flag of the engine]

The engine continues passages of the text: one at a time, all at once, and all after a shared prefix, which on a GPU are
three different paths. transformers then scores the engine's tokens with EXACT_MODEL: MODEL, or what it was made from.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from engines.llmeng.api.text import load_tokenizer
from engines.llmeng.config import find_model, read_config
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.loop import Engine, make_engine
from engines.llmeng.messages import Generate, Sampling, Token
from engines.llmeng.scheduling.blocks import BlockPool
from engines.llmeng.settings import parse_flags

PASSAGES, PASSAGE, PREFIX, REPLY = 32, 200, 2048, 48


def generate(engine: Engine, prompts: list[list[int]]) -> list[list[Token]]:
    engine.scheduler.reset_prefix_cache()
    replies: list[list[Token]] = [[] for _ in prompts]
    for index, prompt in enumerate(prompts):
        engine.scheduler.add(Generate(index, prompt, REPLY, Sampling(logprobs=0)))
    while not engine.idle:
        for token in engine.step():
            replies[token.request].append(token)
    return replies


@torch.inference_mode()
def logprobs(model: PreTrainedModel, prompt: list[int], reply: list[int]) -> Tensor:
    """[reply, vocab]"""
    logits: Tensor = model(torch.tensor([prompt + reply[:-1]], device=model.device), logits_to_keep=len(reply)).logits
    return logits[0].float().log_softmax(1).cpu()


def compare(models: list[PreTrainedModel], prompts: list[list[int]], replies: list[list[Token]]) -> str:
    """`models` are in float32 and in bfloat16."""
    columns = []
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = [token.id for token in reply]
        exact, rounded = (logprobs(model, prompt, ids) for model in models)
        ours = torch.tensor([token.logprobs.chosen for token in reply if token.logprobs])
        chosen = range(len(ids)), ids
        errors = (ours - exact[chosen]).abs(), (rounded[chosen] - exact[chosen]).abs()
        columns.append(torch.stack([exact.argmax(1) == torch.tensor(ids), *errors]))
    agreed, error, theirs = torch.cat(columns, dim=1).mean(1).tolist()
    return f"{agreed:.1%} of tokens agree; mean logprob error {error:.4f} (transformers in bfloat16: {theirs:.4f})"


def main(text: Path, exact: str, flags: list[str]) -> None:
    asked = parse_flags(flags)
    folder = find_model(asked.model, with_weights=True)
    tokens = load_tokenizer(folder).encode(text.read_text("utf-8-sig")).ids
    if len(tokens) < PREFIX + PASSAGES * PASSAGE:
        sys.exit(f"{text} must have at least {PREFIX + PASSAGES * PASSAGE} tokens")
    passages = [tokens[PREFIX + n * PASSAGE :][:PASSAGE] for n in range(PASSAGES)]
    settings, (runner, *drafts) = load_runners(asked, read_config(folder), folder)
    engine = make_engine(settings, BlockPool(runner.cache.blocks, runner.cache.block_size), runner, *drafts)
    types = torch.float32, torch.bfloat16
    models = [AutoModelForCausalLM.from_pretrained(exact, dtype=each).to(settings.device) for each in types]

    prefixed = [tokens[:PREFIX] + passage for passage in passages]
    cases = {
        "one at a time": (passages, [reply for passage in passages for reply in generate(engine, [passage])]),
        "all at once": (passages, generate(engine, passages)),
        "shared prefix": (prefixed, generate(engine, prefixed)),
    }
    for name, (prompts, replies) in cases.items():
        print(f"{name:14} {compare(models, prompts, replies)}")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
