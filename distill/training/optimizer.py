"""Muon for the hidden matrices and AdamW for the rest, as one optimiser."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim.adamw import adamw

from distill import ranks

Moments = dict[int, dict[str, Tensor]]  # by the number of the tensor
MOMENTUM = 0.8
WARMUP = 0.02  # share of the budget


def schedule(progress: float) -> float:
    """The share of the peak learning rate: a short rise, then a straight line to nearly nothing."""
    return max(0.02, min(progress / WARMUP, (1 - progress) / (1 - WARMUP)))


@dataclass(frozen=True)
class Rule:
    name: str
    weight_decay: float
    dtype: torch.dtype  # in which Muon orthogonalises


class Optimizer(torch.optim.Optimizer):
    """Muon's updates are scaled to the size of AdamW's, so both take one rate.

    A process may hold only a shard of each tensor: a run of its elements, by `rows` under FSDP2 and `flat` under ZeRO.
    Each tensor is a group of its own, because ZeRO flattens a group into one vector, and Muon needs the matrix back.
    """

    def __init__(self, model: nn.Module, rule: Rule, shards: Literal["rows", "flat"] | None = None) -> None:
        self.rule, self.shards = rule, shards
        tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        matrices = dict.fromkeys(p for p in trained if p.ndim == 2 and min(p.shape) > 1 and p not in tables)
        ordered = [*matrices, *(p for p in trained if p not in matrices)]
        groups = [{"params": [p], "index": i, "matrix": p in matrices} for i, p in enumerate(ordered)]
        super().__init__(groups, {"lr": 0.0})
        self.shapes = [p.shape for p in ordered]
        self.moments: Moments = {}  # of this process's shards
        self.resumed: Moments = {}  # whole ones, until a step shows which shard is this process's

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for tensor in (p for p in group["params"] if p.grad is not None):
                p, gradient = (x.to_local() if self.shards == "rows" else x for x in (tensor, tensor.grad))
                index, lr, decay = group["index"], group["lr"], self.rule.weight_decay * group["matrix"]
                shape, muon = self.shapes[index], group["matrix"] and self.rule.name == "muon"
                if index in self.resumed:
                    whole = self.resumed.pop(index)
                    self.moments[index] = {k: self._cut(x, p) if k != "step" else x.to(p) for k, x in whole.items()}
                elif index not in self.moments:
                    keys = ("momentum",) if muon else ("mean", "square", "step")
                    self.moments[index] = {key: p.new_zeros(() if key == "step" else p.shape) for key in keys}
                state = self.moments[index]
                if muon:
                    nesterov = gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
                    update = orthogonalise(self._join(nesterov, shape), self.rule.dtype)
                    update = self._cut(update, p) if self.shards else update
                    p.mul_(1 - lr * decay).add_(update, alpha=-lr * 0.2 * max(shape) ** 0.5)
                else:
                    adamw(
                        [p], [gradient], [state["mean"]], [state["square"]], [], [state["step"]], fused=True,
                        amsgrad=False, maximize=False, beta1=0.9, beta2=0.95, eps=1e-8, lr=lr, weight_decay=decay,
                    )  # fmt: skip

    def whole_state(self) -> Moments:
        """The moments as one process would hold them, so that any number of processes can resume from them."""
        return self.resumed | {
            index: {k: (x if k == "step" else self._join(x, self.shapes[index])).cpu() for k, x in state.items()}
            for index, state in sorted(self.moments.items())
        }

    def _stride(self, shard: Tensor, shape: torch.Size) -> int:
        """Elements from one process's shard to the next. The last ones may be short, or padded."""
        return math.ceil(shape[0] / ranks.size()) * math.prod(shape[1:]) if self.shards == "rows" else shard.numel()

    def _join(self, shard: Tensor, shape: torch.Size) -> Tensor:
        if not self.shards:
            return shard
        whole = shard.new_empty(ranks.size(), self._stride(shard, shape))
        dist.all_gather(list(whole), pad(shard.flatten(), (0, whole.shape[1] - shard.numel())))
        return whole.flatten()[: shape.numel()].view(shape)

    def _cut(self, whole: Tensor, like: Tensor) -> Tensor:
        start = ranks.rank() * self._stride(like, whole.shape) if self.shards else 0
        part = whole.flatten()[start : start + like.numel()]
        return pad(part, (0, like.numel() - len(part))).view_as(like).to(like)


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Brings all singular values near 1, by five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix / (matrix.norm() + 1e-20)).to(dtype)
    x = x.T.contiguous() if tall else x
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x
