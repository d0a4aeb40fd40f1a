"""The Triton kernels of both kinds of quantization against their references."""

import random

import pytest
import torch

from engines.llmeng.awq.packing import pack, round_to_nearest
from engines.llmeng.batch import Chunk
from engines.llmeng.kivi.layout import BLOCK, Layout
from engines.llmeng.kivi.ops import KiviOps
from engines.llmeng.messages import Sampling
from engines.llmeng.model import inputs
from engines.llmeng.model.ops import TorchOps
from engines.llmeng.model.weights import rotary_table

TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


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
def test_products(tokens, columns, group, dtype, device, triton_module, config_of, worst_error):
    base, rows = triton_module("cuda.ops").TritonOps, 44 if group < 128 else 64
    kind = triton_module("awq.triton_ops").TritonAwqOps.over(base, group)
    x = torch.randn(tokens, columns, device=device).add(0.3).to(dtype)
    ops = kind(config_of(hidden=columns, mlp=rows // 2), 64, 4, x)
    codes = round_to_nearest((torch.randn(rows, columns) * torch.rand(1, columns) * 2 / columns**0.5).to(device), group)
    weight, exact = pack(codes), x.float() @ codes.matrix().T
    residual, (gate, up) = torch.randn_like(exact).to(dtype), exact.chunk(2, dim=1)
    assert worst_error(ops.linear(x, weight), exact) < TOLERANCE[dtype]
    assert worst_error(ops.add_linear(residual.clone(), x, weight), exact + residual) < TOLERANCE[dtype]
    assert worst_error(ops.gated_linear(x, weight), gate * gate.sigmoid() * up) < 2 * TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("tokens", [1, 9, 32, 200])
def test_products_at_the_8b_widths_give_the_same_bits_every_time(tokens, triton_module, config_of, worst_error):
    """One starts before the last has ended, and splits finish in any order."""
    kind = triton_module("awq.triton_ops").TritonAwqOps.over(triton_module("cuda.ops").TritonOps, 128)
    x, scale = torch.randn(tokens, 4096, device="cuda").bfloat16(), torch.ones(4096, device="cuda").bfloat16()
    ops = kind(config_of(hidden=4096, mlp=12288), 64, 4, x)
    gate_up, down = (
        round_to_nearest(torch.randn(size, device="cuda") / size[1] ** 0.5, 128)
        for size in ((24576, 4096), (4096, 12288))
    )
    gate, up = (ops.norm(x, scale).float() @ gate_up.matrix().T).chunk(2, dim=1)
    exact, gate_up, down = x + (gate * gate.sigmoid() * up) @ down.matrix().T, pack(gate_up), pack(down)
    first, *others = (ops.add_linear(x.clone(), ops.gated_linear(ops.norm(x, scale), gate_up), down) for _ in range(50))
    assert worst_error(first, exact) < TOLERANCE[torch.bfloat16]
    assert all(torch.equal(other, first) for other in others)


@pytest.mark.parametrize(("bits", "head_dim", "heads", "kv_heads"), [(4, 128, 3, 1), (2, 64, 2, 2)])
def test_attention(bits, head_dim, heads, kv_heads, dtype, device, triton_module, config_of, worst_error):
    config, blocks = config_of(layers=1, heads=heads, kv_heads=kv_heads, head_dim=head_dim), 16
    layout, like = Layout(config, bits, 3, dtype), torch.empty(0, dtype=dtype, device=device)
    base = triton_module("cuda.ops").TritonOps
    ops = triton_module("kivi.triton_ops").TritonKiviOps.over(base, layout)(config, BLOCK, 8, like)
    reference = KiviOps.over(TorchOps, layout)(config, BLOCK)
    ours, theirs = (layout.allocate(blocks, device).kv[0].fill_(-1) for _ in range(2))  # NaN in every type
    order = random.Random(0).sample(range(blocks), blocks)
    tables, rotary = [order[:8], order[8:13], order[13:]], rotary_table(config, 256).to(device)
    # Seat, start and count. Chunks start and end inside blocks and at their ends, and decodes complete and open one.
    steps = [[(2, 0, 1), (0, 0, 159), (1, 0, 45)], [(0, 159, 1), (1, 45, 83)], [(0, 160, 1), (1, 128, 1), (2, 1, 2)]]
    for padding, step in enumerate(steps):
        batch = [Chunk([0] * n, at, tables[seat], seat, Sampling()) for seat, at, n in step]
        shape = inputs.Shape(*(size + padding for size in inputs.Shape.of(batch)))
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
