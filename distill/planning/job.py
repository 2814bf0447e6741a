"""The size of a recipe's work: its two models, its tokens, and the disk that they take."""

import math
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from distill import hardware
from distill.corpus.generate import MOST_PASSES, SELF_WRITTEN_TOKENS
from distill.corpus.prompts import PromptSource
from distill.corpus.states import stored_bytes
from distill.errors import DistillError
from distill.formats import gguf
from distill.formats.layout import layout
from distill.recipe import Recipe
from distill.settings import TargetSettings
from distill.target.chat import Chat, Messages
from distill.target.pretrained import FITS, load_config, skeleton
from distill.training.course import Course

USUAL_REPLY = 500  # tokens: the mean of an exponential distribution, which `data.max_new_tokens` cuts off
SHORT_REPLY = 50  # the same for a refusal, which must not rest on a guess
SAMPLED_PROMPTS = 200
QUANTISED = {"int8": 1, "fp8": 1, "int4": 0.56, "nf4": 0.56}  # bytes of a weight, with its share of the scales
FOUR_BITS = ("bits': 4", "4bit': true", "fp4", "int4")  # how the methods of quantisation say so in a config


@dataclass(frozen=True)
class Outline:
    """A language model in numbers."""

    settings: TargetSettings
    config: Any
    quantised: str | None
    size: int  # weights
    active: float  # weights of the layers that a token meets: fewer than all in a mixture of experts

    @classmethod
    def of(cls, settings: TargetSettings) -> "Outline":
        whole = load_config(settings)
        stored = str(getattr(whole, "quantization_config", None) or "").lower()
        quantised = ("int4" if any(sign in stored for sign in FOUR_BITS) else "int8") if stored else settings.quantize
        model, config = skeleton(whole, settings.trust_remote_code), whole.get_text_config(decoder=True)
        chosen = getattr(config, "num_experts_per_tok", None)
        inner = [p for p in model.get_decoder().parameters() if p.shape[:1] != (config.vocab_size,)]
        active = sum(p.numel() * (min(1, chosen / len(p)) if chosen and p.ndim == 3 else 1) for p in inner)
        return cls(settings, config, quantised, model.num_parameters(), active)

    def bytes(self, device: torch.device) -> float:
        each = hardware.compute_dtype(self.settings.dtype, device).itemsize
        return (self.size - self.tables) * QUANTISED.get(self.quantised or "", each) + self.tables * each

    def processes(self, devices: int, device: torch.device) -> int:
        """The most among which the devices can be shared out, so that each process has room for a target."""
        if device.type == "cpu":
            return devices
        room = 0 if self.settings.device_map else FITS * hardware.memory(device) * devices
        return max(n for n in range(1, devices + 1) if n == 1 or (devices % n == 0 and n * self.bytes(device) < room))

    @property
    def width(self) -> int:
        return self.config.hidden_size

    @property
    def layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def table(self) -> int:
        """Weights of the embedding, or of the head."""
        return self.config.vocab_size * self.width

    @property
    def tables(self) -> int:
        return self.table * (1 if getattr(self.config, "tie_word_embeddings", False) else 2)


class Job:
    def __init__(self, recipe: Recipe, course: Course, target: Outline, chat: Chat, source: PromptSource) -> None:
        self.recipe, self.course, self.target, self.chat, self.source = recipe, course, target, chat, source
        data = recipe.data
        self.stores = data.states == "stored" or (data.states == "auto" and hardware.device().type == "cpu")
        self._size_drafter()
        count = min(SAMPLED_PROMPTS, len(source.prompts))
        sample = [source.prompts[number].conversation for number in range(count)]
        replies = [[message for message in talk if message["role"] == "assistant"] for talk in sample]
        # Tokens in a conversation, on average.
        self.turns, self.prompt = max(1, fmean(map(len, replies))), self.mean_prompt(sample)
        self.given = max(1, fmean(map(self._length, replies))) if data.replies == "given" else None
        self.reply = self.mean_reply(USUAL_REPLY)

    def _length(self, messages: Messages) -> int:
        most = self.recipe.data.max_length
        text = "".join(str(m.get("content") or "") for m in messages)[: 8 * most]
        tokens = len(self.chat.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        return min(most, tokens + sum(len(m.get("ids", ())) for m in messages))

    def mean_prompt(self, talks: list[Messages]) -> float:
        asked = fmean(self._length([m for m in talk if m["role"] != "assistant"]) for talk in talks)
        return min(self.recipe.data.max_length, asked + len(self.chat.prompt([{"role": "user", "content": "?"}])))

    def _size_drafter(self) -> None:
        """Its trained and frozen weights, layers and taps, by what kind of thing the family is."""
        settings, target, width = self.recipe.drafter, self.target, self.target.width
        init, family = self.course.init, self.course.family
        self.frozen, self.taps = 0, len(settings.taps or "123")
        if family.writes:  # a language model
            model = Outline.of(TargetSettings(model=init.name)) if init else target
            self.layers = model.layers if init else settings.layers or max(1, model.layers // 4)
            self.trained = (model.size - model.tables) * self.layers // model.layers
            self.frozen, self.taps, width = model.tables, 0, model.width
        elif family.pretrained:  # one more layer of the target
            self.layers = self.taps = 1
            self.trained = (target.size - target.tables) // target.layers + 2 * width**2
        else:  # new layers: attention, an MLP of 8 H², and the taps' projection
            stated = init.config.get("num_hidden_layers") if init else settings.layers
            self.layers = stated or 1 + family.one_pass
            self.trained = int(width**2 * (self.layers * (10.7 if family.one_pass else 12.3) + self.taps))
        self.width = width
        self.muon = self.recipe.train.optimizer == "muon" or not (
            self.recipe.train.optimizer or init or family.pretrained
        )

    def mean_reply(self, usual: int) -> float:
        data = self.recipe.data
        cut = self.turns * mean_when_cut(usual, data.max_new_tokens)
        return self.given or max(1, min(cut, data.max_length - self.prompt))

    def tokens(self, reply: float, per_second: float) -> float:
        """Reply tokens in the corpus."""
        data, source = self.recipe.data, self.source
        passes = MOST_PASSES if data.tokens and self.recipe.sampling.temperature != 0 and not self.given else 1
        supply = (data.tokens or SELF_WRITTEN_TOKENS) if source.self_written else passes * len(source.prompts) * reply
        return min(supply, data.tokens or math.inf, 60 * data.minutes * per_second if data.minutes else math.inf)

    def disk(self, tokens: float, reply: float) -> dict[str, int]:
        """Bytes at their most, which is while a checkpoint replaces the last or once all is exported."""
        recipe, width = self.recipe, self.target.width
        positions = int(tokens * (1 + self.prompt / reply))
        checkpoint = self.trained * (12 if self.muon else 16)  # the weights, the best ones, and the moments
        kept = recipe.drafter.vocabulary
        rows = kept if isinstance(kept, int) else self.target.config.vocab_size // 8
        head = self.course.family.reducible * rows * width
        products = (self.trained + self.frozen + head) * (4 + 2 * len(recipe.export.engines)) + self._exported_target()
        return {
            "corpus": 5 * positions + self.stores * stored_bytes(positions, int(tokens), width, self.taps),
            "checkpoint": checkpoint,
            "drafter and exports": max(products, checkpoint),
        }

    def _exported_target(self) -> int:
        """Bytes of the copies of the target that exports hold."""
        export, target = self.recipe.export, self.target
        if layout(self.course.family.family).write_back:
            each = 2 if target.settings.quantize else QUANTISED.get(target.quantised or "", 2)
            return int(len(export.engines) * target.size * each)
        written = "llama.cpp" in export.engines and not (export.target_gguf or target.settings.adapter)
        if written and not gguf.obstacle(target.config.to_dict(), self.chat.tokenizer):
            return target.size * (2 if export.gguf == "f16" else 1)
        return 0

    def check_disk(self, output: Path, corpus: Path) -> None:
        """Refuses what cannot fit, were the replies short and a budget in minutes to yield nothing."""
        disk = self.disk(self.tokens(self.mean_reply(SHORT_REPLY), 0), self.reply)
        for_corpus = disk.pop("corpus") - _held(corpus, "tokens-*", "states*/*")
        for_output = sum(disk.values()) - _held(output, "checkpoint.pt", "drafter/*", "export/*/*")
        needs = Counter[int]()
        for folder, more in ((corpus, for_corpus), (output, for_output)):
            needs[device := existing(folder).stat().st_dev] += max(0, more)
            if needs[device] > (free := shutil.disk_usage(existing(folder)).free):
                hint = " `data.states=online` keeps no states on disk." if self.stores else ""
                raise DistillError(
                    f"This run needs about {in_units(needs[device])} more on the disk of {folder}, which has "
                    f"{in_units(free)} free. Choose another `output` or `data.corpus`, or a smaller corpus.{hint}"
                )


def mean_when_cut(mean: float, limit: int) -> float:
    """Of exponentially distributed lengths."""
    return mean * (1 - math.exp(-limit / mean))


def existing(folder: Path) -> Path:
    """The folder, or what exists of the way to it."""
    folder = folder.expanduser().resolve()
    return next(path for path in (folder, *folder.parents) if path.exists())


def in_units(size: float) -> str:
    power = min(4, max(2, int(math.log10(max(1, size))) // 3))
    return f"{size / 1000**power:,.1f} {'MGT'[power - 2]}B"


def _held(folder: Path, *patterns: str) -> int:
    total = 0
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        with suppress(FileNotFoundError):  # another run may be writing a shared corpus
            total += path.stat().st_size
    return total
