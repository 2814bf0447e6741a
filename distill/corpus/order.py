"""A source's prompts in a fixed random order, in memory that does not grow with them."""

import math
import pickle
import random
import sqlite3
from array import array
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from distill.corpus.reader import Prompt
from distill.errors import DistillError

SHUFFLED_ROWS = 1 << 18  # more rows than this are visited in strides, which needs no table
MIX_SLOTS = 1000  # weights are kept to one part in this many


class Shuffled(Sequence[Prompt]):
    """Prompts in a temporary file, in a fixed order: the same for every seed, so any run can continue a corpus."""

    def __init__(self, prompts: Iterable[Prompt]) -> None:
        self.file = sqlite3.connect("")  # has no name, so not even a killed process leaves it behind
        self.file.execute("CREATE TABLE prompts (value)")
        try:
            values = ((pickle.dumps(prompt),) for prompt in prompts)
            self.size = size = max(0, self.file.executemany("INSERT INTO prompts VALUES (?)", values).rowcount)
        except sqlite3.OperationalError as error:
            raise DistillError(f"Cannot keep a temporary copy of `data.source` ({error}). Set TMPDIR.") from None
        self.order = array("I", range(size if size <= SHUFFLED_ROWS else 0))
        random.Random(0).shuffle(self.order)
        # A stride at the golden ratio spreads any number of first rows evenly over the source.
        self.stride = next(step for step in count(int(size * (5**0.5 - 1) / 2)) if math.gcd(step, size) == 1)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, number: Any) -> Any:
        number = range(self.size)[number]
        row = self.order[number] if self.order else number * self.stride % self.size
        return pickle.loads(self.file.execute("SELECT value FROM prompts WHERE rowid = ?", (row + 1,)).fetchone()[0])


class Mixed(Sequence[Prompt]):
    """As many prompts as the parts hold together, drawn in proportion to their weights. A short part repeats."""

    def __init__(self, parts: list[Shuffled], weights: list[float]) -> None:
        self.parts, self.shares = parts, [max(1, round(MIX_SLOTS * weight / sum(weights))) for weight in weights]
        self.slots = sorted(((k + 0.5) / share, j, k) for j, share in enumerate(self.shares) for k in range(share))

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, number: Any) -> Any:
        return self.endless(range(len(self))[number])

    def endless(self, number: int) -> Prompt:
        rounds, slot = divmod(number, len(self.slots))
        _, j, k = self.slots[slot]
        return self.parts[j][(rounds * self.shares[j] + k) % len(self.parts[j])]
