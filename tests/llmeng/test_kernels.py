"""Each Triton op against the reference: compiled on a GPU, and through Triton's interpreter everywhere else."""

import random
from array import array
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from engines.llmeng.batch import HELD, PENDING, Chunk
from engines.llmeng.config import DeltaNet, Experts
from engines.llmeng.families import GELU
from engines.llmeng.fp8.format import Fp8Cache
from engines.llmeng.hybrid.delta import Recurrent
from engines.llmeng.loading.formats import reference_ops
from engines.llmeng.messages import Sampling
from engines.llmeng.model import sharing
from engines.llmeng.model.cache import CacheFormat
from engines.llmeng.model.constraints import Constrainer
from engines.llmeng.model.inputs import Inputs, Shape, as_rows, pack
from engines.llmeng.model.matrices import Matrix, WeightFormat
from engines.llmeng.model.ops import lowest_kept
from engines.llmeng.model.tails import Tails
from engines.llmeng.model.weights import rotary_table

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not GPU, reason="needs a CUDA device")]
DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=ON_GPU), pytest.param(torch.float16, marks=ON_GPU)]
HALVES = [torch.float16, pytest.param(torch.bfloat16, marks=ON_GPU)]
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}
BLOCK, BLOCKS, SEATS = 64, 120, 80


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def both_ops(triton_ops):
    def make(config, dtype, rows=SEATS, cache=CacheFormat):
        formats = WeightFormat(dtype, DEVICE), cache(config, BLOCK, SEATS, dtype)
        return triton_ops(*formats, rows), reference_ops(*formats)

    return make


def noise(*size, dtype):
    return torch.randn(*size, device=DEVICE).to(dtype)


def assert_close(result, reference, dtype):
    errors = (result.float() - reference).norm(dim=-1) / reference.norm(dim=-1)
    assert errors.max() < TOLERANCE[dtype]


def chunks(spans):
    """Chunks over scattered blocks, from (start, count) pairs."""
    free = random.Random(0).sample(range(BLOCKS), BLOCKS)
    tables = [array("i", [free.pop() for _ in range(0, start + count, BLOCK)]) for start, count in spans]
    return [Chunk([1] * n, start, tables[seat], seat, Sampling()) for seat, (start, n) in enumerate(spans)]


def upload(batch, padding=0, shared=None, span=1):
    shape = Shape(*(size + padding for size in Shape.of(batch)[:4]), shared is not None, span)
    packed = torch.frombuffer(pack(batch, shape, BLOCK, BLOCKS * BLOCK, SEATS, shared), dtype=torch.int32)
    return Inputs.view(packed.to(DEVICE), shape)


def test_embedding_takes_pending_tokens_from_their_seats(make_config, both_ops):
    batch = chunks([(5, 1), (9, 1), (0, 3)])
    batch[0].tokens, batch[1].tokens, batch[2].tokens = [7], [PENDING], [1, 2, 299]
    embedding = noise(300, 72, dtype=torch.float32)
    last_tokens = torch.arange(100, 101 + SEATS, dtype=torch.int32, device=DEVICE)
    for ops in both_ops(make_config(hidden=72), torch.float32):
        assert torch.equal(ops.embed(embedding, upload(batch), last_tokens), embedding[[7, 101, 1, 2, 299]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", GELU])
def test_norm_and_activation(make_config, both_ops, dtype, activation):
    fast, reference = (ops.products for ops in both_ops(make_config(hidden=72, mlp=1096, activation=activation), dtype))
    x, weight, gate_up = noise(5, 72, dtype=dtype), noise(72, dtype=dtype), noise(2192, 72, dtype=dtype) / 8
    assert_close(fast.norm(x, weight), reference.norm(x.float(), weight.float()), dtype)
    assert_close(
        fast.gated_linear(x, Matrix.of(gate_up)), reference.gated_linear(x.float(), Matrix.of(gate_up.float())), dtype
    )


def test_fused_gated_linear(make_config, both_ops):
    if GPU and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper uses this kernel")
    dtype, tokens = (torch.bfloat16, 2200) if GPU else (torch.float32, 150)
    fast, reference = (ops.products for ops in both_ops(make_config(hidden=136, mlp=1096), dtype))
    x, gate_up = noise(tokens, 136, dtype=dtype), noise(2192, 136, dtype=dtype) / 8
    assert_close(
        fast.fused_gated_linear(x, gate_up), reference.gated_linear(x.float(), Matrix.of(gate_up.float())), dtype
    )


@pytest.mark.parametrize(
    ("experts", "hidden", "mlp", "counts", "dtype"),
    [
        (Experts(6, 2, False), 128, 40, [1, 20], torch.float32),
        (Experts(3, 3, True), 72, 136, [9, 57], torch.float16),
        pytest.param(Experts(128, 8, True), 2048, 768, [1, 7, 127, 300, 8192], torch.bfloat16, marks=ON_GPU),
        pytest.param(Experts(37, 3, True), 256, 128, [1, 64, 65, 128, 129, 2000], torch.bfloat16, marks=ON_GPU),
    ],
)
def test_experts(make_config, both_ops, experts, hidden, mlp, counts, dtype):
    fast, reference = (ops.products for ops in both_ops(make_config(hidden=hidden, mlp=mlp, experts=experts), dtype))
    gate_up = noise(experts.count * 2 * mlp, hidden, dtype=dtype) * hidden**-0.5
    down = noise(experts.count * hidden, mlp, dtype=dtype) * mlp**-0.5
    router = torch.eye(experts.count, hidden, dtype=dtype, device=DEVICE)  # Rounding must not change the choice.
    for tokens in counts:  # Each turn also shows that the last left its counts at zero.
        x, residual = noise(tokens, hidden, dtype=dtype), noise(tokens, hidden, dtype=dtype) / 8
        x[:, : experts.count] = torch.rand(tokens, experts.count).argsort() / 32
        x[:, 0] += 65 / 64  # a favourite, which needs several tiles
        exact = Matrix.of(gate_up.float()), Matrix.of(down.float())
        expected = reference.add_experts(residual.float().clone(), x.float(), None, router.float(), *exact)
        x[1::5] = torch.nan  # as padding may
        real = ~x[:, 0].isnan()
        result = fast.add_experts(residual, x, None, router, Matrix.of(gate_up), Matrix.of(down))
        assert_close(result[real], expected[real], dtype)
    assert all(kernel.built for kernel in fast.experts.hopper.values())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "normed"), [(16, 8, 128, True), (9, 3, 24, False)])
def test_rotation_and_cache_write(make_config, both_ops, dtype, heads, kv_heads, dim, normed):
    config = make_config(heads=heads, kv_heads=kv_heads, head_dim=dim)
    fast, reference = (ops.attention for ops in both_ops(config, dtype))
    inputs = upload(chunks([(0, 1), (700, 1), (60, 8)]))
    qkv, norm = noise(10, (heads + 2 * kv_heads) * dim, dtype=dtype), noise(2, dim, dtype=dtype) if normed else None
    rotary = rotary_table(config, 1000).to(DEVICE)
    expected_cache = torch.ones(2, kv_heads, (BLOCKS + 1) * BLOCK, dim, device=DEVICE)
    cache = expected_cache.to(dtype, copy=True)
    expected = reference.rotate_and_store(qkv.float().clone(), norm, rotary, expected_cache, inputs)
    assert_close(fast.rotate_and_store(qkv, norm, rotary, cache, inputs), expected, dtype)
    assert_close(cache, expected_cache, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "spans"),
    [
        (2, 1, 128, [(0, 1), (63, 1), (64, 1), (200, 1), (0, 2), (0, 129), (61, 70), (128, 128)]),
        (6, 2, 24, [(2200, 1), (130, 3)]),
        pytest.param(4, 1, 256, [(700, 1), (61, 200)], marks=ON_GPU),
        (1, 1, 64, [(64 + n, 1) for n in range(34)]),
    ],
)
def test_attention(make_config, both_ops, dtype, heads, kv_heads, dim, spans):
    if GPU and dtype == torch.float32:
        pytest.skip("on a GPU, float32 attention is SDPA's")
    if dim > 128 and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has the shared memory")
    config = make_config(heads=heads, kv_heads=kv_heads, head_dim=dim)
    fast, reference = (ops.attention for ops in both_ops(config, dtype))
    batch = chunks(spans)
    cache = torch.full((2, kv_heads, (BLOCKS + 1) * BLOCK, dim), torch.nan, dtype=dtype, device=DEVICE)
    for chunk in batch:
        slots = [chunk.blocks[at // BLOCK] * BLOCK + at % BLOCK for at in range(chunk.start + len(chunk.tokens))]
        cache[:, :, slots] = noise(2, kv_heads, len(slots), dim, dtype=dtype)
    tokens = Shape.of(batch).tokens
    queries = (2 * noise(tokens + 3, heads + 2 * kv_heads, dim, dtype=dtype))[:, :heads]
    expected = reference.attend(queries[:tokens].float(), cache.float(), upload(batch))
    for padding in (0, 3):  # The second turn also shows that the first left its counters at zero.
        assert_close(fast.attend(queries, cache, upload(batch, padding))[:tokens], expected, dtype)


@pytest.mark.parametrize(
    ("dim", "window", "kind"),
    [
        (32, 20, CacheFormat),
        (128, 300, CacheFormat),
        pytest.param(128, 20, Fp8Cache, marks=ON_GPU),
        pytest.param(256, 300, CacheFormat, marks=ON_GPU),
    ],
)
def test_attention_within_a_window(make_config, both_ops, dim, window, kind):
    if dim > 128 and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has the shared memory")
    dtype, config = torch.bfloat16 if GPU else torch.float32, make_config(heads=2, kv_heads=1, head_dim=dim)
    fast, reference = (ops.attention for ops in both_ops(replace(config, windows=(window, 0)), dtype, cache=kind))
    batch = chunks([(0, 1), (window - 1, 1), (window + 63, 1), (900, 1), (0, 140), (window + 127, 130), (700, 2)])
    cache = fast.format.encode(noise(2, 1, (BLOCKS + 1) * BLOCK, dim, dtype=dtype))
    tokens = Shape.of(batch).tokens
    queries = (2 * noise(tokens + 3, 4, dim, dtype=dtype))[:, :2]
    expected = reference.attend(queries[:tokens].float(), cache.float(), upload(batch), window)
    for chunk in batch[3:]:  # It must not read what lies well behind the window.
        for block in chunk.blocks[: max(chunk.start + 1 - window, 0) // 128 * 2]:
            cache[:, :, block * BLOCK : (block + 1) * BLOCK].view(torch.uint8).fill_(0xFF)
    for padding in (0, 3):
        assert_close(fast.attend(queries, cache, upload(batch, padding), window)[:tokens], expected, dtype)
    assert all(each.kernel.built for each in [fast.hopper_prefills.get(window)] if each)


@pytest.mark.parametrize("dtype", HALVES)
def test_an_fp8_cache_is_written_and_read(make_config, both_ops, dtype):
    config = make_config(heads=4, kv_heads=2, head_dim=64)
    fast, reference = (ops.attention for ops in both_ops(config, dtype, cache=Fp8Cache))
    ours, theirs = (fast.format.allocate(BLOCKS, DEVICE).kv[0] for _ in range(2))
    for cache in (ours, theirs):
        cache.view(torch.uint8).fill_(0xFF)  # NaN
    rotary, batch = rotary_table(config, 300).to(DEVICE), chunks([(0, 200), (0, 70)])
    steps = [[(0, 0, 199), (1, 0, 5)], [(0, 199, 1), (1, 5, 65)]]
    for step in steps:
        inputs = upload([Chunk([1] * n, start, batch[seat].blocks, seat, Sampling()) for seat, start, n in step])
        qkv = noise(inputs.shape.tokens, 8 * 64, dtype=dtype)
        qkv[0, -1] = 1000  # beyond e4m3
        reference.rotate_and_store(qkv.float().clone(), None, rotary, theirs, inputs)
        queries = fast.rotate_and_store(qkv, None, rotary, ours, inputs)
        assert (ours.view(torch.uint8) != theirs.view(torch.uint8)).sum() < 20  # A last bit can flip a code.
        assert ours.float().nan_to_num().max() == 448
        assert_close(fast.attend(queries, ours, inputs), reference.attend(queries.float(), ours, inputs), dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "kind"),
    [(6, 2, 24, CacheFormat), (16, 1, 64, Fp8Cache), pytest.param(32, 8, 128, CacheFormat, marks=ON_GPU)],
)
def test_a_shared_prefix_is_read_once(make_config, both_ops, dtype, heads, kv_heads, dim, kind, monkeypatch):
    monkeypatch.setattr(sharing, "LAUNCH_COST", -(10**6))
    config = make_config(heads=heads, kv_heads=kv_heads, head_dim=dim)
    fast, reference = (ops.attention for ops in both_ops(config, dtype, cache=kind))
    batch = chunks([(900, 1), (70, 1), (640, 1), (300, 1), (700, 1), (256, 1), (1500, 1), (641, 1), (650, 1), (600, 9)])
    for row, like, blocks in [(2, 0, 10), (4, 0, 10), (6, 0, 10), (7, 0, 10), (8, 0, 10), (5, 3, 4), (9, 0, 9)]:
        batch[row].blocks[:blocks] = batch[like].blocks[:blocks]
    plan = sharing.plan_sharing(batch, BLOCK, config)
    assert list(plan.prefixes[::3]) == [10, 0, 10, 4, 10, 4, 10, 10, 10]
    cache = fast.format.encode(noise(2, kv_heads, (BLOCKS + 1) * BLOCK, dim, dtype=dtype))
    tokens = Shape.of(batch).tokens
    queries = (2 * noise(tokens + 3, heads + 2 * kv_heads, dim, dtype=dtype))[:, :heads]
    expected = reference.attend(queries[:tokens].float(), cache.float(), upload(batch))
    assert_close(fast.attend(queries, cache, upload(batch, 3, plan))[:tokens], expected, dtype)
    if dim == 24:  # A layer with a window goes without the shares.
        expected = reference.attend(queries[:tokens].float(), cache.float(), upload(batch), 100)
        assert_close(fast.attend(queries, cache, upload(batch, 3, plan), 100)[:tokens], expected, dtype)


@pytest.mark.parametrize(
    ("net", "dtype"),
    [
        (DeltaNet(1, 8, 1, 2, 12, 20, 4), torch.float32),
        pytest.param(DeltaNet(1, 64, 16, 32, 128, 128, 4), torch.bfloat16, marks=ON_GPU),
        pytest.param(DeltaNet(1, 8, 8, 16, 12, 20, 4), torch.bfloat16, marks=ON_GPU),
    ],
)
def test_delta_net(make_config, both_ops, net, dtype):
    config = make_config(delta=net)
    fast, reference = both_ops(config, dtype)
    batch = chunks([(0, 1), (9, 1), (0, 2), (5, 2), (3, 300 if GPU else 131)])
    rates = torch.stack([-torch.logspace(-3, 0, net.value_heads), torch.randn(net.value_heads)]).to(DEVICE)
    layer = SimpleNamespace(index=1, taps=noise(net.taps, net.channels, dtype=dtype), rates=rates)
    ours = Recurrent.allocate(config, len(batch), dtype, DEVICE)
    for tensor in (ours.recent, ours.states):
        tensor.normal_()[1, [0, 2]] = torch.nan  # left by another sequence
    theirs = Recurrent(ours.recent.float().clone(), ours.states.clone())
    tokens = Shape.of(batch).tokens
    projected = noise(tokens + 3, net.channels + 2 * net.value_heads, dtype=dtype)
    projected[40:100] = projected[40]  # Keys that repeat make the hardest system to solve.
    expected = reference.recall(projected[:tokens].float(), layer, theirs, upload(batch))
    assert_close(fast.recall(projected, layer, ours, upload(batch, 3))[:tokens].flatten(1), expected.flatten(1), dtype)
    assert_close(ours.states.flatten(2), theirs.states.flatten(2), dtype)
    assert torch.equal(ours.recent.float(), theirs.recent)


def draw(ops, logits, samplings, position=0, **options):
    batch = [Chunk([1], position, array("i", [0]), 0, sampling) for sampling in samplings]
    last_tokens = torch.zeros(SEATS + 1, dtype=torch.int32, device=DEVICE)
    tokens = ops.sample(logits.expand(len(batch), -1).contiguous(), upload(batch), last_tokens, **options).tolist()
    assert last_tokens[0].item() in tokens
    return tokens


@pytest.mark.parametrize("dtype", HALVES)
def test_greedy_takes_the_first_of_the_best(make_config, both_ops, dtype):
    logits = noise(5000, dtype=dtype)
    logits[[2500, 2600, 4999]] = 9
    for ops in both_ops(make_config(vocab=5000), dtype):
        assert draw(ops, logits, [Sampling()]) == [2500]
        assert 0 <= draw(ops, logits * torch.nan, [Sampling()])[0] < 5000


@pytest.mark.parametrize("dtype", HALVES)
def test_the_floor_is_the_one_that_sorting_finds(make_config, both_ops, dtype):
    fast, _ = both_ops(make_config(vocab=5000), dtype)
    cuts = [(1, 1), (50, 1), (4000, 1), (0, 0.6), (0, 0.95), (0, 1e-60), (40, 0.7)]
    inputs = upload([Chunk([1], 0, array("i", [0]), 0, Sampling(0.5, *cut)) for cut in cuts])
    for shift in (0, -12):  # The second turn also shows that the first left the histograms empty.
        logits = 2 * noise(len(cuts), 5000, dtype=dtype) + shift
        logits[:, 7] = -torch.inf
        expected = [lowest_kept(row.float() / 0.5, *cut).item() * 0.5 for row, cut in zip(logits, cuts, strict=True)]
        assert fast.find_floors(logits, inputs).tolist() == expected


def test_a_draw_is_the_same_whether_or_not_the_batch_has_cuts(make_config, both_ops):
    fast, _ = both_ops(make_config(vocab=5000), torch.float16)
    logits, samplings = noise(5000, dtype=torch.float16), [Sampling(), Sampling(1.0, seed=1), Sampling(1.0, seed=2)]
    tokens = draw(fast, logits, samplings, cuts=False)
    assert len(set(tokens)) == 3
    assert draw(fast, logits, samplings) == tokens


@pytest.mark.parametrize("which", [0, 1], ids=["triton", "reference"])
def test_draws_follow_the_distribution_and_the_seed(make_config, both_ops, which):
    count = 20_000 if GPU and which == 0 else 150 if which == 0 else 2000
    ops = both_ops(make_config(vocab=2100), torch.float16, count)[which]
    shares = {3: 0.7, 2050: 0.2, 1000: 0.1}
    logits = torch.full((2100,), -60.0, device=DEVICE)
    logits[list(shares)] = 2 * torch.tensor(list(shares.values()), device=DEVICE).log()
    logits = logits.half()
    samplings = [Sampling(2.0, seed=seed) for seed in range(count)]
    tokens = draw(ops, logits, samplings)
    for token, share in shares.items():
        assert abs(tokens.count(token) / count - share) < 4 * (share * (1 - share) / count) ** 0.5
    assert draw(ops, logits, samplings[10:30]) == tokens[10:30]
    assert draw(ops, logits, samplings[10:30], position=1) != tokens[10:30]
    assert set(draw(ops, logits, [Sampling(100.0, top_k=2, seed=seed) for seed in range(8)])) == {3, 2050}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "span", "kind"),
    [
        (6, 2, 24, 3, CacheFormat),
        pytest.param(32, 8, 128, 4, CacheFormat, marks=ON_GPU),
        pytest.param(16, 2, 128, 4, Fp8Cache, marks=ON_GPU),
    ],
)
def test_guesses_attend_in_one_pass(make_config, both_ops, dtype, heads, kv_heads, dim, span, kind):
    config = make_config(heads=heads, kv_heads=kv_heads, head_dim=dim)
    fast, reference = (ops.attention for ops in both_ops(config, dtype, cache=kind))
    whole = chunks([(382, 3), (0, 1), (62, 7), (130, 1), (1, 2), (70, 9)])
    batch = [Chunk([1], c.start, c.blocks, c.seat, c.sampling, guesses=c.tokens[1:]) for c in whole[:-1]] + whole[-1:]
    cache = torch.full((2, kv_heads, (BLOCKS + 1) * BLOCK, dim), torch.nan, dtype=dtype, device=DEVICE)
    for chunk in whole:
        slots = [chunk.blocks[at // BLOCK] * BLOCK + at % BLOCK for at in range(chunk.start + len(chunk.tokens))]
        cache[:, :, slots] = noise(2, kv_heads, len(slots), dim, dtype=dtype)
    cache, tokens = fast.format.encode(cache), Shape.of(whole).tokens
    queries = (2 * noise(tokens + 3, heads + 2 * kv_heads, dim, dtype=dtype))[:, :heads]
    expected = reference.attend(queries[:tokens].float(), cache.float(), upload(whole))
    for padding in (0, 3):
        inputs = upload(as_rows(batch), padding, span=span)
        assert_close(fast.attend(queries, cache, inputs)[:tokens], expected, dtype)
    assert sum(part == 0 < parts for _, part, parts in inputs.pieces[:-3].unfold(0, 3, 3).tolist()) == 4 + -(-7 // span)


@pytest.mark.parametrize("sure", [False, True])
def test_held_tokens_are_placed_and_guesses_accepted(make_config, triton_ops, sure):
    from engines.llmeng.cuda.tails import TritonTails

    batch = chunks([(60, 9), (5, 9), (20, 9), (30, 9), (0, 9), (40, 5)])
    held = [HELD - 1, HELD - 2, HELD - 3]
    firsts, guesses = [HELD, HELD + 1, HELD, 7, PENDING], [held, [HELD], held, [8, 9], []]
    for chunk, first, own in zip(batch, firsts, guesses, strict=False):
        chunk.tokens, chunk.guesses = [first], own
    plan = [(0, 3, -1), (4, 1, 1), (6, 3, 2), (10, 2, -1), (13, 0, -1), (14, 0, -1)]
    results = []
    for kind in (Tails, TritonTails):
        cache = CacheFormat(make_config(), BLOCK, SEATS, torch.float32).allocate(1, DEVICE)
        tails, inputs = kind(cache), upload(as_rows(batch), padding=0)
        tails.tokens.copy_(torch.arange(tails.tokens.numel()).view_as(tails.tokens) + 100)
        tails.newest[:3] = torch.tensor([62, 6, 20])
        tails.place(inputs)
        assert inputs.positions[:6].tolist() == [62, 63, 64, 65, 5, 6]
        sampled = torch.tensor([131, 1, 101, 2, 3, 4, 5, 6, 7, 8, 8, 9, 10, 11, 12], dtype=torch.int32, device=DEVICE)
        planned = torch.tensor(plan, dtype=torch.int32, device=DEVICE)
        assert tails.accept(planned, inputs, sampled, cache.last_tokens, sure=sure).tolist() == [1, 1, 2, 2, 0, 0]
        states = inputs.tokens, inputs.slots, inputs.rows, sampled, tails.tokens, tails.newest, cache.last_tokens
        results.append([each.tolist() for each in states])
    assert results[0] == results[1]


@pytest.mark.parametrize("dtype", HALVES)
def test_masks_forbid_tokens(triton_ops, dtype):
    from engines.llmeng.cuda.constraints import CudaConstrainer

    logits, rows = noise(3, 5003, dtype=dtype), torch.tensor([2, 0], dtype=torch.int32, device=DEVICE)
    masks, expected = torch.randint(-(2**31), 2**31, (2, 157), dtype=torch.int32, device=DEVICE), logits.clone()
    Constrainer().forbid(expected, rows, masks)
    CudaConstrainer().forbid(logits, rows, masks)
    assert torch.equal(logits, expected)
    assert logits.isinf().float().mean(1).tolist() == pytest.approx([0.5, 0, 0.5], abs=0.05)
