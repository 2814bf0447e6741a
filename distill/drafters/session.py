"""The decoding half of the drafter contract: observe verified tokens, propose the next ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from distill.sampling import Chance, Sampler


@dataclass
class Draft:
    tokens: Tensor  # [B, K] target ids
    counts: Tensor  # [B] how many of a row's tokens are real
    q: Tensor | None = None  # [B, K, V] what each token was drawn from; None if they were not drawn


class Session(ABC):
    """A drafter's memory of a batch. Rows in use are always the first ones."""

    @abstractmethod
    def observe(self, rows: slice, tokens: Tensor, taps: Tensor, counts: Tensor) -> None:
        """The target has verified `counts` [B] more positions of each row.

        `taps` [B, N, T, H] are their states. `tokens` [B, N + 1] are their tokens and then the new anchor, which
        stands at index `counts`. What lies beyond is padding.
        """

    @abstractmethod
    def propose(self, rows: slice, depth: int, sampler: Sampler | None, chance: Chance) -> Draft:
        """Up to `depth` tokens after each anchor: drawn with `sampler`, or the likeliest if there is none."""

    @abstractmethod
    def move(self, source: int, to: int) -> None:
        """Puts row `source` in the place of row `to`, and empties it."""


class Proposer(ABC):
    """All that the decoder needs of a drafter."""

    taps: tuple[int, ...] = ()  # target layers whose inputs it reads
    max_depth: int = 32

    @abstractmethod
    def session(self, rows: int, slots: int) -> Session:
        """An empty memory for `rows` sequences of at most `slots` tokens."""


class ChainSession(Session):
    """A session that turns one row of logits after another into a draft."""

    def __init__(self, vocabulary: Tensor | None, width: int) -> None:
        self.vocabulary, self.width = vocabulary, width  # [Vd] target ids of the logits' columns, or None for all V

    @abstractmethod
    def first(self, rows: slice, depth: int) -> Tensor:
        """[B, Vd] logits of the token after the anchor, in a draft of `depth` tokens."""

    @abstractmethod
    def next(self, rows: slice, token: Tensor, index: int) -> Tensor:
        """[B, Vd] logits of the token after `token` [B], which is number `index` in the draft, from 0."""

    def propose(self, rows: slice, depth: int, sampler: Sampler | None, chance: Chance) -> Draft:
        tokens: list[Tensor] = []
        drawn_from = []
        for index in range(depth):
            logits = self.next(rows, tokens[-1], index - 1) if index else self.first(rows, depth)
            if sampler:
                drawn_from.append(sampler.probs(logits))
            column = chance.draw(drawn_from[-1]) if sampler else logits.argmax(-1)
            tokens.append(column if self.vocabulary is None else self.vocabulary[column])
        q = torch.stack(drawn_from, 1) if sampler else None
        if q is not None and self.vocabulary is not None:
            q = q.new_zeros(len(q), depth, self.width).index_copy_(2, self.vocabulary, q)
        return Draft(torch.stack(tokens, 1), torch.full_like(tokens[0], depth), q)
