"""What an objective may ask about a few anchors. Everything is float32, and computed once, if at all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.drafters.base import ahead
from distill.sampling import Sampler
from distill.target.head import Head


@dataclass(frozen=True)
class Columns:
    """The C tokens that a loss is computed over, with the heads that give their logits."""

    student: Head  # [C, H]
    teacher: Head  # [C, H] or [V, H]
    ids: Tensor | None = None  # [C] ascending target ids; None for the whole vocabulary
    weight: Tensor | None = None  # [C] for a shortlist: how many tokens each column stands for

    def locate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's column, and whether it has one."""
        if self.ids is None:
            return tokens, torch.ones_like(tokens, dtype=torch.bool)
        column = torch.searchsorted(self.ids, tokens.contiguous()).clamp(max=len(self.ids) - 1)
        return column, self.ids[column] == tokens

    def of(self, values: Tensor) -> Tensor:
        """Cuts [..., V] values down to the columns, without renormalising."""
        return values if self.ids is None or values.shape[-1] == len(self.ids) else values[..., self.ids]


@dataclass(frozen=True)
class Labels:
    tokens: Tensor  # [A, D] what the text says
    valid: Tensor  # [A, D] False past the end of the anchor's reply
    position: Tensor  # [A, D] the row of `final` that predicts each token
    final: Tensor  # [P, H] the target's final states
    text: Tensor | None = None  # [B, N] the batch's tokens, with P = B · N; for the repetition penalty

    @classmethod
    def of(cls, tokens: Tensor, trained: Tensor, final: Tensor, anchors: Tensor, depth: int) -> "Labels":
        """From a batch's [B, N, ...] tensors."""
        index = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
        valid = ahead(pad(trained, (0, 1)), anchors, range(1, depth + 1)).cummin(1).values
        labels = ahead(tokens, anchors, range(1, depth + 1))
        return cls(labels, valid, ahead(index, anchors, range(depth)), final.flatten(0, 1), tokens)

    def part(self, anchors: slice) -> "Labels":
        return Labels(self.tokens[anchors], self.valid[anchors], self.position[anchors], self.final, self.text)


def once(compute: Callable[["Chunk"], Tensor]) -> Any:
    """Like `functools.cached_property`, whose lock torch.compile cannot trace."""
    name = compute.__name__

    def get(chunk: "Chunk") -> Tensor:
        if name not in chunk.known:
            chunk.known[name] = compute(chunk)
        return chunk.known[name]

    return property(get, doc=compute.__doc__)


class _Slope(torch.autograd.Function):
    """Gives `value` [...] the gradient `scale · slope` [..., C] with respect to `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Tensor, slope: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(slope)
        ctx.scale = scale
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (slope,) = ctx.saved_tensors
        return slope * (ctx.scale * gradient[..., None]).to(slope.dtype), None, None, None


class Chunk:
    """`p` is the target's distribution after the sampler and `q` the drafter's, never truncated; both [a, D, C]."""

    mean_alpha: Tensor  # [D] running mean of `alpha`
    progress: Tensor  # [] of training, from 0 to 1

    def __init__(self, logits: Tensor, labels: Labels, columns: Columns, sampler: Sampler) -> None:
        self.logits, self.valid, self._columns, self._sampler = logits, labels.valid, columns, sampler
        self.label, self.has_label = columns.locate(labels.tokens)
        # Neighbouring anchors share most of their positions: the teacher runs once for each.
        self._positions, self._index = labels.position.unique(return_inverse=True)
        self._labels = labels
        self.known: dict[str, Tensor] = {}

    def prepare(self, mean_alpha: Tensor, progress: Tensor) -> None:
        """Runs the teacher now: a sampler branches on its data, and what is left then compiles to one graph."""
        self.mean_alpha, self.progress, _ = mean_alpha, progress, self._p

    def at_label(self, values: Tensor) -> Tensor:
        return values.gather(2, self.label[..., None]).squeeze(2)

    @once
    def log_q(self) -> Tensor:
        return self._scaled(self.logits).log_softmax(-1)

    @once
    def q(self) -> Tensor:
        return self.log_q.exp()

    @once
    def p(self) -> Tensor:
        return self._rows(self._p)

    @once
    def mass(self) -> Tensor:
        """[a, D] how much of p lies inside the drafter's vocabulary."""
        return self._rows(self._p.sum(-1))

    @once
    def p_log_p(self) -> Tensor:
        return self._rows(_dot(self._p, self._p.clamp(min=1e-30).log_()))

    @once
    def untruncated_log_p(self) -> Tensor:
        if self._columns.weight is not None:
            return self._rows(self._scaled(self._columns.of(self._teacher_logits)).log_softmax(-1))
        return self._rows(self._columns.of(self._scaled(self._teacher_logits).log_softmax(-1)))

    @once
    def alpha(self) -> Tensor:
        """[a, D] the acceptance rate of a sampled draft."""
        return self.mass - (self.p - self.q).relu_().sum(-1)  # Σ min(p, q), with a cheaper backward pass

    @once
    def cross_entropy(self) -> Tensor:
        """[a, D] -Σ p log q. Its gradient is known, so it is worked out in place, in two arrays instead of eight."""
        p, scores = self._rows(self._p), self._scaled(self.logits.detach())
        inner, top = _dot(p, scores), scores.amax(-1)
        q = torch.softmax(scores, -1, out=scores)
        value = self.mass * (top - q.amax(-1).log()) - inner  # log q = scores - top + log max q
        gap = p.sub_(q)
        reduced = self._columns.ids is not None and self._columns.weight is None  # or else the mass is 1
        slope = (gap.addcmul(q, 1 - self.mass[..., None]) if reduced else gap).to(self.logits.dtype, copy=True)
        self.known["rate"] = self.mass - gap.relu_().sum(-1)
        return _Slope.apply(self.logits, value, slope, -1 / self._sampler.temperature)

    @once
    def rate(self) -> Tensor:
        """`alpha` without a gradient, which comes free with the cross-entropy."""
        return self.alpha.detach()

    @once
    def _teacher_logits(self) -> Tensor:
        columns, text = self._columns, self._labels.text
        logits = columns.teacher(self._labels.final[self._positions])
        if self._sampler.repetition_penalty == 1 or text is None:
            return logits
        row, last = self._positions[:, None] // text.shape[1], self._positions[:, None] % text.shape[1]
        so_far = text[row, torch.arange(text.shape[1], device=text.device).minimum(last)]
        if columns.ids is not None and len(columns.teacher) == len(columns.ids):  # a shortlist has the batch's tokens
            so_far, _ = columns.locate(so_far)
        return self._sampler.penalise(logits, torch.zeros_like(logits, dtype=torch.bool).scatter_(1, so_far, True))

    @once
    def _p(self) -> Tensor:
        p = self._columns.of(self._sampler.probs(self._teacher_logits))
        if self._columns.weight is not None:
            p *= self._columns.weight
            p /= p.sum(-1, keepdim=True).clamp(min=1e-30)
        return p

    def _scaled(self, logits: Tensor) -> Tensor:
        scaled, weight = self._sampler.scale(logits), self._columns.weight
        return scaled if weight is None else scaled.add_(weight.log())

    def _rows(self, by_position: Tensor) -> Tensor:
        return by_position.index_select(0, self._index.flatten()).unflatten(0, self._index.shape)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Over the last dimension. A CPU is spared the products; a GPU's compiler fuses them."""
    return (a * b).sum(-1) if a.is_cuda else (a[..., None, :] @ b[..., None, :].mT)[..., 0, 0]
