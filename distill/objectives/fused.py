"""The head and the loss in one: logits exist for one chunk of anchors at a time, whose gradient is taken at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from distill.drafters.base import Rows
from distill.objectives.chunk import Chunk, Columns, Labels
from distill.objectives.formulas import OBJECTIVES
from distill.sampling import Sampler

CHUNK_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 27}  # a CPU's chunk should stay in its cache
COMPILERS = {"cuda": "inductor"}  # on a CPU, compiling takes half a minute and gains nothing
MIN_CHUNK_ROWS = 192  # fewer rows would not repay reading the head


def chunks(rows: Rows, columns: int) -> Iterator[slice]:
    anchors, depth, _ = rows.hidden.shape
    size = max(1, max(MIN_CHUNK_ROWS, CHUNK_LOGITS[rows.hidden.device.type] // columns) // depth)
    return (slice(start, start + size) for start in range(0, anchors, size))


@dataclass
class Objective:
    terms: dict[str, float]
    sampler: Sampler  # the serving one, at the loss's temperature
    depth_weights: float | Literal["reach"] = 1.0
    drafts: str = "sampled"  # how drafts will be picked, which decides what a row's acceptance rate is
    mean_alpha: Tensor = field(default_factory=lambda: torch.zeros(1))  # [D], kept by the trainer
    progress: float = 0.0

    def __call__(self, rows: Rows, labels: Labels, columns: Columns) -> tuple[Tensor, Tensor]:
        """The loss, summed over the anchors, and each row's acceptance rate when drafts are sampled, [A, D]."""
        weight = rows.extra_weight
        if weight is not None and columns.weight is not None:
            weight = weight[columns.ids]
        with torch.autocast(rows.hidden.device.type, enabled=False):
            loss, alpha = _Fused.apply(self, labels, columns, rows.hidden, rows.extra, weight)
            if rows.confidence is not None:
                error = binary_cross_entropy_with_logits(rows.confidence.float(), alpha.clamp(0, 1), reduction="none")
                loss = loss + (error * labels.valid).mean(1).sum()
        return loss, alpha

    def of_chunk(self, c: Chunk) -> tuple[Tensor, Tensor]:
        losses = [share * OBJECTIVES[name](c) for name, share in self.terms.items()]
        weights = self._weights(c) * c.valid
        total = torch.stack([(loss * weights if loss.ndim == 2 else loss).sum() for loss in losses]).sum()
        return total, c.rate

    def _weights(self, c: Chunk) -> Tensor:
        """An anchor's rows weigh 1 together, or less."""
        depth = c.valid.shape[1]
        if self.depth_weights != "reach":
            decay = self.depth_weights ** torch.arange(depth, device=c.valid.device)
            return decay / decay.sum()
        alpha = c.rate if self.drafts == "sampled" else c.p.gather(2, c.logits.argmax(2, keepdim=True)).squeeze(2)
        reach = ((0.3 + 0.7 * alpha) * c.valid).cumprod(1)
        return reach.flip(1).cumsum(1).flip(1) / (depth * (depth + 1) / 2)


@cache
def _compiled(backend: str) -> Callable[[Objective, Chunk], tuple[Tensor, Tensor]]:
    return torch.compile(Objective.of_chunk, backend=backend, dynamic=True)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, objective: Objective, labels: Labels, columns: Columns, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        rows, dtype = Rows(*inputs), columns.student.weight.dtype
        ctx.gradients = [None if x is None else torch.zeros_like(x, dtype=torch.float32) for x in inputs]
        if rows.extra_weight is not None:
            rows = replace(rows, extra_weight=rows.extra_weight.to(dtype))
        loss, alpha = torch.zeros((), device=labels.valid.device), torch.zeros_like(labels.valid, dtype=torch.float32)
        mean_alpha, progress = objective.mean_alpha.to(loss.device), loss + objective.progress
        of_chunk = _compiled(COMPILERS[loss.device.type]) if loss.device.type in COMPILERS else Objective.of_chunk
        for span in chunks(rows, len(columns.student)):
            part = rows.part(span)
            leaves = [
                x.detach().requires_grad_() for x in (part.hidden, part.extra, part.extra_weight) if x is not None
            ]
            with torch.enable_grad():
                chunk = Chunk(Rows(*leaves).logits(columns.student), labels.part(span), columns, objective.sampler)
                chunk.prepare(mean_alpha, progress)
                value, rates = of_chunk(objective, chunk)
            places = span, span, slice(None)
            for total, place, gradient in zip(ctx.gradients, places, torch.autograd.grad(value, leaves), strict=False):
                total[place] += gradient
            loss += value
            alpha[span] = rates
        ctx.mark_non_differentiable(alpha)
        return loss, alpha

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _alpha: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(None if gradient is None else gradient * scale for gradient in ctx.gradients)
