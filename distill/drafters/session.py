"""The decoding half of the drafter contract: observe verified tokens, propose the next ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from distill.sampling import Chance, Sampler, likeliest
from distill.target.static import peek


@dataclass
class Draft:
    tokens: Tensor  # [B, K] target ids
    counts: Tensor  # [B] how many of a row's tokens are real
    q: Tensor | None = None  # [B, K, V] what each token was drawn from; None if they were not drawn
    parents: Tensor | None = None  # [B, K] in a tree: 0 for the anchor, `i + 1` for token `i`, which comes earlier


@dataclass
class Level:
    """The drafted tokens of one depth whose successors are wanted. A chain has one."""

    index: int  # their depth, from 0
    tokens: Tensor  # [B, W] target ids
    parents: Tensor | None = None  # [B, W] places in the level before
    lineage: Tensor | None = None  # [B, W, (index + 1) · W] their ancestors and themselves, among all levels so far

    @property
    def offset(self) -> int:
        """Tokens in the levels before."""
        return self.index * self.tokens.shape[1]

    def inherit(self, states: Tensor) -> Tensor:
        """[B, W', H] of the level before → [B, W, H], each token's parent's."""
        return states if self.parents is None else states.take_along_dim(self.parents[..., None], 1)


class Session(ABC):
    """A drafter's memory of a batch. Rows in use are always the first ones.

    To run inside a CUDA graph, a session updates what it remembers in place, and reads values only through `peek`.
    """

    @abstractmethod
    def observe(self, rows: slice, tokens: Tensor, taps: Tensor, counts: Tensor) -> None:
        """The target has verified `counts` [B] more positions of each row.

        `taps` [B, N, T, H] are their states. `tokens` [B, N + 1] are their tokens and then the new anchor, which
        stands at index `counts`. What lies beyond is padding, and so is all of a row whose count is 0.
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


class StepSession(Session):
    """A session that gives logits a level at a time. It drafts chains itself, and trees can be grown from it."""

    confidence = 0.0  # a chain ends before the token whose chance of being reached and accepted is below this
    acceptance: Tensor | None = None  # [B, W] the drafter's own estimate for its latest logits, if it makes one

    def __init__(self, vocabulary: Tensor | None, width: int) -> None:
        self.vocabulary, self.width = vocabulary, width  # [Vd] target ids of the logits' columns, or None for all V

    @abstractmethod
    def first(self, rows: slice, depth: int) -> Tensor:
        """[B, 1, Vd] logits of the token after the anchor, in a draft that is `depth` tokens deep."""

    @abstractmethod
    def next(self, rows: slice, level: Level) -> Tensor:
        """[B, W, Vd] logits of the token after each of the level's."""

    def ids(self, columns: Tensor) -> Tensor:
        return columns if self.vocabulary is None else self.vocabulary[columns]

    def propose(self, rows: slice, depth: int, sampler: Sampler | None, chance: Chance) -> Draft:
        tokens: list[Tensor] = []
        drawn_from: list[Tensor] = []
        reach: list[Tensor] = []
        for index in range(depth):
            logits = self.next(rows, Level(index - 1, tokens[-1])) if index else self.first(rows, depth)
            if sampler:
                drawn_from.append(sampler.probs(logits))
            tokens.append(self.ids(chance.draw(drawn_from[-1]) if sampler else likeliest(logits)))
            if self.confidence:
                # Lossless, because a token's fate depends on the tokens before it, never on its own value.
                top = (drawn_from[-1] if sampler else logits.float().softmax(-1)).amax(-1)
                reach.append((top if self.acceptance is None else self.acceptance) * (reach[-1] if reach else 1))
                if not peek(reach[-1] >= self.confidence, True):
                    break
        q = torch.cat(drawn_from, 1) if sampler else None
        if q is not None and self.vocabulary is not None:
            q = q.new_zeros(len(q), len(tokens), self.width).index_copy_(2, self.vocabulary, q)
        counts = (torch.cat(reach, 1) >= self.confidence).sum(1) if reach else torch.full_like(tokens[0][:, 0], depth)
        return Draft(torch.cat(tokens, 1), counts, q)
