"""The one sampler, for generation, objectives, drafting and verification alike."""

from dataclasses import dataclass

import torch
from torch import Tensor

NUCLEUS_GUESS = 256  # on a CPU, top-p looks at this many tokens first, and at more only if they are too few
CPU_ROWS = 8  # rows sampled at once on a CPU, so that they stay in its cache


class Chance:
    """Every random choice that decoding makes. Tests swap in a source that enumerates all outcomes."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.generator = torch.Generator(device).manual_seed(seed)

    def coin(self, probability: Tensor) -> Tensor:
        return self._uniform(probability) < probability

    def draw(self, weights: Tensor) -> Tensor:
        """[..., V] weights, which need not sum to 1 → [...] indices."""
        if weights.is_cuda:  # the first of many exponential clocks to ring; `multinomial` without its checks
            return (weights / torch.empty_like(weights).exponential_(generator=self.generator)).argmax(-1)
        # Inverting the distribution function is 40 times faster than `multinomial` on a CPU.
        cumulative = weights.cumsum(-1)
        total = cumulative[..., -1:]
        return torch.searchsorted(cumulative, (1 - self._uniform(total)) * total).squeeze(-1)

    def _uniform(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=self.generator, device=like.device)


@dataclass(frozen=True)
class Sampler:
    """Applies its settings in transformers' order: penalty, temperature, top-k, top-p, min-p."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    def penalise(self, logits: Tensor, seen: Tensor) -> Tensor:
        """`seen` [..., V] marks the tokens that precede each row."""
        logits, penalty = logits.float(), self.repetition_penalty
        return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)

    def scale(self, logits: Tensor) -> Tensor:
        """A float32 copy, over the temperature."""
        scaled = logits.to(torch.float32, copy=True)
        return scaled if self.temperature == 1 else scaled.div_(self.temperature)

    def probs(self, logits: Tensor) -> Tensor:
        """[..., V] logits → float32 probabilities."""
        if self.temperature == 0:
            return torch.zeros_like(logits, dtype=torch.float32).scatter_(-1, likeliest(logits)[..., None], 1.0)
        p = self.scale(logits).softmax(-1)
        if 0 < self.top_k < p.shape[-1]:
            p = _keep_from(p, p.topk(self.top_k).values[..., -1:])
        if self.top_p < 1:
            top = p.topk(min(p.shape[-1], self.top_k or (p.shape[-1] if p.is_cuda else NUCLEUS_GUESS))).values
            while not self.top_k and top.shape[-1] < p.shape[-1] and (top.sum(-1) < self.top_p).any():
                top = p.topk(min(p.shape[-1], 8 * top.shape[-1])).values
            last = (top.cumsum(-1)[..., :-1] < self.top_p).sum(-1, keepdim=True)
            p = _keep_from(p, top.gather(-1, last))
        if self.min_p > 0:
            p = _keep_from(p, self.min_p * p.amax(-1, keepdim=True))
        return p

    def sample(self, logits: Tensor, chance: Chance) -> Tensor:
        if self.temperature == 0:
            return likeliest(logits)
        rows = logits.flatten(0, -2)
        chunks = rows.split(len(rows) if rows.is_cuda else CPU_ROWS)
        return torch.cat([chance.draw(self.probs(chunk)) for chunk in chunks]).view(logits.shape[:-1])


def likeliest(logits: Tensor) -> Tensor:
    return logits.max(-1).indices  # on a CPU, five times as fast as `argmax`


def _keep_from(p: Tensor, cutoff: Tensor) -> Tensor:
    p = p * (p >= cutoff)
    return p / p.sum(-1, keepdim=True)
