"""The corpus on disk: `corpus.json` says how it is made, and `shards.jsonl` lists each shard once it is whole."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from distill.errors import DistillError
from distill.files import atomic, check_format, differences, digest, read_json, write_json

FORMAT = 2  # format 1 listed the shards in `corpus.json`, and those stay there
TOTALS = ("prompts", "tokens", "seconds")
ENTRY = np.dtype([("group", "i8"), ("offset", "i8"), ("shard", "i4"), ("length", "i4"), ("trained", "i4")])


@dataclass(frozen=True)
class Example:
    tokens: Tensor  # [N]
    trained: Tensor  # [N] True on the replies' tokens
    group: int = 0
    shard: int = 0
    offset: int = 0  # of its first token in the shard

    @classmethod
    def of(cls, prompt: list[int], reply: list[int], group: int = 0) -> "Example":
        tokens = torch.tensor(prompt + reply, dtype=torch.int32)
        return cls(tokens, torch.arange(len(tokens)) >= len(prompt), group)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def prompt(self) -> list[int]:
        """What precedes the first reply."""
        return self.tokens[: int(self.trained.byte().argmax())].tolist()


class Examples(Sequence[Example]):
    """Examples whose tokens stay on disk until they are asked for."""

    def __init__(self, folder: Path, entries: np.ndarray) -> None:
        self.folder, self.entries = folder, entries

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, which: int) -> Example: ...
    @overload
    def __getitem__(self, which: slice | np.ndarray) -> "Examples": ...
    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, slice | np.ndarray):
            return Examples(self.folder, self.entries[which])
        group, offset, shard, length, _ = self.entries[which].item()
        with _opened(self.folder, shard) as file:
            tokens, trained = (file.get_slice(name)[offset : offset + length].clone() for name in ("tokens", "trained"))
        return Example(tokens, trained, group, shard, offset)

    @property
    def trained_tokens(self) -> int:
        return int(self.entries["trained"].sum(dtype=np.int64))


class Corpus:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        """Opens or starts a corpus. `identity` says who samples it and how; another one's is refused."""
        self.folder, self.identity, self.log = folder, identity, folder / "shards.jsonl"
        self.shards: list[dict[str, Any]] = []  # prompts taken, reply tokens, seconds and notes of each
        self.totals: dict[str, Any] = dict.fromkeys(TOTALS, 0)
        self.logged = 0  # bytes of whole lines in the log
        if stored := manifest(folder):
            for shard in stored.get("shards", []):
                self._count(shard)
            for line in self.log.read_bytes().split(b"\n")[:-1] if self.log.exists() else []:  # the last may be torn
                try:
                    self._count(json.loads(line))
                except (ValueError, LookupError, TypeError):
                    raise DistillError(f"{self.log} is damaged. Restore it or start anew.") from None
                self.logged += len(line) + 1
            if changed := differences(stored["identity"], identity):
                if self.total("tokens"):
                    advice = "Name another `output` or `data.corpus`."
                    raise DistillError(f"The corpus in {folder} was made differently ({changed}). {advice}")
                self.shards, self.totals, self.logged = [], dict.fromkeys(TOTALS, 0), 0  # it holds nothing yet

    def total(self, key: str) -> Any:
        return self.totals[key]

    def write(self, shard: int, examples: list[Example]) -> None:
        """Stores a shard, which counts only after `append`."""
        tensors = {
            "tokens": torch.cat([torch.empty(0, dtype=torch.int32), *(example.tokens for example in examples)]),
            "trained": torch.cat([torch.empty(0, dtype=torch.bool), *(example.trained for example in examples)]),
            "lengths": torch.tensor([len(example) for example in examples], dtype=torch.long),
            "groups": torch.tensor([example.group for example in examples], dtype=torch.long),
        }
        with atomic(_path(self.folder, shard)) as scratch:
            save_file(tensors, scratch)

    def forget(self, shard: int) -> None:
        """Removes what an earlier attempt at this shard left: those would be the states of other tokens."""
        for path in (*self.folder.glob(f"states*/{shard:05}.safetensors"), _path(self.folder, shard)):
            path.unlink(missing_ok=True)

    def append(self, shard: dict[str, Any], writes: bool = True) -> None:
        """Every process counts the next shard, and one of them `writes` it down."""
        line = json.dumps(shard).encode() + b"\n"
        if writes:
            with self.log.open("ab") as log:
                log.truncate(self.logged)
                if not self.logged:
                    head = {"format": FORMAT, "identity": self.identity, "shards": self.shards}
                    write_json(self.folder / "corpus.json", head)
                log.write(line)
        self.logged += len(line)
        self._count(shard)

    def examples(self, shards: int) -> Examples:
        """The examples of the first `shards` shards."""
        parts = [np.empty(0, ENTRY)]
        for shard in range(shards):
            with _opened(self.folder, shard) as file:
                lengths, groups, trained = (file.get_tensor(name).numpy() for name in ("lengths", "groups", "trained"))
                part = np.empty(len(lengths), ENTRY)
                part["group"], part["shard"], part["length"] = groups, shard, lengths
                part["offset"] = lengths.cumsum() - lengths
                part["trained"] = np.add.reduceat(trained, part["offset"], dtype=np.int32) if len(part) else 0
            parts.append(part)
        return Examples(self.folder, np.concatenate(parts))

    def _count(self, shard: dict[str, Any]) -> None:
        self.totals = {key: self.totals[key] + shard[key] for key in TOTALS}
        self.shards.append(shard)


def manifest(folder: Path) -> dict[str, Any]:
    """Empty for a corpus that is yet to be started."""
    if not (path := folder / "corpus.json").exists():
        return {}
    stored = read_json(path)
    if stored.get("format") != 1:
        check_format(stored.get("format"), FORMAT, path)
    return stored


def _path(folder: Path, shard: int) -> Path:
    return folder / f"tokens-{shard:05}.safetensors"


@contextmanager
def _opened(folder: Path, shard: int) -> Iterator[Any]:
    try:
        with safe_open(_path(folder, shard), "pt") as file:
            yield file
    except (SafetensorError, FileNotFoundError) as error:
        raise DistillError(f"{_path(folder, shard)} is damaged ({error}). Restore it or start anew.") from None


def split(examples: Examples, share: float) -> tuple[Examples, Examples]:
    """Training and validation examples. No group, and no prompt, is on both sides."""

    def asked(example: Example) -> int:
        """All before the last reply: conversations may open with the same greeting."""
        starts = (example.trained[1:] & ~example.trained[:-1]).nonzero()
        return digest(example.tokens[: int(starts[-1]) + 1].tolist())

    groups = np.unique(examples.entries["group"])  # hashes, so the smallest are a random choice
    held = np.isin(examples.entries["group"], groups[: max(1, round(share * len(groups)))])
    prompts = set(map(asked, examples[held]))
    training = examples[~held & np.fromiter((asked(example) not in prompts for example in examples), bool)]
    if not training:
        raise DistillError("The corpus needs replies to two prompts at least, as one is held out. Raise `data.tokens`.")
    return training, examples[held]
