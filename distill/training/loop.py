"""The trainer: one loop for every family and objective."""

import math
import random
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from distill import ranks
from distill.console import progress, say
from distill.corpus.batches import Batch, micro_batches, possible_anchors
from distill.corpus.states import OnlineStates, StateSource
from distill.corpus.store import Example
from distill.decoding.loop import Decoder
from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.evaluation.counters import summarise
from distill.evaluation.replay import replay
from distill.files import digest
from distill.hardware import peak_memory
from distill.objectives.chunk import Columns
from distill.objectives.formulas import default_temperature, parse
from distill.objectives.fused import Objective
from distill.sampling import Chance, Sampler
from distill.settings import DecodingSettings, LossSettings, TrainSettings
from distill.target.loading import Target
from distill.training.checkpoint import INTACT, Checkpoints, Progress
from distill.training.launch import deferred_termination
from distill.training.memory import kept_pages
from distill.training.optimizer import Rule, schedule
from distill.training.parallel import Replicated, Student, spread
from distill.training.vocabulary import shortlist

DEFAULT_EPOCHS = 3
ALPHA_MEMORY = 0.9  # of the running mean of the acceptance rate
MICRO_TOKENS = {"cpu": 1024, "cuda": 8192}
LOG_STEPS = 10
SAVE_SECONDS = 600
VALIDATING = 0.05  # the most of a budget in minutes that validations between the first and the last may take


@dataclass
class Lesson:
    """What a drafter learns from."""

    target: Target
    sampler: Sampler
    training: Sequence[Example]
    validation: Sequence[Example]
    source: StateSource
    mass: Tensor  # [V] how often the target says each token


class Trainer:
    def __init__(
        self,
        drafter: Drafter,
        lesson: Lesson,
        settings: TrainSettings,
        loss: LossSettings,
        decoding: DecodingSettings,
        seed: int,
    ) -> None:
        self.drafter, self.lesson, self.settings, self.decoding, self.seed = drafter, lesson, settings, decoding, seed
        target, sampler = lesson.target, lesson.sampler
        self.depth = settings.depth or decoding.draft_tokens
        terms = parse(loss.name)
        self.objective = Objective(
            terms,
            replace(sampler, temperature=loss.temperature or default_temperature(terms, sampler.temperature)),
            loss.depth_weights or drafter.depth_decay,
            decoding.drafts if sampler.temperature else "argmax",
            torch.zeros(self.depth),
        )
        self.shortlist = default_shortlist(loss, len(target.head))
        self.head = drafter.head.to(target.dtype)
        corpus_tokens = sum(int(example.trained.sum()) for example in lesson.training)
        self.batch_tokens = settings.batch_tokens or default_batch(corpus_tokens)
        self.micro_tokens = settings.micro_tokens or MICRO_TOKENS[target.device.type]
        self.optimizer = settings.optimizer or ("adamw" if drafter.pretrained else "muon")
        self.peak_rate = settings.learning_rate or default_rate(self.optimizer, drafter)
        self.student = Student(drafter, self.objective, self.depth, target)
        self.state = Progress()
        self._affordable = 0.0  # the second of the run from which there is time for another validation
        self._order: tuple[int, list[int]] = -1, []

    @cached_property
    def parallel(self) -> Replicated:
        """Made on first use, so that a checkpoint's weights are loaded whole and only then sharded."""
        return spread(self.student, Rule(self.optimizer, self.settings.weight_decay, self.lesson.target.dtype))

    def run(self, checkpoints: Checkpoints, began: float | None = None) -> None:
        """Trains until the budget is spent, then leaves the best validated weights in the drafter."""
        state, moments = checkpoints.restore(self.drafter, self.objective)
        self.state, self.parallel.optimizer.resumed = state, moments
        began = (began or time.monotonic()) - state.seconds

        def tick() -> bool:
            """All processes go by the clock of the first, and stop if any was told to."""
            clocks, told = zip(*ranks.gather((time.monotonic() - began, terminated.is_set())), strict=True)
            state.seconds = clocks[0]
            return any(told)

        def save() -> float:
            checkpoints.save(self.parallel.weights(), self.parallel.optimizer.whole_state(), self.objective, state)
            return state.seconds

        with deferred_termination() as terminated, kept_pages():
            if fresh := not state.best_weights:
                self._validate()
            stop, saved = tick(), state.seconds
            state.setup_seconds = state.seconds if fresh else state.setup_seconds
            if self.settings.minutes and not state.step and self.done >= 1:
                raise DistillError(f"Setting up took {state.seconds:.0f} s, all of the budget. Raise `train.minutes`.")
            with progress("Training", self.done) as update:
                while (before := self.done) < 1 and not stop:
                    record = self.step(self._next_examples())
                    stop, marks = tick(), self.settings.validations
                    due = math.floor(self.done * marks) > math.floor(before * marks)
                    if due or state.step % LOG_STEPS == 0:
                        state.metrics.append(self._stamp() | record | {"memory": peak_memory(self.head.weight.device)})
                    if due and not (self.settings.minutes and state.seconds < self._affordable):
                        self._validate()
                        stop = tick()
                    checkpoints.log(state.metrics)
                    overdue = state.seconds - saved > SAVE_SECONDS
                    if (overdue or state.step % self.settings.save_steps == 0) and self.done < 1 and not stop:
                        saved = save()
                    update(self.done, f"loss {record['loss']:.3f}, best accepted length {state.best_length:.3f}")
            if self.done >= 1 and state.validated_step < state.step:  # under `minutes` it may have been put off
                self._validate()
            save()
            if tick():
                say(f"Stopped at step {state.step:,}, which is saved. The same command goes on from there.")
                raise SystemExit(128 + signal.SIGTERM)
        self.parallel.release(state.best_weights)
        del self.parallel

    @property
    def done(self) -> float:
        """The share of the budget that is spent."""
        settings, state = self.settings, self.state
        if settings.steps is not None:
            return state.step / settings.steps if settings.steps else 1.0
        if settings.minutes:
            available = 60 * settings.minutes - state.setup_seconds
            return (state.seconds - state.setup_seconds) / available if available > 0 else 1.0
        return state.examples / len(self.lesson.training) / (settings.epochs or DEFAULT_EPOCHS)

    def step(self, examples: list[Example]) -> dict[str, Any]:
        state, target, began = self.state, self.lesson.target, time.monotonic()
        generator = torch.Generator().manual_seed(digest(self.seed, "step", state.step))
        own = int(self.settings.on_policy * len(examples) + torch.rand((), generator=generator))
        examples = self._rewrite(examples[:own]) + examples[own:]
        anchors = [self.drafter.choose_anchors(possible_anchors(e), self.depth, generator) for e in examples]
        total = max(1, sum(map(len, anchors)))  # of the whole step, so that splitting it changes nothing
        columns = self._columns(examples, generator)
        self.objective.progress = self.done
        sums = torch.zeros(1 + 2 * self.depth, device=target.device)
        for batch, marks, counts, last in self._passes(examples, anchors, own):
            part = self.parallel.backward((batch, marks, columns), counts / total, last)
            sums += counts * torch.cat([part[0].detach()[None] / total, *part[1:]])
        rate = self.peak_rate * schedule(self.done)
        finite = not any(map(len, anchors)) or self.parallel.step(rate)
        loss, alpha, rows = torch.stack(ranks.gather(sums.cpu())).sum(0).split([1, self.depth, self.depth])
        if not (finite and loss.isfinite()):
            raise DistillError(
                f"The loss is not finite at step {state.step + 1}. {INTACT} "
                "Lower `train.learning_rate` in another `output`, with `data.corpus` naming this run's corpus."
            )
        alpha = alpha / rows.clamp(min=1)
        self.objective.mean_alpha = alpha.lerp(self.objective.mean_alpha, ALPHA_MEMORY if state.step else 0.0)
        tokens = sum(int(example.trained.sum()) for example in examples)
        state.step, state.tokens = state.step + 1, state.tokens + tokens
        speed = tokens / (time.monotonic() - began)
        return {"loss": float(loss), "alpha": alpha.tolist(), "learning_rate": rate, "tokens_per_second": speed}

    def _passes(
        self, examples: list[Example], anchors: list[Tensor], own: int
    ) -> Iterator[tuple[Batch, Tensor, bool, bool]]:
        """This process's micro-batches, their anchors, whether each counts, and whether it is the last.

        Every process makes as many passes as the busiest, since each pass talks to the others. One that has run out
        goes through the shortest example for nothing. The first `own` examples have no stored states.
        """
        lesson, size = self.lesson, ranks.size()
        usable = sorted((i for i in range(len(examples)) if len(anchors[i])), key=lambda i: -len(examples[i]))
        shares: list[list[list[int]]] = [[] for _ in range(size)]
        for rank, share in enumerate(shares):
            for written in (True, False):
                mine = [i for i in usable[rank::size] if (i < own) == written]
                share += [[mine[j] for j in js] for js in micro_batches([examples[i] for i in mine], self.micro_tokens)]
        online, turns = OnlineStates(lesson.target, self.drafter.taps), max(map(len, shares))
        for turn in range(turns):
            counts = turn < len(shares[ranks.rank()])
            members = shares[ranks.rank()][turn] if counts else usable[-1:]
            batch = Batch.of([examples[i] for i in members], online if members[0] < own else lesson.source)
            yield batch, batch.mark([anchors[i] for i in members]), counts, turn == turns - 1

    def replay(self, drafter: Drafter) -> dict[str, Any]:
        lesson = self.lesson
        examples = lesson.validation[: self.settings.validation_examples]
        return summarise(replay(drafter, lesson.target, examples, lesson.source, lesson.sampler, self.decoding))

    def accepted_length(self, drafter: Drafter) -> float:
        return self.replay(drafter)["accepted_length"]

    def _validate(self) -> None:
        began = time.monotonic()
        with self.parallel.whole():
            state, result = self.state, ranks.gather(self.replay(self.drafter))[0]
        state.validated_step = state.step
        self._affordable = state.seconds + ranks.gather(time.monotonic() - began)[0] / VALIDATING
        state.metrics.append(self._stamp() | {key: result[key] for key in ("accepted_length", "acceptance_by_depth")})
        say(f"Step {state.step:,}: accepted length {result['accepted_length']:.3f} on the validation split.")
        if result["accepted_length"] >= state.best_length:
            state.best_length = result["accepted_length"]
            state.best_weights = self.parallel.weights()

    def _stamp(self) -> dict[str, Any]:
        return {"step": self.state.step, "tokens": self.state.tokens, "seconds": round(self.state.seconds, 2)}

    def _next_examples(self) -> list[Example]:
        """The next `batch_tokens` of a sequence that is shuffled anew in each epoch."""
        training, tokens = self.lesson.training, 0
        examples: list[Example] = []
        while tokens < self.batch_tokens and len(examples) < len(training):
            epoch, place = divmod(self.state.examples, len(training))
            if epoch != self._order[0]:
                self._order = epoch, random.Random(digest(self.seed, epoch)).sample(range(len(training)), len(training))
            examples.append(training[self._order[1][place]])
            tokens += int(examples[-1].trained.sum())
            self.state.examples += 1
        return examples

    def _columns(self, examples: list[Example], generator: torch.Generator) -> Columns:
        teacher = self.lesson.target.head
        if self.drafter.vocabulary is not None or not self.shortlist:
            return Columns(self.head, teacher, self.drafter.vocabulary)
        present = torch.cat([example.tokens for example in examples])
        columns = shortlist(self.head, teacher, self.lesson.mass, self.shortlist, present, generator)
        # Where a sampler cuts depends on every token, so the teacher must see them all.
        return replace(columns, teacher=teacher) if self.lesson.sampler.truncates else columns

    def _rewrite(self, examples: list[Example]) -> list[Example]:
        """The same prompts with the drafter's own replies, no longer than the target's."""
        if not examples:
            return []
        writer, target = self.drafter.writer(), self.lesson.target
        decoder = Decoder(writer, self.lesson.sampler, target.stop_tokens, batch_size=len(examples))
        chance = Chance(digest(self.seed, "on-policy", self.state.step), target.device)
        prompts, limits = [e.prompt for e in examples], [int(e.trained.sum()) for e in examples]
        with self.parallel.whole():
            replies = ranks.first(lambda: [reply.tokens for reply in decoder.generate(prompts, limits, chance)])
        return [Example.of(prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]


def default_batch(corpus_tokens: int) -> int:
    return min(65_536, max(1024, 2 * math.isqrt(corpus_tokens)))


def default_shortlist(loss: LossSettings, vocabulary: int) -> int:
    return max(2048, vocabulary // 16) if loss.shortlist is None else loss.shortlist


def default_rate(optimizer: str, drafter: Drafter) -> float:
    """Measured at a width of 576; wider layers take proportionally smaller steps."""
    rate = 1e-4 if drafter.pretrained else {"muon": 3e-3, "adamw": 1e-3}[optimizer]
    return rate * min(1.0, 576 / drafter.head.weight.shape[1])
