"""The forward pass of Llama, with what the other families add to a layer (see `families.py`)."""

from torch import Tensor
from torch.nn import functional

from engines.llmeng.hybrid.delta import DeltaLayer
from engines.llmeng.model.cache import Cache
from engines.llmeng.model.inputs import Field, Inputs
from engines.llmeng.model.mlp import add_mlp
from engines.llmeng.model.ops import TorchOps
from engines.llmeng.model.weights import Weights


def forward(ops: TorchOps, weights: Weights, cache: Cache, inputs: Inputs) -> Tensor:
    """Logits [rows, vocab] for the last token of each chunk."""
    states = final_states(ops, weights, cache, inputs, every_token=False)
    return ops.products.logits(states, weights.head, ops.room_for_logits(states))


def final_states(ops: TorchOps, weights: Weights, cache: Cache, inputs: Inputs, *, every_token: bool) -> Tensor:
    """What the head multiplies: [tokens, hidden], or [rows, hidden] for the last token of each chunk."""
    products, attention = ops.products, ops.attention
    x = ops.embed(weights.embedding, inputs, cache.last_tokens)
    if weights.embedding_scale is not None:
        x *= weights.embedding_scale
    for layer, kv in zip(weights.layers, cache.kv, strict=True):
        for delta in layer.deltas:
            x = _delta_layer(ops, x, delta, cache, inputs)
        qkv = products.linear(x, layer.qkv, layer.attention_norm)
        if layer.qkv_bias is not None:
            qkv += layer.qkv_bias
        rotary = weights.rotary if layer.rotary is None else layer.rotary
        queries = attention.rotate_and_store(qkv, layer.qk_norm, rotary, kv, inputs)
        attended = attention.attend(queries, kv, inputs, layer.window)
        if layer.gate is not None:
            attended *= products.linear(x, layer.gate, layer.attention_norm).sigmoid_()
        if layer is weights.layers[-1] and inputs.shape.tiles and not every_token:  # The others affect nothing now.
            last = inputs.rows[:, Field.LAST]
            x, attended = x.index_select(0, last), attended.index_select(0, last)
        x = products.add_branch(x, attended, layer.out, layer.after_attention_norm)
        del qkv, queries, attended  # The MLP is where a step takes the most memory.
        x = add_mlp(products, x, layer)
    return products.norm(x, weights.norm)


def _delta_layer(ops: TorchOps, x: Tensor, layer: DeltaLayer, cache: Cache, inputs: Inputs) -> Tensor:
    assert cache.recurrent
    products = ops.products
    normed = products.norm(x, layer.norm)
    recalled = ops.recall(products.linear(normed, layer.inward), layer, cache.recurrent, inputs)
    recalled = functional.rms_norm(recalled, layer.out_norm.shape, layer.out_norm, ops.config.norm_eps)
    gated = functional.silu(products.linear(normed, layer.gate)).mul_(recalled.flatten(1))
    x = products.add_linear(x, gated, layer.out)
    return add_mlp(products, x, layer)
