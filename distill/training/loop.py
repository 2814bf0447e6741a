"""The trainer: one loop for every family and objective."""

import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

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
from distill.objectives.chunk import Columns, Labels
from distill.objectives.formulas import default_temperature, parse
from distill.objectives.fused import Objective
from distill.sampling import Chance, Sampler
from distill.settings import DecodingSettings, LossSettings, TrainSettings
from distill.target.loading import Target
from distill.training.checkpoint import Checkpoints, Progress
from distill.training.optimizer import Optimizer, schedule
from distill.training.vocabulary import shortlist

DEFAULT_EPOCHS = 3
ALPHA_MEMORY = 0.9  # of the running mean of the acceptance rate
MICRO_TOKENS = {"cpu": 1024, "cuda": 8192}
LOG_STEPS = 10
SAVE_SECONDS = 600


@dataclass
class Lesson:
    """What a drafter learns from."""

    target: Target
    sampler: Sampler
    training: Sequence[Example]
    validation: Sequence[Example]
    source: StateSource
    mass: Tensor  # [V] how often the target says each token


class Student(nn.Module):
    """The drafter and its loss in one forward pass, which is what distributed wrappers need."""

    def __init__(self, drafter: Drafter, objective: Objective, depth: int) -> None:
        super().__init__()
        self.drafter, self.objective, self.depth = drafter, objective, depth

    def forward(self, batch: Batch, anchors: Tensor, columns: Columns) -> tuple[Tensor, Tensor, Tensor]:
        """The loss summed over the anchors; by depth, the sum of the rows' acceptance rates and their number."""
        rows = self.drafter.rows(batch.tokens, batch.states.taps, anchors, self.depth)
        labels = Labels.of(batch.tokens, batch.trained, batch.states.final, anchors, self.depth)
        loss, alpha = self.objective(rows, labels, columns)
        return loss, (alpha * labels.valid).sum(0), labels.valid.sum(0)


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
        self.shortlist = max(2048, len(target.head) // 16) if loss.shortlist is None else loss.shortlist
        self.head = drafter.head.to(target.dtype)
        corpus_tokens = sum(int(example.trained.sum()) for example in lesson.training)
        self.batch_tokens = settings.batch_tokens or min(65_536, max(1024, 2 * math.isqrt(corpus_tokens)))
        self.micro_tokens = settings.micro_tokens or MICRO_TOKENS[target.device.type]
        name = settings.optimizer or ("adamw" if drafter.pretrained else "muon")
        self.peak_rate = settings.learning_rate or default_rate(name, drafter)
        # Device and precision follow the target, whatever the launcher's config says: float16 would lose gradients.
        self.accelerator = Accelerator(device_placement=False, mixed_precision="no")
        self.student, self.optimizer = self.accelerator.prepare(
            Student(drafter, self.objective, self.depth),
            Optimizer(drafter, name, self.peak_rate, settings.weight_decay, target.dtype),
        )
        self.state = Progress()
        self._order: tuple[int, list[int]] = -1, []

    def run(self, checkpoints: Checkpoints, began: float | None = None) -> None:
        """Trains until the budget is spent, then leaves the best validated weights in the drafter."""
        state = self.state = checkpoints.restore(self.drafter, self.optimizer, self.objective)
        began = (began or time.monotonic()) - state.seconds
        if not state.best_weights:
            self._validate()
            state.setup_seconds = time.monotonic() - began
        state.seconds = saved = time.monotonic() - began
        if self.settings.minutes and not state.step and self.done >= 1:
            raise DistillError(f"Setting up took {state.seconds:.0f} s, all of the budget. Raise `train.minutes`.")
        with progress("Training", self.done) as update:
            while (before := self.done) < 1:
                record = self.step(self._next_examples())
                state.seconds = time.monotonic() - began
                marks = self.settings.validations
                due = math.floor(self.done * marks) > math.floor(before * marks)
                if due or state.step % LOG_STEPS == 0:
                    state.metrics.append(self._stamp() | record)
                if due:
                    self._validate()
                    state.seconds = time.monotonic() - began
                checkpoints.log(state.metrics)
                overdue = state.seconds - saved > SAVE_SECONDS
                if (overdue or state.step % self.settings.save_steps == 0) and self.done < 1:
                    saved = state.seconds
                    checkpoints.save(self.drafter, self.optimizer, self.objective, state)
                update(self.done, f"loss {record['loss']:.3f}, best accepted length {state.best_length:.3f}")
        if state.validated_step < state.step:  # a budget in minutes can run out during a validation or a save
            self._validate()
        checkpoints.save(self.drafter, self.optimizer, self.objective, state)
        self.drafter.load_state_dict(state.best_weights, strict=False)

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
        loss, alpha, rows = (torch.zeros(size, device=target.device) for size in ((), self.depth, self.depth))
        online = OnlineStates(target, self.drafter.taps)
        for group, source in ((range(own), online), (range(own, len(examples)), self.lesson.source)):
            usable = [index for index in group if len(anchors[index])]
            for members in micro_batches([examples[index] for index in usable], self.micro_tokens):
                batch = Batch.of([examples[usable[i]] for i in members], source)
                with target.autocast():
                    part = self.student(batch, batch.mark([anchors[usable[i]] for i in members]), columns)
                self.accelerator.backward(part[0] / total)
                loss, alpha, rows = loss + part[0].detach() / total, alpha + part[1], rows + part[2]
        norm = self.accelerator.clip_grad_norm_(self.student.parameters(), 1.0)
        if not math.isfinite(loss + norm):
            raise DistillError(f"The loss is not finite at step {state.step + 1}. Lower `train.learning_rate`.")
        rate = self.peak_rate * schedule(self.done)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        alpha = (alpha / rows.clamp(min=1)).cpu()
        self.objective.mean_alpha = alpha.lerp(self.objective.mean_alpha, ALPHA_MEMORY if state.step else 0.0)
        tokens = sum(int(example.trained.sum()) for example in examples)
        state.step, state.tokens = state.step + 1, state.tokens + tokens
        speed = tokens / (time.monotonic() - began)
        return {"loss": float(loss), "alpha": alpha.tolist(), "learning_rate": rate, "tokens_per_second": speed}

    def replay(self, drafter: Drafter) -> dict[str, Any]:
        lesson = self.lesson
        examples = lesson.validation[: self.settings.validation_examples]
        return summarise(replay(drafter, lesson.target, examples, lesson.source, lesson.sampler, self.decoding))

    def accepted_length(self, drafter: Drafter) -> float:
        return self.replay(drafter)["accepted_length"]

    def _validate(self) -> None:
        state, result = self.state, self.replay(self.drafter)
        state.validated_step = state.step
        state.metrics.append(self._stamp() | {key: result[key] for key in ("accepted_length", "acceptance_by_depth")})
        say(f"Step {state.step:,}: accepted length {result['accepted_length']:.3f} on the validation split.")
        if result["accepted_length"] >= state.best_length:
            state.best_length = result["accepted_length"]
            state.best_weights = {name: x.to("cpu", copy=True) for name, x in self.drafter.learned().items()}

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
        replies = decoder.generate([e.prompt for e in examples], [int(e.trained.sum()) for e in examples], chance)
        return [Example.of(reply.prompt, reply.tokens) for reply in replies]


def default_rate(optimizer: str, drafter: Drafter) -> float:
    """Measured at a width of 576; wider layers take proportionally smaller steps."""
    rate = 1e-4 if drafter.pretrained else {"muon": 3e-3, "adamw": 1e-3}[optimizer]
    return rate * min(1.0, 576 / drafter.head.weight.shape[1])
