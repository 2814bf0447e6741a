"""The corpus on disk: `corpus.json`, and shards of tokens that it lists once they are whole."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from distill.errors import DistillError
from distill.files import atomic, check_format, differences, digest, read_json, write_json

FORMAT = 1


@dataclass(frozen=True)
class Example:
    tokens: Tensor  # [N]
    trained: Tensor  # [N] True on the reply's tokens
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
        return self.tokens[: int(self.trained.byte().argmax())].tolist()


class Corpus:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        """Opens or starts a corpus. `identity` says who samples it and how; another one's is refused."""
        self.folder, self.identity = folder, identity
        self.shards: list[dict[str, Any]] = []  # prompts taken and dropped, reply tokens and seconds of each
        if (manifest := folder / "corpus.json").exists():
            stored = read_json(manifest)
            check_format(stored.get("format"), FORMAT, manifest)
            if changed := differences(stored["identity"], identity):
                raise DistillError(
                    f"The corpus in {folder} was made differently ({changed}). Name another `output` or `data.corpus`."
                )
            self.shards = stored["shards"]

    def total(self, key: str) -> Any:
        return sum(shard[key] for shard in self.shards)

    def append(self, examples: list[Example], **counts: float) -> None:
        tensors = {
            "tokens": torch.cat([torch.empty(0, dtype=torch.int32), *(example.tokens for example in examples)]),
            "trained": torch.cat([torch.empty(0, dtype=torch.bool), *(example.trained for example in examples)]),
            "lengths": torch.tensor([len(example) for example in examples], dtype=torch.long),
            "groups": torch.tensor([example.group for example in examples], dtype=torch.long),
        }
        with atomic(self._path(len(self.shards))) as scratch:
            save_file(tensors, scratch)
        self.shards.append({"tokens": int(tensors["trained"].sum()), **counts})
        write_json(self.folder / "corpus.json", {"format": FORMAT, "identity": self.identity, "shards": self.shards})

    def examples(self, shards: int) -> list[Example]:
        """The examples of the first `shards` shards."""
        examples = []
        for shard in range(shards):
            try:
                tensors, offset = load_file(self._path(shard)), 0
            except (SafetensorError, FileNotFoundError) as error:
                raise DistillError(f"{self._path(shard)} is damaged ({error}). Restore it or start anew.") from None
            for length, group in zip(tensors["lengths"].tolist(), tensors["groups"].tolist(), strict=True):
                span = slice(offset, offset + length)
                examples.append(Example(tensors["tokens"][span], tensors["trained"][span], group, shard, offset))
                offset += length
        return examples

    def _path(self, shard: int) -> Path:
        return self.folder / f"tokens-{shard:05}.safetensors"


def split(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    """Training and validation examples. No group, and no prompt, is on both sides."""
    groups = sorted({example.group for example in examples})  # hashes, so the smallest are a random choice
    held = set(groups[: max(1, round(share * len(groups)))])
    validation = [example for example in examples if example.group in held]
    prompts = {digest(example.prompt) for example in validation}
    training = [example for example in examples if example.group not in held and digest(example.prompt) not in prompts]
    if not training:
        raise DistillError("The corpus needs replies to two prompts at least, as one is held out. Raise `data.tokens`.")
    return training, validation
