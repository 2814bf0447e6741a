"""Muon for the hidden matrices and AdamW for the rest, as one optimiser."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

MOMENTUM = 0.8
WARMUP = 0.02  # share of the budget


def schedule(progress: float) -> float:
    """The share of the peak learning rate: a short rise, then a straight line to nearly nothing."""
    return max(0.02, min(progress / WARMUP, (1 - progress) / (1 - WARMUP)))


class Optimizer(torch.optim.Optimizer):
    def __init__(self, model: nn.Module, name: str, lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        """Muon's updates are scaled to the size of AdamW's, so both take one rate. It orthogonalises in `dtype`."""
        self.dtype = dtype
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        matrices = dict.fromkeys(p for p in trained if p.ndim == 2 and min(p.shape) > 1 and p not in tables)
        groups = [
            {"params": list(matrices), "muon": name == "muon", "weight_decay": weight_decay},
            {"params": [p for p in trained if p not in matrices], "muon": False, "weight_decay": 0.0},
        ]
        super().__init__(groups, {"lr": lr, "fused": True})  # with `fused`, a resumed step count moves to the device

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            (self._muon if group["muon"] else self._adamw)(parameters, group["lr"], group["weight_decay"])

    def _muon(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        for parameter in parameters:
            state, gradient = self.state[parameter], parameter.grad
            assert gradient is not None
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            nesterov = gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
            update = orthogonalise(nesterov, self.dtype)
            parameter.mul_(1 - lr * weight_decay).add_(update, alpha=-lr * 0.2 * max(parameter.shape) ** 0.5)

    def _adamw(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        for p in parameters:
            if not self.state[p]:
                self.state[p].update(mean=torch.zeros_like(p), square=torch.zeros_like(p), step=p.new_zeros(()))
        mean, square, steps = ([self.state[p][key] for p in parameters] for key in ("mean", "square", "step"))
        gradients = [p.grad for p in parameters if p.grad is not None]
        adamw(
            parameters, gradients, mean, square, [], steps, fused=True, amsgrad=False, maximize=False,
            beta1=0.9, beta2=0.95, eps=1e-8, lr=lr, weight_decay=weight_decay,
        )  # fmt: skip


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings all singular values near 1, by five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix / (matrix.norm() + 1e-20)).to(dtype)
    x = x.T.contiguous() if tall else x
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x
