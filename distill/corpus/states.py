"""The two sources of hidden states: a target pass in each step, or int8 files beside the corpus."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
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
    """One file per shard, in a folder per set of taps, with a row for each of the shard's tokens.

    A value is `int8 · scale of its token and tap · scale of its channel`. The channel scales keep a few outlying
    channels from using up the range of all the others.
    """

    def __init__(self, corpus: Path, target: LanguageModel, taps: Sequence[int]) -> None:
        self.folder = corpus / "-".join(["states", *map(str, taps)])
        self.online, self.target = OnlineStates(target, taps), target

    def write(self, shard: int, states: Sequence[States]) -> None:
        """`states` has one entry per example, with a row per token."""
        tensors: dict[str, Tensor] = {}
        for part in PARTS:
            values = [getattr(example, part) for example in states]
            sample = torch.cat(
                [x[len(x) // 4 :: 1 + len(x) // 32] for x in values]
            ).float()  # first positions are outliers
            channel = sample.square().mean(0).sqrt().clamp(min=1e-12)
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
                self.write(shard, [self.online([example])[0] for example in examples[first:end]])
        ranks.gather(None)

    def __call__(self, examples: Sequence[Example]) -> States:
        parts: dict[str, list[Tensor]] = {part: [] for part in PARTS}
        for example in examples:
            span = slice(example.offset, example.offset + len(example))
            with safe_open(self._find(example.shard), "pt") as file:
                for part, rows in parts.items():
                    codes, scales = (file.get_slice(name)[span] for name in (part, f"{part}_token"))
                    channel = file.get_tensor(f"{part}_channel")
                    if part == "taps" and not self.online.taps:
                        codes, scales, channel = codes[:, :0], scales[:, :0], channel[:0]
                    values = codes.to(self.target.device).float().mul_(scales.to(self.target.device))
                    rows.append(values.mul_(channel.to(values)).to(self.target.dtype))
        return States(*(pad_sequence(rows, batch_first=True) for rows in parts.values()))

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


def stored_bytes(tokens: int, width: int, taps: int) -> int:
    """Disk for the taps and the final state: a byte a value, and a float32 scale for each."""
    return tokens * (taps + 1) * (width + 4)


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
    return (x / scale).round().to("cpu", torch.int8), scale.cpu()
