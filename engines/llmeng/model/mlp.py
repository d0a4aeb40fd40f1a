"""The second half of a layer, which is the same after attention and after a delta net."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from engines.llmeng.model.matrices import Matrix
from engines.llmeng.model.products import Products


@dataclass
class SharedExpert:
    """Every token goes through it, beside the experts that the router chose."""

    gate_up: Matrix  # [2 shared_mlp, hidden]
    down: Matrix  # [hidden, shared_mlp]
    share: Tensor  # [1, hidden]: the logit of how much it counts


@dataclass(kw_only=True)
class Mlp:
    mlp_norm: Tensor  # [hidden]
    gate_up: Matrix  # [2 mlp, hidden]
    down: Matrix  # [hidden, mlp]
    router: Tensor | None = None  # [experts, hidden]; with it, gate_up and down hold one expert after the other
    shared: SharedExpert | None = None
    after_mlp_norm: Tensor | None = None  # [hidden]


def add_mlp(products: Products, x: Tensor, mlp: Mlp) -> Tensor:
    """May overwrite `x`."""
    if mlp.router is None:
        return products.add_branch(x, products.gated_linear(x, mlp.gate_up, mlp.mlp_norm), mlp.down, mlp.after_mlp_norm)
    if mlp.shared is None:
        return products.add_experts(x, x, mlp.mlp_norm, mlp.router, mlp.gate_up, mlp.down)
    normed = products.norm(x, mlp.mlp_norm)
    x = products.add_experts(x, normed, None, mlp.router, mlp.gate_up, mlp.down)
    gated = products.gated_linear(normed, mlp.shared.gate_up)
    return products.add_linear(x, gated.mul_(functional.linear(normed, mlp.shared.share).sigmoid_()), mlp.shared.down)
