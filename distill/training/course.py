"""From a corpus to the drafter that is served: its start, its training, and its vocabulary."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from distill import ranks
from distill.corpus.states import StateSource
from distill.corpus.store import Example
from distill.drafters import DEFAULT_FAMILY, family_class
from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.formats.checkpoint import Stored
from distill.objectives.formulas import parse
from distill.sampling import Sampler
from distill.settings import DecodingSettings, DrafterSettings, LossSettings, TrainSettings
from distill.target.loading import Target
from distill.training.checkpoint import Checkpoints
from distill.training.loop import Lesson, Trainer
from distill.training.vocabulary import choose_served, draw_sample, token_mass


class Course:
    def __init__(
        self, drafter: DrafterSettings, train: TrainSettings, loss: LossSettings, decoding: DecodingSettings, seed: int
    ) -> None:
        """Refuses what the family cannot do. It reads no weights."""
        self.drafter, self.train, self.loss, self.decoding, self.seed = drafter, train, loss, decoding, seed
        self.init = init = Stored(drafter.init) if drafter.init else None
        name = init.family if init else drafter.family or DEFAULT_FAMILY
        self.family, self.depth = family_class(name), train.depth or decoding.draft_tokens
        self.reduced = isinstance(drafter.vocabulary, int) or bool(init and init.reduced)
        if drafter.family not in (None, name):
            raise DistillError(f"`drafter.init` is a drafter of the family {name}, not {drafter.family}.")
        if train.on_policy and not self.family.writes:
            raise DistillError(f"`train.on_policy` needs a drafter that can write alone, which {name} cannot.")
        if self.family.one_pass and self.depth < decoding.draft_tokens:
            raise DistillError(f"For {name}, `train.depth` must be at least `decoding.draft_tokens`.")
        if self.reduced and not self.family.reducible:
            raise DistillError(f"Engines run {name} drafters on the whole vocabulary: remove `drafter.vocabulary`.")
        if init and init.reduced and drafter.vocabulary != "auto":
            raise DistillError("`drafter.init` keeps its own vocabulary: remove `drafter.vocabulary`.")

    def meet(self, target: Target, sampler: Sampler) -> None:
        """Refuses what does not fit this target, loads a warm start, and settles the taps."""
        serving = sampler.temperature
        if "bv" in parse(self.loss.name) and (serving == 0 or self.loss.temperature not in (None, serving)):
            raise DistillError("`bv` needs a `sampling.temperature` above 0, and no other `loss.temperature`.")
        self.target, self.sampler = target, sampler
        self.start = self.init.load(target) if self.init else None
        self.taps = self.start.taps if self.start else self.family.choose_taps(target, self.drafter)
        if self.start and self.depth > self.start.max_depth:
            raise DistillError(f"`drafter.init` proposes at most {self.start.max_depth} tokens, not {self.depth}.")

    def run(
        self, training: Sequence[Example], validation: Sequence[Example], source: StateSource, checkpoints: Checkpoints
    ) -> tuple[Drafter, dict[str, Any]]:
        """The best drafter, and its replay of the validation split."""
        target, began = self.target, time.monotonic()
        torch.manual_seed(self.seed)
        mass = ranks.gather(token_mass(target, training, source).cpu())[0].to(target.device)
        sample = cache(lambda: draw_sample(training, source, mass))
        drafter = self.start or self.family.create(target, self.drafter, self.depth, sample)
        if self.start:
            drafter.adapt(sample)
        sample.cache_clear()
        size = self.drafter.vocabulary if drafter.vocabulary is None else "full"  # a warm start keeps its own

        def reduce(size: int | str) -> None:
            if isinstance(size, int) and size < len(drafter.head):
                drafter.restrict(mass.topk(size).indices)

        if self.loss.shortlist == 0:
            reduce(size)
        lesson = Lesson(target, self.sampler, training, validation, source, mass)
        trainer = Trainer(drafter, lesson, self.train, self.loss, self.decoding, self.seed)
        trainer.run(checkpoints, began)
        if size == "auto" and drafter.reducible and not drafter.one_pass and not self.start:
            size = choose_served(drafter, target, mass, self.decoding.draft_tokens, trainer.accepted_length)
        reduce(size)
        return drafter, trainer.replay(drafter)
