"""Each fast path against the float32 reference, step by step, on random weights."""

import gc
import json
from array import array
from contextlib import closing
from dataclasses import is_dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from engines.llmeng.batch import Chunk, Constraints
from engines.llmeng.config import DeltaNet, Experts, Quantization, read_config
from engines.llmeng.families import GELU
from engines.llmeng.hybrid.weights import build_hybrid
from engines.llmeng.loading.formats import cache_format, reference_ops, weight_format
from engines.llmeng.loading.memory import GPU_OVERHEAD, weight_bytes, working_bytes
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.messages import Generate, Rules, Sampling
from engines.llmeng.model.cache import CacheFormat
from engines.llmeng.model.checkpoint import random_source
from engines.llmeng.model.decoder import forward
from engines.llmeng.model.inputs import Inputs, Shape, as_rows
from engines.llmeng.model.matrices import Matrix, WeightFormat
from engines.llmeng.model.tails import Tails
from engines.llmeng.model.weights import Reader, build_weights
from engines.llmeng.scheduling.grammars import Grammars
from engines.llmeng.settings import Settings
from engines.llmeng.speculation.ssd.client import DraftProcess

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

BLOCK = 64
MIXTURE = {"hidden": 2048, "mlp": 768, "heads": 32, "kv_heads": 4, "head_dim": 128, "experts": Experts(128, 8, True)}
MODELS = {  # The widths of real models, with few layers.
    "qwen3-0.6b": {"layers": 3, "hidden": 1024, "mlp": 3072, "heads": 16, "kv_heads": 8, "head_dim": 128},
    "qwen3-8b": {"hidden": 4096, "mlp": 12288, "heads": 32, "kv_heads": 8, "head_dim": 128},
    "qwen3-32b": {"hidden": 5120, "mlp": 25600, "heads": 64, "kv_heads": 8, "head_dim": 128},
    "smollm2": {"hidden": 576, "mlp": 1536, "heads": 9, "kv_heads": 3, "head_dim": 64, "qk_norm": False},
    "tiny": {"hidden": 64, "mlp": 96, "heads": 2, "kv_heads": 1, "head_dim": 64},
    "tiny-mixture": {"hidden": 64, "mlp": 96, "heads": 2, "kv_heads": 1, "head_dim": 64, "experts": Experts(16, 3)},
    "qwen3-30b-a3b": MIXTURE,
}
HYBRID = {"hidden": 1024, "mlp": 3584, "heads": 8, "kv_heads": 2, "head_dim": 256, "norm_offset": 1}
SHARED_EXPERT = HYBRID | {
    "mlp": 128,
    "experts": Experts(16, 4, True, 256),
    "delta": DeltaNet(1, 64, 16, 16, 128, 128, 4),
}
GEMMA = HYBRID | {"mlp": 512, "windows": (100, 0), "local_thetas": (100.0, 0.0), "query_scale": 0.8, "activation": GELU}
GEMMA |= {"post_norms": True, "scales_embedding": True}
FP8, FP8_BLOCKS, AWQ = Quantization("fp8"), Quantization("fp8", 128), Quantization("awq", 128)
EXACT = WeightFormat(torch.float32, "cuda")
ON_HOPPER = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


@pytest.fixture(autouse=True)
def memory_returned():
    """What the last test held, as several workers may share the GPU."""
    gc.collect()
    torch.cuda.empty_cache()


def widened(part, stored):
    """Weights, or any part of them, in float32."""
    if isinstance(part, Matrix):
        return Matrix.of(replace(stored, dtype=torch.float32).expand(part).float())
    if is_dataclass(part):
        return replace(part, **{name: widened(value, stored) for name, value in vars(part).items()})
    if isinstance(part, list):
        return [widened(each, stored) for each in part]
    return part.float() if torch.is_tensor(part) else part


def uneven_source(config):
    """Attention is sharp, so that a single wrong key shows, and groups differ in size, so that a wrong scale does."""
    draw = random_source("cuda")

    def fill(name, tensor):
        draw(name, tensor)
        if not config.norm_offset and ("q_norm" if config.qk_norm else "q_proj") in name:
            tensor *= 3
        if config.quantization.method != "none" and "_proj" in name:
            rows, columns = (torch.arange(size, device="cuda") for size in tensor.shape)
            tensor *= (
                0.5
                + (rows[:, None] * 3 + rows[:, None] // 128 * 2 + columns // 128 + len(name) + sum(name.encode()))
                % 7
                / 7
            )

    return fill


class Checked:
    """An executor that also runs each batch through the reference ops, in float32 and in the runner's own formats.

    The second gives the size of their rounding, which is all that the runner may be wrong by.
    """

    overlaps = True

    def __init__(self, config, settings, blocks):
        from engines.llmeng.loading.gpu import load_cuda_runner

        stored, layout = weight_format(settings, config), cache_format(settings, config)
        weights = (build_hybrid if config.delta else build_weights)(config, Reader(uneven_source(config), stored), 8192)
        self.settings, self.runner = load_cuda_runner(settings, config, weights, blocks)
        exact = CacheFormat(config, BLOCK, settings.max_running, torch.float32, kept_states=settings.kept_states)
        self.references = [
            (reference_ops(EXACT, exact), widened(weights, stored), exact.allocate(blocks, "cuda")),
            (reference_ops(stored, layout), weights, layout.allocate(blocks, "cuda")),
        ]
        for cache in (self.runner.cache, *(cache for *_, cache in self.references)):
            cache.kv.view(torch.uint8).fill_(0xFF)  # NaN in every type
        self.errors, self.roundings, self.routes = [], [], []

    def launch(self, batch):
        rows = as_rows(batch)
        shape = Shape.of(rows)
        inputs = Inputs.view(torch.frombuffer(self.runner.pack(rows, shape), dtype=torch.int32).cuda(), shape)
        Tails.place(self.runner.tails, inputs)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            for *_, cache in self.references:
                cache.copy_states(batch)
                cache.last_tokens.copy_(self.runner.cache.last_tokens)
            exact, rounded = (forward(*reference, inputs) for reference in self.references)
        wait = self.runner.launch(batch)
        logits = self.runner.ops.all_logits[: len(rows)].float()
        self.errors.append((logits - exact).norm(dim=1) / exact.norm(dim=1))
        self.roundings.append((rounded - exact).norm(dim=1) / exact.norm(dim=1))
        self.routes.append((len(rows), self.runner.route(rows)[0]))
        if not any(chunk.constrained or chunk.guesses for chunk in batch):
            for chunk, row, token in zip(batch, logits, wait().tokens, strict=True):
                assert chunk.sampling.temperature or token == row.argmax()
        return wait

    def constrain(self, constraints):
        self.runner.constrain(constraints)

    def assert_within_rounding(self):
        errors, roundings = torch.cat(self.errors), torch.cat(self.roundings)
        assert errors.mean() < 1.2 * roundings.mean() + 2e-5
        worst = 0.99 if self.runner.ops.config.experts else 1.0  # One other choice of a router can do any harm.
        assert errors.quantile(worst) < 2 * roundings.quantile(worst) + 2e-5
        # Rounding can change a router's choice, and the large errors of those rows would hide a path's small ones.
        for megakernel in {route.megakernel for _, route in self.routes}:
            taken = torch.tensor([route.megakernel == megakernel for rows, route in self.routes for _ in range(rows)])
            assert errors[taken].median() < 1.2 * roundings[taken].median() + 2e-5


def make_settings(**changes):
    usual = {"dtype": "bfloat16", "max_context": 4096, "max_running": 24, "max_batch_tokens": 3000}
    return Settings(model="random", device="cuda", **usual | changes)


@ON_HOPPER
@pytest.mark.parametrize("model", MODELS)
def test_megakernel_at_every_batch_size_and_back(model, make_config, make_requests, generate):
    config = make_config(**MODELS[model], vocab=5003)
    checked = Checked(config, make_settings(megakernel="on", max_running=10, max_batch_tokens=1024), 120)
    # These cross the ends of pages, and the length at which a block takes a second page.
    lengths = [(1015, 34), (1, 30), (56, 28), (2300, 24), (120, 20), (63, 16), (64, 14), (500, 10), (9, 8), (5, 5)]
    generate(checked, checked.settings, make_requests(lengths, config.vocab), 120, BLOCK, arrive_every=1)
    generate(checked, checked.settings, make_requests([(1, 70)], config.vocab), 120, BLOCK)
    checked.assert_within_rounding()
    most = max(checked.runner.megakernels)
    decodes = {(rows, route.megakernel) for rows, route in checked.routes if not route.shape.tiles}
    assert decodes == {(rows, rows <= most) for rows in range(1, 11)}


@ON_HOPPER
@pytest.mark.parametrize(
    ("model", "layers"),
    [("qwen3-0.6b", 28), ("qwen3-8b", 6), ("smollm2", 30), ("tiny", 9), ("tiny-mixture", 9), ("qwen3-30b-a3b", 3)],
)
def test_megakernel_gives_the_same_bits_every_time(model, layers, make_config):
    """It adds in a fixed order, so any difference is a race."""
    config = make_config(**MODELS[model] | {"layers": layers}, vocab=5003)
    runner = Checked(config, make_settings(megakernel="on", eager=True), 160).runner
    runner.cache.kv.normal_()
    for rows in runner.megakernels:
        batch = [Chunk([n], 1200 - 150 * n, array("i", range(20 * n, 20 * n + 20)), n, Sampling()) for n in range(rows)]
        runner.launch(batch)()
        first = runner.ops.all_logits[:rows].clone()
        for _ in range(300):
            runner.launch(batch)()
            assert torch.equal(runner.ops.all_logits[:rows], first)


@ON_HOPPER
@pytest.mark.parametrize(
    ("model", "quantization", "kv_cache"),
    [
        ("qwen3-8b", FP8, "fp8"),
        ("qwen3-8b", AWQ, "auto"),
        ("qwen3-32b", FP8_BLOCKS, "auto"),
        ("qwen3-0.6b", AWQ, "fp8"),
        ("smollm2", FP8_BLOCKS, "fp8"),
        ("qwen3-30b-a3b", FP8, "auto"),
        ("qwen3-30b-a3b", FP8_BLOCKS, "fp8"),
        ("tiny-mixture", FP8, "auto"),
    ],
    ids=str,
)
def test_megakernel_reads_quantized_weights_and_cache(model, quantization, kv_cache, make_config):
    """It does not round its inputs, so on a given cache it must be as close as bfloat16 is, and free of races."""
    torch.manual_seed(0)
    config = make_config(**MODELS[model], vocab=5003, quantization=quantization)
    checked = Checked(config, make_settings(megakernel="on", eager=True, kv_cache=kv_cache, max_batch_tokens=24), 160)
    runner, (_, exact_weights, _), (rounding, weights, cache) = checked.runner, *checked.references
    layout, unrounded = rounding.attention.format, rounding.products.format
    if quantization.method == "fp8":
        unrounded = replace(unrounded, rounds_inputs=False)
    runner.cache.kv.copy_(layout.encode(torch.randn_like(cache.kv, dtype=torch.bfloat16)))
    exact_cache = cache if kv_cache == "fp8" else checked.references[0][2]
    checked.references = [
        (reference_ops(EXACT, layout), exact_weights, exact_cache),
        (reference_ops(unrounded, layout), weights, cache),
    ]
    # Rounding tips a router's near ties, in the reference too. It takes many rows to compare how often.
    starts = (*(range(900, 1000) if config.experts else ()), 1200, 1151, 1152, 1100, 1279)
    for rows in runner.megakernels:
        for start in starts:
            batch = [
                Chunk([start + n], start - 150 * n, array("i", range(20 * n, 20 * n + 20)), n, Sampling())
                for n in range(rows)
            ]
            for each in (cache, exact_cache):
                each.kv.copy_(runner.cache.kv)
            checked.launch(batch)
            ours, theirs = runner.cache.kv[0].float(), cache.kv[0].float()
            assert (ours - theirs).abs().max() <= 0.5  # what it stored, give or take a step of e4m3
        first = runner.ops.all_logits[:rows].clone()
        for _ in range(100):
            runner.launch(batch)()
            assert torch.equal(runner.ops.all_logits[:rows], first)
    checked.assert_within_rounding()
    assert all(route.megakernel for _, route in checked.routes)


@ON_HOPPER
def test_one_long_row_among_short_ones_is_left_to_the_batched_path(make_config, make_requests, generate):
    config = make_config(**MODELS["qwen3-0.6b"], vocab=5003)
    checked = Checked(config, make_settings(max_running=8, max_batch_tokens=4096, max_context=8192), 120)
    generate(checked, checked.settings, make_requests([(6000, 12), *[(9, 4)] * 6], config.vocab), 120, BLOCK)
    checked.assert_within_rounding()
    assert {(7, False), (1, True)} <= {
        (rows, route.megakernel) for rows, route in checked.routes if not route.shape.tiles
    }


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("qwen3-0.6b", {}),
        ("qwen3-0.6b", {"eager": True}),
        ("qwen3-0.6b", {"attention": "sdpa"}),
        ("qwen3-8b", {"megakernel": "off"}),
        ("qwen3-0.6b", {"kv_cache": "fp8"}),
        ("qwen3-8b", {"megakernel": "off", "quantization": FP8}),
        ("qwen3-0.6b", {"quantization": FP8_BLOCKS}),
        ("smollm2", {"quantization": FP8_BLOCKS, "kv_cache": "fp8"}),
        ("smollm2", {"dtype": "float16"}),
        ("smollm2", {"dtype": "float32"}),
    ],
    ids=str,
)
def test_batched_with_chunks_preemption_and_shared_prefixes(model, changes, make_config, make_requests, generate):
    changes = dict(changes)
    config = make_config(**MODELS[model], vocab=5003, quantization=changes.pop("quantization", Quantization()))
    checked = Checked(config, make_settings(**changes), 78)
    sizes = [3100, 33, 127, 128, 129, 600, *range(52, 64), 257, 2]
    requests = make_requests([(size, 14 + n % 9) for n, size in enumerate(sizes)], config.vocab)
    requests[-2].prompt[:200] = requests[5].prompt[:200]
    _, stats = generate(checked, checked.settings, requests, 78, BLOCK)
    generate(checked, checked.settings, requests[1:], 78, BLOCK, arrive_every=1)
    checked.assert_within_rounding()
    assert stats.preemptions
    assert stats.prefix_hits


@pytest.mark.parametrize("kv_cache", ["auto", "fp8"])
def test_decodes_read_their_shared_prefixes_once_in_graphs(kv_cache, make_config, make_requests, generate):
    config = make_config(**MODELS["qwen3-0.6b"], vocab=5003)
    checked = Checked(config, make_settings(kv_cache=kv_cache, megakernel="off", max_running=48), 200)
    requests = make_requests([(2100 + 3 * n, 50 - n) for n in range(44)] + [(70, 9)], config.vocab)
    for n, request in enumerate(requests[2:-1]):
        request.prompt[:2080] = requests[n % 3 // 2].prompt[:2080]
    generate(checked, checked.settings, requests, 200, BLOCK, arrive_every=1)
    checked.assert_within_rounding()
    shared = [route for _, route in checked.routes if route.shape.sharing]
    assert {route.shape.tiles > 0 for route in shared} == {True, False}
    assert all(route in checked.runner.graphs for route in shared)


@pytest.mark.parametrize("quantization", [Quantization(), FP8, FP8_BLOCKS], ids=str)
@pytest.mark.parametrize(
    "sizes", [MIXTURE, HYBRID | {"delta": DeltaNet(1, 64, 16, 16, 128, 128, 4)}], ids=["qwen3-30b-a3b", "qwen3.5-0.8b"]
)
def test_experts_and_delta_nets_in_graphs(sizes, quantization, make_config, make_requests, generate):
    config = make_config(**sizes, vocab=5003, quantization=quantization)
    megakernel = "off" if config.experts else "auto"  # A delta net must go without it unasked.
    checked = Checked(config, make_settings(max_batch_tokens=1024, prefix_cache=False, megakernel=megakernel), 36)
    requests = make_requests([(size, 20) for size in (1100, 1, 129, *range(48, 64))], config.vocab)
    _, stats = generate(checked, checked.settings, requests, 36, BLOCK)
    checked.assert_within_rounding()
    assert stats.preemptions
    assert not checked.runner.megakernels
    assert checked.settings.eager or all(route in checked.runner.graphs for _, route in checked.routes)


@pytest.mark.parametrize(
    ("model", "quantization", "kv_cache", "megakernel"),
    [
        ("smollm2", Quantization(), "auto", "off"),
        pytest.param("qwen3-8b", Quantization(), "auto", "on", marks=ON_HOPPER),
        pytest.param("smollm2", FP8, "fp8", "on", marks=ON_HOPPER),
    ],
    ids=str,
)
def test_guesses_are_checked_in_graphs(model, quantization, kv_cache, megakernel, make_config, make_requests, generate):
    """The model drafts for itself, so only rounding can make a guess wrong."""
    config = make_config(**MODELS[model], vocab=5003, quantization=quantization)
    changes = {"kv_cache": kv_cache, "megakernel": megakernel, "max_running": 8, "max_batch_tokens": 256}
    settings = make_settings(speculative="draft:3:itself", **changes)
    checked, draft = Checked(config, settings, 20), Checked(config, settings, 20)
    draft.runner.draft_for(checked.runner)
    requests = make_requests([(300, 40), (50, 150), (1, 20)], config.vocab)
    requests[1].sampling = Sampling(1.0, seed=1)
    outputs, stats = generate(checked, checked.settings, requests, 20, BLOCK, draft=draft)
    checked.assert_within_rounding()
    draft.assert_within_rounding()
    assert stats.accepted_tokens > stats.draft_tokens / (2 if kv_cache == "auto" else 4)
    assert (4, megakernel == "on") in {(rows, route.megakernel) for rows, route in checked.routes}
    ahead, _ = generate(checked.runner, checked.settings, requests, 20, BLOCK, draft=draft.runner)
    assert ahead == outputs  # Now nothing waits for the GPU between steps.


@pytest.mark.parametrize("speculative", ["none", "ngram:3", "draft:3:itself"])
def test_schemas_and_penalties_hold_with_a_batch_in_flight(
    speculative, make_config, generate, byte_tokenizer, tmp_path
):
    from llguidance import LLMatcher

    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = msgspec.structs.replace(make_config(**MODELS["smollm2"], vocab=5003), eos_ids=(256,))
    settings = make_settings(speculative=speculative, max_running=12, max_batch_tokens=64)
    checked = Checked(config, settings, 30)
    draft = Checked(config, settings, 30).runner if settings.draft_model else None
    if draft:
        draft.draft_for(checked.runner)

    def request(n):
        schema = {"type": "array", "items": {"enum": [n, "x"]}, "minItems": 2 + 3 * n, "maxItems": 2 + 3 * n}
        rules = Rules(
            0.1, 0.1, 1.1, 0.001, grammar=LLMatcher.grammar_from_json_schema(schema, {"whitespace_flexible": False})
        )
        return Generate(n, [n] * 9, 200, Sampling(n % 2, top_p=0.9, seed=n), stop_ids=(256,), rules=rules)

    requests = [*map(request, range(11)), Generate(11, [1], 30, rules=Rules(logit_bias={7: 100}))]
    grammars = Grammars(tmp_path, config)
    (*lists, biased), stats = generate(checked.runner, checked.settings, requests, 30, BLOCK, 0, draft, grammars)
    for n, tokens in enumerate(lists):
        written = json.loads(byte_tokenizer.decode([token.id for token in tokens]))
        assert (len(written), tokens[-1].finish_reason) == (2 + 3 * n, "stop")
        assert set(written) <= {n, "x"}
    assert [token.id for token in biased] == [7] * 30
    assert (stats.draft_tokens > 0) == (speculative != "none")


def test_large_masks_outlast_the_forward_pass_that_they_wait_behind():
    from engines.llmeng.cuda.constraints import LARGE_BYTES, CudaConstrainer

    constrainer, copies = CudaConstrainer(), []
    for value in range(4):
        torch.cuda._sleep(10**7)
        copies.append(constrainer.send(np.full(LARGE_BYTES, value, np.int32)).clone())
    assert [each.unique().tolist() for each in copies] == [[0], [1], [2], [3]]


def test_a_separate_draft_prepares_guesses_in_its_own_process(generate, make_requests, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    rest = {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 5003, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(sizes | rest))
    config = read_config(tmp_path)
    asked = make_settings(speculative=f"ssd:3:{tmp_path}", dummy_weights=True, max_running=4, max_batch_tokens=64)
    with closing(DraftProcess()) as process:
        settings, (runner,) = load_runners(asked, config, tmp_path)
        blocks = process.load(settings, config, runner.cache.blocks)
        requests = make_requests([(100, 90), (5, 40)], config.vocab)
        requests[1].sampling = Sampling(1.0, seed=1)
        outputs, stats = generate(runner, settings, requests, blocks, BLOCK, draft=process.ask)
    assert [len(tokens) for tokens in outputs] == [90, 40]
    assert stats.accepted_tokens > stats.draft_tokens / 2  # Dummy weights are the same in both.
    assert stats.prepared_rounds > stats.draft_rounds / 2


def test_collectives_in_graphs(make_config, make_requests, generate, monkeypatch):
    """One rank's path through NCCL, in a group of one."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        config = make_config(**MODELS["smollm2"], vocab=5003)
        checked = Checked(config, make_settings(tensor_parallel=2, max_running=4, max_batch_tokens=256), 20)
        generate(checked, checked.settings, make_requests([(300, 30), (50, 40)], config.vocab), 20, BLOCK)
        checked.assert_within_rounding()
        assert all(route in checked.runner.graphs for _, route in checked.routes)
        checked.runner.graphs.clear()  # NCCL waits for the graphs that hold it.
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("model", "quantization"), [("qwen3-32b", "auto"), ("qwen3-32b", "fp8"), ("qwen3-30b-a3b", "fp8")]
)
def test_the_largest_steps_take_the_memory_that_was_set_aside(model, quantization, make_config):
    before, config = torch.cuda.memory_reserved(), make_config(**MODELS[model], vocab=151_936)
    asked = Settings(model="", dummy_weights=True, max_context=128, quantization=quantization, megakernel="off")
    settings, (runner,) = load_runners(asked, config, Path())
    for size in (32, 1, 20, 27):
        batch = [Chunk([1] * size, 0, array("i", [n]), n, Sampling(logprobs=20), constrained=True) for n in range(256)]
        wait = runner.launch(batch)
        runner.constrain(Constraints([], list(range(256)), b"U" * (256 * config.vocab // 8)))
        wait()
    config = runner.ops.config
    working = torch.cuda.memory_reserved() - before - weight_bytes(settings, config) - runner.cache.kv.nbytes
    assert working_bytes(settings, config) / 2 < working < working_bytes(settings, config) + GPU_OVERHEAD / 2


@pytest.mark.parametrize("extra", [{"qkv_bias": True}, {"windows": (0, 100)}], ids=str)
def test_biases_and_windows_go_without_the_megakernel(extra, make_config, make_requests, generate):
    config = make_config(**MODELS["smollm2"], vocab=5003, **extra)
    checked = Checked(config, make_settings(max_running=4, max_batch_tokens=256), 20)
    generate(checked, checked.settings, make_requests([(300, 30), (90, 40)], config.vocab), 20, BLOCK)
    checked.assert_within_rounding()
    assert (checked.settings.megakernel, checked.settings.eager) == ("off", False)


@ON_HOPPER
@pytest.mark.parametrize(
    ("sizes", "quantization"),
    [(GEMMA, Quantization()), (GEMMA, FP8), (SHARED_EXPERT, Quantization()), (SHARED_EXPERT, FP8)],
    ids=["gemma3", "gemma3-fp8", "qwen3.5-moe", "qwen3.5-moe-fp8"],
)
def test_gemma_and_shared_experts_in_graphs(sizes, quantization, make_config, make_requests, generate):
    config = make_config(**sizes, vocab=5003, quantization=quantization)
    checked = Checked(
        config, make_settings(max_running=8, max_batch_tokens=256, kept_states=4 * bool(config.delta)), 24
    )
    requests = make_requests([(size, 40) for size in (400, 90, 1, 129, 60, 61, 450)], config.vocab)
    requests[-1].prompt[:400] = requests[0].prompt
    _, stats = generate(checked, checked.settings, requests, 24, BLOCK, arrive_every=1)
    checked.assert_within_rounding()
    assert stats.prefix_hits == 384
    assert not checked.runner.megakernels
    assert all(route in checked.runner.graphs for _, route in checked.routes)


def test_prompt_logprobs_match_those_given_while_generating(make_config, make_requests, generate):
    config = make_config(**MODELS["qwen3-0.6b"], vocab=5003)
    checked = Checked(config, make_settings(max_running=2, max_batch_tokens=150), 20)
    (first,) = make_requests([(5, 200)], config.vocab)
    first.sampling = Sampling(1.0, logprobs=1)
    (tokens,), _ = generate(checked.runner, checked.settings, [first], 20, BLOCK)
    again = Generate(1, first.prompt + [token.id for token in tokens], 3, first.sampling, score_prompt=True)
    (_, (scored, *_)), _ = generate(checked.runner, checked.settings, [first, again], 20, BLOCK, arrive_every=3)
    expected = [token.logprobs.chosen for token in tokens]
    assert [each.chosen for each in scored.prompt_logprobs[4:]] == pytest.approx(expected, abs=0.2)


def test_sampling_logprobs_and_bans_with_a_batch_in_flight(make_config, make_requests, generate):
    config = make_config(**MODELS["qwen3-0.6b"], vocab=5003)
    checked = Checked(config, make_settings(max_running=2, max_batch_tokens=64), 20)
    (plain,) = make_requests([(40, 60)], config.vocab)

    def run(**changes):
        (tokens,), _ = generate(
            checked.runner, checked.settings, [msgspec.structs.replace(plain, **changes)], 20, BLOCK
        )
        return [token.id for token in tokens], [token.logprobs for token in tokens]

    (in_step,), _ = generate(checked, checked.settings, [plain], 20, BLOCK)
    greedy, logprobs = run(sampling=Sampling(logprobs=2))
    assert greedy == [token.id for token in in_step]
    assert all(each.chosen == each.top[0][1] for each in logprobs)
    assert run(stop_ids=(greedy[5],))[0] == greedy[: greedy.index(greedy[5]) + 1]
    assert greedy[5] not in run(stop_ids=(greedy[5],), min_tokens=60)[0]

    sampled, logprobs = run(sampling=Sampling(1.0, top_k=3, top_p=0.99, seed=1, logprobs=3))
    assert all(each.chosen >= each.top[-1][1] for each in logprobs)
    assert greedy != sampled == run(sampling=Sampling(1.0, top_k=3, top_p=0.99, seed=1))[0]
