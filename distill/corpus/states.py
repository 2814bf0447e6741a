"""The two sources of hidden states: a target pass in each step, or int8 files beside the corpus."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from distill import ranks
from distill.console import progress
from distill.corpus.store import Example, Examples
from distill.files import atomic
from distill.target.model import LanguageModel, States

StateSource = Callable[[Sequence[Example]], States]  # → [B, N, ...], padded on the right
PARTS = ("taps", "final")


class OnlineStates:
    def __init__(self, target: LanguageModel, taps: Sequence[int]) -> None:
        self.target, self.taps = target, taps

    @torch.no_grad()
    def __call__(self, examples: Sequence[Example]) -> States:
        tokens = pad_sequence([example.tokens for example in examples], batch_first=True)
        return self.target.states(tokens.to(self.target.device, torch.long), self.taps)


class StoredStates:
    """One file per shard, in a folder per set of taps. Every token has its taps there, and those marked `kept` their
    final state: a reply's tokens and the one before them. The others' reads as zero.

    A value is `int8 · scale of its token and tap · scale of its channel`. The channel scales keep a few outlying
    channels from using up the range of all the others.
    """

    def __init__(self, corpus: Path, target: LanguageModel, taps: Sequence[int]) -> None:
        self.folder = corpus / "-".join(["states", *map(str, taps)])
        self.online, self.target = OnlineStates(target, taps), target

    def write(self, shard: int, examples: Sequence[Example], states: Sequence[States]) -> None:
        """`states` has one entry per example, with a row per token."""
        kept = [example.trained | pad(example.trained[1:], (0, 1)) for example in examples]
        finals = [x.final[marks] for x, marks in zip(states, kept, strict=True)]
        tensors = {"kept": torch.cat(kept)}
        for part, values in zip(PARTS, ([x.taps for x in states], finals), strict=True):
            sample = torch.cat([x[len(x) // 4 :: 1 + len(x) // 32] for x in values])  # first positions are outliers
            channel = sample.float().square().mean(0).sqrt().clamp(min=1e-12)
            codes, scales = zip(*(_quantise(x / channel) for x in values), strict=True)
            tensors |= {part: torch.cat(codes), f"{part}_token": torch.cat(scales), f"{part}_channel": channel.cpu()}
        with atomic(self._path(shard)) as scratch:
            save_file(tensors, scratch)

    def complete(self, examples: Examples) -> None:
        """Computes the shards that generation did not leave: it had other taps or kept none, or they are cut short.

        Every process calls this and takes a share.
        """
        shards = examples.entries["shard"]
        lacking = ranks.gather([shard for shard in np.unique(shards).tolist() if not self._is_whole(shard)])[0]
        mine = lacking[ranks.rank() :: ranks.size()]
        with progress("Computing states") as update:
            for done, shard in enumerate(mine):
                update(done / len(mine), f"{done:,} of {len(mine):,} shards")
                first, end = shards.searchsorted([shard, shard + 1])
                self.write(shard, examples[first:end], [self.online([example])[0] for example in examples[first:end]])
        ranks.gather(None)

    def __call__(self, examples: Sequence[Example]) -> States:
        target, count, width = self.target, len(self.online.taps), self.target.head.weight.shape[1]
        shape = len(examples), max(map(len, examples))
        states = States(target.embedding.new_zeros(*shape, count, width), target.embedding.new_zeros(*shape, width))
        for row, example in enumerate(examples):
            start, end = example.offset, example.offset + len(example)
            with safe_open(self._find(example.shard), "pt") as file:
                whole = "kept" not in file.keys()  # in format 1  # noqa: SIM118
                kept = torch.ones(end, dtype=torch.bool) if whole else file.get_slice("kept")[:end]
                rows = slice(int(kept[:start].sum()), int(kept.sum()))
                states.final[row, : len(example)][kept[start:]] = self._read(file, "final", rows)
                if count:
                    states.taps[row, : len(example)] = self._read(file, "taps", slice(start, end))
        return states

    def _read(self, file: Any, part: str, rows: slice) -> Tensor:
        codes, scales = (file.get_slice(name)[rows].to(self.target.device) for name in (part, f"{part}_token"))
        return codes.float().mul_(scales).mul_(file.get_tensor(f"{part}_channel").to(scales)).to(self.target.dtype)

    def _is_whole(self, shard: int) -> bool:
        try:
            with safe_open(self._find(shard), "pt"):
                return True
        except (SafetensorError, FileNotFoundError):
            return False

    def _find(self, shard: int) -> Path:
        """A drafter without taps needs only the final states, which every folder has."""
        path = self._path(shard)
        return (
            path
            if self.online.taps or path.exists()
            else min(path.parents[1].glob(f"states*/{path.name}"), default=path)
        )

    def _path(self, shard: int) -> Path:
        return self.folder / f"{shard:05}.safetensors"


def stored_bytes(tokens: int, reply_tokens: int, width: int, taps: int) -> int:
    """Disk for the taps and the final states: a byte a value, and a float32 scale for each."""
    return tokens + (tokens * taps + reply_tokens) * (width + 4)


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (x / scale).round().to("cpu", torch.int8), scale.cpu()
