"""The stages of a run, in order: generate, train, evaluate, export. Each resumes where it stopped."""

import ctypes
import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from distill import ranks
from distill.console import say
from distill.corpus.generate import Generation
from distill.corpus.prompts import PromptSource
from distill.corpus.states import OnlineStates, StateSource, StoredStates
from distill.corpus.store import Examples, split
from distill.decoding.loop import Decoder
from distill.drafters import DEFAULT_FAMILY, family_class
from distill.errors import DistillError
from distill.evaluation.live import first_turns
from distill.evaluation.page import write_report
from distill.evaluation.report import build_report, conditions, versions
from distill.evaluation.suites import load_suite, some
from distill.evaluation.tables import read_report
from distill.files import digest
from distill.formats.checkpoint import Stored, save_drafter
from distill.formats.export import check_engine, check_export, export
from distill.hardware import describe
from distill.objectives.formulas import parse
from distill.output import Output, locked
from distill.planning.job import Job, Outline
from distill.recipe import BUDGETS, Recipe, load_recipe
from distill.target.loading import load_target
from distill.training.checkpoint import Checkpoints
from distill.training.launch import launched
from distill.training.loop import Lesson, Trainer
from distill.training.tracking import Tracker
from distill.training.vocabulary import choose_served, draw_sample, token_mass


def run(recipe: str | Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Runs all stages of a recipe, a file or a bundled name, and returns the report."""
    with opened(load_recipe(recipe, overrides)) as stages:
        return stages.all()


@contextmanager
def opened(recipe: Recipe) -> Iterator["Run"]:
    """Checks all that can be checked, then holds the output folder."""
    with launched():
        stages = Run(recipe)
        output = stages.output
        if not output.state.get("trained"):
            ranks.first(lambda: stages.job.check_disk(output.folder, output.corpus))
        with locked(output.folder):
            output.read()  # again: another process may have held it until now
            output.write_recipe(sampling=asdict(stages.sampler), versions=versions())
            with stages.tracker.session(output.folder, output.state["id"], recipe.model_dump()):
                yield stages


class Run:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.output = recipe, Output(recipe)
        self.drafter_folder = self.output.folder / "drafter"
        self.tracker = Tracker(recipe.train.wandb)
        whole = load_suite(recipe.eval.model_copy(update={"limit": None}))
        self.suite = some(whole, recipe.eval.limit or len(whole))
        prompts = PromptSource(recipe.data, whole, self.suite)
        init = Stored(recipe.drafter.init) if recipe.drafter.init else None
        self.family = family_class(init.family if init else recipe.drafter.family or DEFAULT_FAMILY)
        self._check_family(init)

        self.target = target = load_target(recipe.target, layers=False)
        self.sampler = target.sampler(recipe.sampling)
        say(f"Loaded {target.name} in {str(target.dtype).removeprefix('torch.')} on {describe(target.device)}.")
        serving = self.sampler.temperature
        if "bv" in parse(recipe.loss.name) and (serving == 0 or recipe.loss.temperature not in (None, serving)):
            raise DistillError("`bv` needs a `sampling.temperature` above 0, and no other `loss.temperature`.")
        if recipe.decoding.tree_nodes and target.tier != "batched":
            raise DistillError("This target's cache cannot verify trees: remove `decoding.tree_nodes`.")
        first_turns(target, self.suite)
        self.start = init.load(target) if init else None
        self.taps = self.start.taps if self.start else self.family.choose_taps(target, recipe.drafter)
        check_export(recipe.export, self.family.family, self.taps, target, self.start)
        self.depth = recipe.train.depth or recipe.decoding.draft_tokens
        if self.start and self.depth > self.start.max_depth:
            raise DistillError(f"`drafter.init` proposes at most {self.start.max_depth} tokens, not {self.depth}.")
        self.job = Job(recipe, Outline.of(target.settings), target.chat, prompts, target.device.type == "cpu")
        self.stores = self.job.stores
        self.generation = Generation(self.output.corpus, target, prompts, self.sampler, recipe.data, recipe.seed)
        self.output.require(self.generation.corpus.identity)

    def all(self) -> dict[str, Any]:
        self.train()
        _give_back_memory()
        report = self.evaluate()
        self.tracker.report(report)
        self.export()
        return report

    def export(self) -> None:
        for engine in self.recipe.export.to:
            folder = self.output.folder / "export" / engine
            serving = ranks.first(
                partial(export, str(self.drafter_folder), engine, folder, self.target, self.recipe.export)
            )
            say(f"Exported for {engine}. Serve it with:\n  {serving}")

    def generate(self) -> tuple[Examples, StateSource]:
        folder = self.output.corpus
        with nullcontext() if folder.resolve() == self.output.folder.resolve() else locked(folder, wait=True):
            examples = self.generation.run(self.taps if self.stores else None)
            if not self.stores:
                return examples, OnlineStates(self.target, self.taps)
            stored = StoredStates(folder, self.target, self.taps)
            stored.complete(examples)
            return examples, stored

    def train(self) -> None:
        recipe, target, output = self.recipe, self.target, self.output
        budget = recipe.train.model_dump(include=set(BUDGETS["train"]))
        if self.drafter_folder.exists():
            if output.state.get("trained") == budget:
                say(f"The drafter in {self.drafter_folder} is trained already.")
                return
            if not Checkpoints(output.folder).path.exists():
                raise DistillError(f"{output.folder} has no checkpoint to go on from. Choose another `output`.")
        examples, source = self.generate()
        if self.stores:
            target.unload()
        _give_back_memory()
        examples = examples[: output.state.get("examples")]  # a shared corpus may have grown since
        output.note(examples=len(examples), trained=None, evaluated=None)

        began = time.monotonic()
        torch.manual_seed(recipe.seed)
        training, validation = split(examples, recipe.data.validation)
        mass = ranks.gather(token_mass(target, training, source).cpu())[0].to(target.device)
        sample = cache(lambda: draw_sample(training, source, mass))
        drafter = self.start or self.family.create(target, recipe.drafter, self.depth, sample)
        if self.start:
            drafter.adapt(sample)
        sample.cache_clear()
        size = recipe.drafter.vocabulary if drafter.vocabulary is None else "full"  # a warm start keeps its own

        def reduce(size: int | str) -> None:
            if isinstance(size, int) and size < len(drafter.head):
                drafter.restrict(mass.topk(size).indices)

        if recipe.loss.shortlist == 0:
            reduce(size)
        lesson = Lesson(target, self.sampler, training, validation, source, mass)
        trainer = Trainer(drafter, lesson, recipe.train, recipe.loss, recipe.decoding, recipe.seed)
        trainer.run(Checkpoints(output.folder, self.tracker.log), began)
        if size == "auto" and drafter.reducible and not drafter.one_pass and not self.start:
            size = choose_served(drafter, target, mass, recipe.decoding.draft_tokens, trainer.accepted_length)
        reduce(size)
        ranks.first(lambda: save_drafter(drafter, target, self.sampler, recipe.decoding, self.drafter_folder))
        output.note(trained=budget, replayed=trainer.replay(drafter))
        say(f"Saved the best drafter in {self.drafter_folder}.")

    def evaluate(self) -> dict[str, Any]:
        recipe, target, path = self.recipe, self.target, self.output.folder / "report.json"
        asked = digest(
            recipe.eval.model_dump(),
            recipe.decoding.model_dump(),
            [repr(prompt) for prompt in self.suite],
            str(target.dtype),
        )
        name = str(self.drafter_folder)

        def written() -> int | None:
            return ranks.first(lambda: digest(asked, path.read_text(encoding="utf-8")) if path.exists() else None)

        if (found := written()) and found == self.output.state.get("evaluated"):
            report = ranks.first(lambda: read_report(path))
            if ranks.first(path.with_suffix(".html").exists):
                return report
        elif target.tier == "forward" and (replayed := self.output.state.get("replayed")):
            say("This target's cache cannot be rewound, so the report is the replay of the validation split.")
            plain = Decoder(target, self.sampler, target.stop_tokens, None, recipe.decoding)
            about = conditions(name, plain, target, recipe.eval, [], recipe.seed)
            suite = {"suite": "validation split", "suite_digest": f"{digest(self.output.identity):x}"}
            report = replayed | about | suite | {"method": "replay", "speedup": None}
        else:
            drafter = Stored(name).load(target).freeze(target.dtype)
            decoder = Decoder(target, self.sampler, target.stop_tokens, drafter, recipe.decoding)
            report = build_report(name, decoder, target, recipe.eval, recipe.seed)
        report = ranks.first(lambda: write_report(report, self.output.folder, run=self.output.folder))
        self.output.note(evaluated=written())
        return report

    def _check_family(self, init: Stored | None) -> None:
        recipe, family = self.recipe, self.family.family
        if recipe.drafter.family not in (None, family):
            raise DistillError(f"`drafter.init` is a drafter of the family {family}, not {recipe.drafter.family}.")
        if recipe.train.on_policy and not self.family.writes:
            raise DistillError(f"`train.on_policy` needs a drafter that can write alone, which {family} cannot.")
        if self.family.one_pass and 0 < (recipe.train.depth or 0) < recipe.decoding.draft_tokens:
            raise DistillError(f"For {family}, `train.depth` must be at least `decoding.draft_tokens`.")
        reduced = isinstance(recipe.drafter.vocabulary, int)
        if reduced and not self.family.reducible:
            raise DistillError(f"Engines run {family} drafters on the whole vocabulary: remove `drafter.vocabulary`.")
        if init and init.reduced and recipe.drafter.vocabulary != "auto":
            raise DistillError("`drafter.init` keeps its own vocabulary: remove `drafter.vocabulary`.")
        for engine in recipe.export.to:
            check_engine(engine, family, reduced or bool(init and init.reduced))


def _give_back_memory() -> None:
    """Between stages. glibc keeps what the last one freed, in pieces that the next cannot use."""
    gc.collect()
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
