"""The Triton kernels of each quantized format against their references."""

import random

import pytest
import torch

from engines.llmeng.awq.format import Awq
from engines.llmeng.awq.packing import pack, round_to_nearest
from engines.llmeng.batch import Chunk
from engines.llmeng.config import Experts
from engines.llmeng.fp8.format import Fp8, quantize
from engines.llmeng.kivi.attention import KiviAttention
from engines.llmeng.kivi.layout import BLOCK, Layout
from engines.llmeng.messages import Sampling
from engines.llmeng.model import inputs
from engines.llmeng.model.cache import CacheFormat
from engines.llmeng.model.matrices import Matrix, WeightFormat
from engines.llmeng.model.products import Products
from engines.llmeng.model.weights import rotary_table

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.fixture
def products(triton_ops, config_of):
    def make(stored, **sizes):
        if isinstance(stored, Fp8) and stored.device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("only Hopper multiplies in FP8")
        return triton_ops(stored, CacheFormat(config_of(**sizes), 64, 1, stored.dtype), 4).products

    return make


def fp8_matrix(stored, rows, columns):
    """Every row or block has another size, so that a wrong scale shows."""
    matrix, height = stored.empty(rows, columns), 128 if stored.group else 1
    for start in range(0, rows, 2**14):
        part = matrix[start : start + 2**14]
        sizes = torch.rand(-(-len(part) // height), -(-columns // 128), device=stored.device).add(0.2)
        sizes = sizes.repeat_interleave(height, 0).repeat_interleave(128, 1)[: len(part), :columns]
        part.copy_(Matrix(columns, *quantize(torch.randn_like(sizes) * sizes / columns**0.5, stored.group)))
    return matrix


@pytest.mark.parametrize(
    ("tokens", "columns", "group"),
    [
        (1, 4224, 128),
        (1, 192, 64),
        (1, 96, 32),
        (2, 128, 128),
        (3, 1408, 128),
        (70, 192, 64),
        (17, 96, 32),
        (260, 192, 64),
    ],
)
def test_awq_products(tokens, columns, group, dtype, device, products, worst_error):
    rows = 44 if group < 128 else 64
    x = torch.randn(tokens, columns, device=device).add(0.3).to(dtype)
    ops = products(Awq(dtype, device, group), hidden=columns, mlp=rows // 2)
    codes = round_to_nearest((torch.randn(rows, columns) * torch.rand(1, columns) * 2 / columns**0.5).to(device), group)
    weight, exact = Matrix(columns, pack(codes)), x.float() @ codes.matrix().T
    residual, (gate, up) = torch.randn_like(exact).to(dtype), exact.chunk(2, dim=1)
    assert worst_error(ops.linear(x, weight), exact) < TOLERANCE[dtype]
    assert worst_error(ops.add_linear(residual.clone(), x, weight), exact + residual) < TOLERANCE[dtype]
    assert worst_error(ops.gated_linear(x, weight), gate * gate.sigmoid() * up) < 2 * TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("tokens", [1, 9, 32, 200])
def test_awq_products_at_the_8b_widths_give_the_same_bits_every_time(tokens, products, worst_error):
    """One starts before the last has ended, and splits finish in any order."""
    x, scale = torch.randn(tokens, 4096, device="cuda").bfloat16(), torch.ones(4096, device="cuda").bfloat16()
    ops = products(Awq(torch.bfloat16, "cuda", 128), hidden=4096, mlp=12288)
    gate_up, down = (
        round_to_nearest(torch.randn(size, device="cuda") / size[1] ** 0.5, 128)
        for size in ((24576, 4096), (4096, 12288))
    )
    gate, up = (ops.norm(x, scale).float() @ gate_up.matrix().T).chunk(2, dim=1)
    exact = x + (gate * gate.sigmoid() * up) @ down.matrix().T
    gate_up, down = Matrix(4096, pack(gate_up)), Matrix(12288, pack(down))
    first, *others = (ops.add_linear(x.clone(), ops.gated_linear(x, gate_up, scale), down) for _ in range(50))
    assert worst_error(first, exact) < TOLERANCE[torch.bfloat16]
    assert all(torch.equal(other, first) for other in others)


def test_a_token_is_normed_and_rounded_to_fp8(dtype, device, products):
    ops = products(Fp8(dtype, device, rounds_inputs=True), hidden=208)
    x, norm = (torch.randn(4, 208, device=device) * 100).to(dtype), torch.rand(208, device=device).to(dtype)
    x[1] = 0
    rounded = ops.quantize(x, norm, normed := torch.empty_like(x))
    exact = Products(ops.config, ops.format).norm(x.float(), norm.float())
    codes, scales = quantize(exact)
    assert torch.allclose(normed.float(), exact, rtol=TOLERANCE[dtype])
    assert torch.allclose(rounded.scales, scales, rtol=1e-5, atol=0)
    assert (rounded.values.float() != codes.float()).sum() < 4  # A last bit can flip a code.


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize(
    ("counts", "rows", "columns"),
    [
        ([1, 20, 70], 112, 592),
        ([3, 70], 24, 528),
        pytest.param([1, 9, 32, 48, 101, 200, 1102, 2500], 6144, 4096, marks=ON_GPU),
        pytest.param([70, 300, 2500], 6176, 1152, marks=ON_GPU),
        pytest.param([5, 64, 256, 2000], 4096, 12288, marks=ON_GPU),
    ],
)
def test_fp8_products(counts, rows, columns, group, dtype, device, products, worst_error):
    if rows > 1000 and dtype == torch.float16:
        pytest.skip("the small sizes cover this type")
    ops = products(Fp8(dtype, device, group, rounds_inputs=True), hidden=columns, mlp=rows // 2)
    matrix, widest = fp8_matrix(ops.format, rows, columns), Fp8(torch.float32, device, group)
    tolerance = TOLERANCE[dtype] + 2e-3 * (device == "cuda")  # FP8 tensor cores add in fewer bits than float32 has.
    for tokens in counts:
        x = (torch.randn(tokens, columns, device=device) * torch.rand(tokens, 1, device=device).add(0.5)).to(dtype)
        exact = Fp8(torch.float32, device).expand(ops.quantize(x)) @ widest.expand(matrix).T
        residual, (gate, up) = torch.randn_like(exact).to(dtype), exact.chunk(2, dim=1)
        assert worst_error(first := ops.linear(x, matrix), exact) < tolerance
        assert worst_error(ops.add_linear(residual.clone(), x, matrix), exact + residual) < tolerance
        assert worst_error(ops.gated_linear(x, matrix), gate * gate.sigmoid() * up) < 2 * tolerance
        assert all(torch.equal(ops.linear(x, matrix), first) for _ in range(20 if device == "cuda" else 0))


@pytest.mark.parametrize("group", [0, 128])
@pytest.mark.parametrize(
    ("experts", "hidden", "mlp", "counts"),
    [
        (Experts(3, 2, True), 160, 48, [2, 13]),
        pytest.param(Experts(128, 8, True), 2048, 768, [1, 7, 127, 300, 4000], marks=ON_GPU),
    ],
)
def test_fp8_experts(experts, hidden, mlp, counts, group, dtype, device, products, worst_error):
    ops = products(Fp8(dtype, device, group, rounds_inputs=True), hidden=hidden, mlp=mlp, experts=experts)
    reference = Products(ops.config, Fp8(torch.float32, device, group, rounds_inputs=True))
    gate_up = fp8_matrix(ops.format, experts.count * 2 * mlp, hidden)
    down = fp8_matrix(ops.format, experts.count * hidden, mlp)
    if group:  # A block of zeros may have a scale of 0.
        gate_up.values.view(torch.uint8)[:128, 128:256], gate_up.scales[:128, 1] = 0, 0
    router = torch.eye(experts.count, hidden, device=device)  # Rounding must not change the choice.
    for tokens in counts:
        x = torch.randn(tokens, hidden, device=device).to(dtype)
        x[:, : experts.count] = torch.rand(tokens, experts.count).argsort() / 32
        expected = reference.add_experts(torch.zeros_like(x).float(), x.float(), None, router, gate_up, down)
        result = ops.add_experts(torch.zeros_like(x), x, None, router.to(dtype), gate_up, down)
        assert worst_error(result, expected) < 0.04  # Rounding to 16 bits between the products flips some codes.
    assert all(kernel.built for kernel in ops.experts.hopper.values())


@pytest.mark.parametrize("group", [pytest.param(group, marks=ON_GPU) for group in (0, 128)])
@pytest.mark.parametrize(("count", "hidden", "mlp"), [(37, 256, 128), (8, 4608, 384), (512, 512, 128)])
def test_each_product_of_fp8_experts(count, hidden, mlp, group, device, products, worst_error):
    """Nothing is rounded on the way, so the bound is tight. Expert 0 gets every token, which sets its tiles' sizes."""
    stored = Fp8(torch.bfloat16, device, group, rounds_inputs=True)
    experts = products(stored, hidden=hidden, mlp=mlp, experts=Experts(count, 3, True)).experts
    exact, rows = Fp8(torch.float32, device, group), Fp8(torch.float32, device)
    gate_up, down = fp8_matrix(stored, count * 2 * mlp, hidden), fp8_matrix(stored, count * hidden, mlp)
    for tokens in (11, 64, 65, 128, 129, 2000):
        logits = torch.randn(tokens, count, device=device)
        logits[:, 0] = 9
        chosen, routing = logits.topk(3).indices.flatten(), experts.route(logits)
        for matrix, gated in [(gate_up, True), (down, False)]:
            x = Matrix(matrix.columns, *quantize(torch.randn(tokens * (1 if gated else 3), matrix.columns).to(device)))
            inputs, weights = rows.expand(x).repeat_interleave(3 if gated else 1, 0), exact.expand(matrix).chunk(count)
            expected = inputs.new_empty(len(chosen), len(weights[0]))
            for expert, own in enumerate(weights):
                expected[chosen == expert] = inputs[chosen == expert] @ own.T
            if gated:
                expected = torch.nn.functional.silu(expected[:, :mlp]) * expected[:, mlp:]
            result = experts.multiply(routing, x, matrix, gated=gated)
            assert worst_error(result, expected) < 0.015
        experts.combine(routing, result.new_zeros(tokens, hidden), result)
    assert all(kernel.built for kernel in experts.hopper.values())


@pytest.mark.parametrize(("bits", "head_dim", "heads", "kv_heads"), [(4, 128, 3, 1), (2, 64, 2, 2)])
def test_kivi_attention(bits, head_dim, heads, kv_heads, dtype, device, triton_ops, config_of, worst_error):
    config, blocks = config_of(layers=1, heads=heads, kv_heads=kv_heads, head_dim=head_dim), 16
    layout = Layout(config, BLOCK, 3, dtype, bits)
    ops, reference = triton_ops(WeightFormat(dtype, device), layout, 8).attention, KiviAttention(layout)
    ours, theirs = (layout.allocate(blocks, device).kv[0].fill_(-1) for _ in range(2))  # NaN in every type
    order = random.Random(0).sample(range(blocks), blocks)
    tables, rotary = [order[:8], order[8:13], order[13:]], rotary_table(config, 256).to(device)
    # Seat, start and count. Chunks start and end inside blocks and at their ends, and decodes complete and open one.
    steps = [[(2, 0, 1), (0, 0, 159), (1, 0, 45)], [(0, 159, 1), (1, 45, 83)], [(0, 160, 1), (1, 128, 1), (2, 1, 2)]]
    for padding, step in enumerate(steps):
        batch = [Chunk([0] * n, at, tables[seat], seat, Sampling()) for seat, at, n in step]
        shape = inputs.Shape(*(size + padding for size in inputs.Shape.of(batch)[:4]))
        packed = torch.frombuffer(inputs.pack(batch, shape, BLOCK, blocks * BLOCK, 3), dtype=torch.int32)
        given = inputs.Inputs.view(packed.to(device), shape)
        qkv = torch.randn(shape.tokens, (heads + 2 * kv_heads) * head_dim, device=device).mul(1.5).to(dtype)
        reference.rotate_and_store(qkv.clone(), None, rotary, theirs, given)
        queries = ops.rotate_and_store(qkv, None, rotary, ours, given)
        assert worst_error(ops.fresh[:, :, : len(qkv)], reference.fresh[:, :, : len(qkv)]) < TOLERANCE[dtype]
        reference.fresh, real = ops.fresh, sum(n for *_, n in step)  # A last bit could flip a code.
        expected = reference.attend(queries, theirs, given)[:real]
        assert worst_error(ops.attend(queries, ours, given)[:real], expected) < TOLERANCE[dtype]
        assert torch.equal(ours, theirs)
