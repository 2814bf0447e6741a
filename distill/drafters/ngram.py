"""The free drafter: propose what followed the latest earlier match of the last 3, 2 or 1 tokens."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.drafters.session import Draft, Proposer, Session
from distill.sampling import Chance, Sampler
from distill.target.static import peek, static_slots


class Ngram(Proposer):
    def session(self, rows: int, slots: int) -> Session:
        return History(rows, slots)


class History(Session):
    """Each row's tokens, up to and with its anchor."""

    def __init__(self, rows: int, slots: int) -> None:
        self.tokens = torch.zeros(rows, slots, dtype=torch.long)
        self.anchor = torch.zeros(rows, 1, dtype=torch.long)  # its position

    def observe(self, rows: slice, tokens: Tensor, taps: Tensor, counts: Tensor) -> None:
        self.tokens, self.anchor = self.tokens.to(tokens.device), self.anchor.to(tokens.device)
        self.tokens[rows].scatter_(1, self.anchor[rows] + torch.arange(tokens.shape[1], device=tokens.device), tokens)
        self.anchor[rows] += counts[:, None]

    def text(self, rows: slice) -> Tensor:
        """[B, N] the tokens, and -1 behind the anchor."""
        tokens = self.tokens[rows, : peek(self.anchor[rows], static_slots() - 1) + 1]
        return tokens.masked_fill(torch.arange(tokens.shape[1], device=tokens.device) > self.anchor[rows], -1)

    def matches(self, rows: slice, text: Tensor, longest: int) -> Tensor:
        """[B, N]: for how many tokens, `longest` at most, what precedes a position equals the end of the text."""
        before = pad(text, (longest, 0), value=-2).unfold(1, longest, 1)  # [B, N + 1, longest]
        end = before.take_along_dim(self.anchor[rows, :, None] + 1, 1)
        return (before[:, :-1] == end).flip(2).cumprod(2).sum(2) * (text >= 0)

    def propose(self, rows: slice, depth: int, sampler: Sampler | None, chance: Chance) -> Draft:
        text = self.text(rows)
        length, start = best_match(self.matches(rows, text, 3))
        period = (self.anchor[rows] + 1 - start).clamp(min=1)  # a match near the end is a cycle
        tokens = self.tokens[rows].gather(1, start + torch.arange(depth, device=text.device) % period)
        return Draft(tokens, depth * (length[:, 0] > 0))

    def move(self, source: int, to: int) -> None:
        self.tokens[to], self.anchor[to] = self.tokens[source], self.anchor[source]
        self.anchor[source] = 0


def best_match(matches: Tensor) -> tuple[Tensor, Tensor]:
    """[..., N] → the length and the position, each [..., 1], of the longest match, and of those the latest."""
    size = matches.shape[-1]
    best = (matches * size + torch.arange(size, device=matches.device)).amax(-1, keepdim=True)
    return best // size, best % size
