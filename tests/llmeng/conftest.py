"""Shared by the engine's tests."""

import contextlib
import random
import sys

import pytest
import torch

from engines.llmeng.config import ModelConfig
from engines.llmeng.messages import Generate

INTERPRET = "0" if torch.cuda.is_available() else "1"

with pytest.MonkeyPatch.context() as environment, contextlib.suppress(ImportError):
    environment.setenv("TRITON_INTERPRET", INTERPRET)  # It is read as a kernel is defined, Triton's own too.
    import triton  # noqa: F401 (before transformers imports it)


def pytest_collection_modifyitems(items):
    """xdist gives a worker neighbouring tests. On a GPU, start with the longest, and spread the other slow ones out."""
    if torch.cuda.is_available():
        slow = [item for item in items if item.path.name.startswith("test_gpu")]
        rest = [item for item in items if not item.path.name.startswith("test_gpu")]
        slow.sort(key=lambda item: item.path.name != "test_gpu_ranks.py")
        for index, item in enumerate(slow):
            rest.insert(index * max(1, len(items) * 2 // 3 // len(slow)), item)
        items[:] = rest


@pytest.fixture(scope="session")
def make_config():
    def make(**sizes):
        tiny = {"layers": 2, "hidden": 64, "mlp": 96, "heads": 4, "kv_heads": 2, "head_dim": 16, "vocab": 300}
        rest = {"max_positions": 4096, "qk_norm": True, "rope_type": "default", "rope_theta": 1e4, "rope_scaling": {}}
        return ModelConfig(**tiny | rest | sizes, stored_dtype="bfloat16", eos_ids=())

    return make


@pytest.fixture
def one_thread():
    """On a busy machine, threads that wait for each other would dwarf a tiny model's steps."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def triton_ops(monkeypatch):
    """Makes the ops of a GPU. Their kernels are compiled if there is one, and interpreted everywhere else."""
    monkeypatch.setenv("TRITON_INTERPRET", INTERPRET)
    pytest.importorskip("triton")
    from engines.llmeng.loading.gpu import triton_ops

    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        convert = interpreter._convert_float

        def as_a_gpu_does(numbers, source, target, rounding):
            """The interpreter's own conversion neither saturates nor carries into the exponent."""
            if target.is_fp8():
                return torch.tensor(numbers).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
            if source.is_fp8():
                wide = torch.float16 if target.is_fp16() else torch.float32
                return torch.tensor(numbers).view(torch.float8_e4m3fn).to(wide).numpy()
            return convert(numbers, source, target, rounding)

        monkeypatch.setattr(interpreter, "_convert_float", as_a_gpu_does)
    return triton_ops


@pytest.fixture(scope="session")
def make_requests():
    """Greedy requests with random prompts, from (prompt length, output length) pairs."""

    def make(lengths, vocab, seed=0):
        draw = random.Random(seed)
        return [Generate(n, draw.choices(range(vocab), k=size), out) for n, (size, out) in enumerate(lengths)]

    return make


@pytest.fixture(scope="session")
def generate():
    """Run requests to their end, and return each one's tokens and the scheduler's last figures."""
    from engines.llmeng.loop import make_engine
    from engines.llmeng.scheduling.blocks import BlockPool

    def run(executor, settings, requests, blocks, block_size, arrive_every=0, draft=None, grammars=None):
        engine = make_engine(
            settings, BlockPool(blocks, block_size), executor, draft, grammars=grammars, always_guess=True
        )
        outputs = {request.request: [] for request in requests}
        arrivals = [(index * arrive_every, request) for index, request in enumerate(requests)]
        for step in range(100_000):
            while arrivals and arrivals[0][0] <= step:
                engine.scheduler.add(arrivals.pop(0)[1])
            for token in engine.step():
                outputs[token.request].append(token)
            if engine.idle and not arrivals:
                return list(outputs.values()), engine.stats()
        raise AssertionError("the requests never finished")

    return run


@pytest.fixture(scope="session")
def smollm2():
    from engines.llmeng.config import find_model
    from engines.llmeng.settings import StartError

    try:
        return find_model("HuggingFaceTB/SmolLM2-135M-Instruct", with_weights=True)
    except StartError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def byte_tokenizer():
    """A token for each byte, then <end>, which is 256."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer
