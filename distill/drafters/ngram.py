"""The free drafter: propose what followed the latest earlier match of the last 3, 2 or 1 tokens."""

import torch
from torch import Tensor

from distill.drafters.session import Draft, Proposer, Session
from distill.sampling import Chance, Sampler

MATCH_SIZES = (3, 2, 1)


class Ngram(Proposer):
    def session(self, rows: int, slots: int) -> Session:
        return NgramSession(rows)


class Lookup:
    """One row's tokens, with an index from each n-gram to the place after its latest occurrence."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.after: dict[tuple[int, ...], int] = {}

    def extend(self, tokens: list[int]) -> None:
        for token in tokens:
            for size in MATCH_SIZES:
                self.after[tuple(self.tokens[-size:])] = len(self.tokens)
            self.tokens.append(token)

    def continuation(self, depth: int) -> list[int]:
        for size in MATCH_SIZES:
            if start := self.after.get(tuple(self.tokens[-size:])):
                return (self.tokens[start : start + depth] * depth)[:depth]  # a match near the end is a cycle
        return []


class NgramSession(Session):
    def __init__(self, rows: int) -> None:
        self.lookups = [Lookup() for _ in range(rows)]

    def observe(self, rows: slice, tokens: Tensor, taps: Tensor, counts: Tensor) -> None:
        self.device = tokens.device
        for lookup, row, count in zip(self.lookups[rows], tokens.tolist(), counts.tolist(), strict=True):
            lookup.extend(row[1 if lookup.tokens else 0 : count + 1])

    def propose(self, rows: slice, depth: int, sampler: Sampler | None, chance: Chance) -> Draft:
        found = [lookup.continuation(depth) for lookup in self.lookups[rows]]
        counts = [len(tokens) for tokens in found]
        padded = torch.tensor([tokens or [0] * max(counts) for tokens in found], dtype=torch.long, device=self.device)
        return Draft(padded, torch.tensor(counts, device=self.device))

    def move(self, source: int, to: int) -> None:
        self.lookups[to] = self.lookups[source]
        self.lookups[source] = Lookup()
