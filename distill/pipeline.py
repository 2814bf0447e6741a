"""The stages of a run, in order: generate, train, evaluate, export. Each resumes where it stopped."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from distill import ranks
from distill.console import say
from distill.corpus.generate import Generation
from distill.corpus.prompts import PromptSource
from distill.corpus.states import OnlineStates, StateSource, StoredStates
from distill.corpus.store import Examples, split
from distill.decoding.loop import Decoder
from distill.errors import DistillError
from distill.evaluation.live import first_turns
from distill.evaluation.page import read_report, write_report
from distill.evaluation.report import build_report, conditions, versions
from distill.evaluation.suites import load_suite, some
from distill.files import digest
from distill.formats.checkpoint import Stored, save_drafter
from distill.formats.export import check_engine, check_export, export
from distill.hardware import describe
from distill.output import Output, locked
from distill.planning.job import Job, Outline
from distill.recipe import BUDGETS, Recipe, load_recipe
from distill.target.ends import fingerprint
from distill.target.loading import load_target
from distill.training.checkpoint import Checkpoints
from distill.training.course import Course
from distill.training.launch import launched
from distill.training.memory import give_back_memory
from distill.training.tracking import Tracker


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
        """The checks that need no model come first."""
        self.recipe, self.output = recipe, Output(recipe)
        self.drafter_folder = self.output.folder / "drafter"
        self.tracker = Tracker(recipe.train.wandb)
        whole = load_suite(recipe.eval.model_copy(update={"limit": None}))
        self.suite = some(whole, recipe.eval.limit or len(whole))
        prompts = PromptSource(recipe.data, whole, self.suite)
        self.course = course = Course(recipe.drafter, recipe.train, recipe.loss, recipe.decoding, recipe.seed)
        for engine in recipe.export.to or ():
            check_engine(engine, course.family.family, course.reduced)

        self.target = target = load_target(recipe.target, layers=False)
        self.sampler = target.sampler(recipe.sampling)
        say(f"Loaded {target.name} in {str(target.dtype).removeprefix('torch.')} on {describe(target.device)}.")
        if recipe.decoding.tree_nodes and target.tier != "batched":
            raise DistillError("This target's cache cannot verify trees: remove `decoding.tree_nodes`.")
        first_turns(target, self.suite)
        course.meet(target, self.sampler)
        self.start, self.taps = course.start, course.taps
        self.engines = check_export(recipe.export, course.family.family, self.taps, target, self.start, course.reduced)
        self.job = Job(recipe, course, Outline.of(target.settings), target.chat, prompts)
        self.generation = Generation(self.output.corpus, target, prompts, self.sampler, recipe.data, recipe.seed)
        self.output.require(self.generation.corpus.identity)
        if self.start:  # another run may have written a new drafter under the same name
            self.output.require({"the weights of `drafter.init`": fingerprint(self.start)})

    def all(self) -> dict[str, Any]:
        self.train()
        give_back_memory()
        report = self.evaluate()
        self.tracker.report(report)
        self.export()
        return report

    def generate(self) -> tuple[Examples, StateSource]:
        folder = self.output.corpus
        with nullcontext() if folder.resolve() == self.output.folder.resolve() else locked(folder, wait=True):
            examples = self.generation.run(self.taps if self.job.stores else None)
            if not self.job.stores:
                return examples, OnlineStates(self.target, self.taps)
            stored = StoredStates(folder, self.target, self.taps)
            stored.complete(examples)
            return examples, stored

    def train(self) -> None:
        recipe, target, output = self.recipe, self.target, self.output
        budget = recipe.train.model_dump(include=set(BUDGETS["train"]))
        checkpoints = Checkpoints(output.folder, self.tracker.log)
        if self.drafter_folder.exists():
            if output.state.get("trained") == budget:
                say(f"The drafter in {self.drafter_folder} is trained already.")
                return
            if not checkpoints.path.exists():
                raise DistillError(f"{output.folder} has no checkpoint to go on from. Choose another `output`.")
        examples, source = self.generate()
        if self.job.stores:
            target.unload()
        give_back_memory()
        examples = examples[: output.state.get("examples")]  # a shared corpus may have grown since
        output.note(examples=len(examples), trained=None, evaluated=None)
        drafter, replayed = self.course.run(*split(examples, recipe.data.validation), source, checkpoints)
        ranks.first(lambda: save_drafter(drafter, target, self.sampler, recipe.decoding, self.drafter_folder))
        output.note(trained=budget, replayed=replayed)
        say(f"Saved the best drafter in {self.drafter_folder}.")

    def evaluate(self) -> dict[str, Any]:
        """Measures anew only if the report on disk is not the one that this recipe gave."""
        recipe, folder, path = self.recipe, self.output.folder, self.output.folder / "report.json"
        prompts = [repr(prompt) for prompt in self.suite]
        asked = digest(recipe.eval.model_dump(), recipe.decoding.model_dump(), prompts, str(self.target.dtype))

        def written() -> int | None:
            return ranks.first(lambda: digest(asked, path.read_text(encoding="utf-8")) if path.exists() else None)

        current = (found := written()) and found == self.output.state.get("evaluated")
        report = ranks.first(lambda: read_report(path)) if current else self._measure()
        if not (current and ranks.first(path.with_suffix(".html").exists)):
            report = ranks.first(lambda: write_report(report, folder, run=folder))
            self.output.note(evaluated=written())
        return report

    def _measure(self) -> dict[str, Any]:
        recipe, target, name = self.recipe, self.target, str(self.drafter_folder)
        plain = Decoder(target, self.sampler, target.stop_tokens, None, recipe.decoding)
        if target.tier == "forward" and (replayed := self.output.state.get("replayed")):
            say("This target's cache cannot be rewound, so the report is the replay of the validation split.")
            about = conditions(name, plain, target, recipe.eval, [], recipe.seed)
            suite = {"suite": "validation split", "suite_digest": f"{digest(self.output.identity):x}"}
            return replayed | about | suite | {"method": "replay", "speedup": None}
        decoder = replace(plain, drafter=Stored(name).load(target).freeze(target.dtype))
        return build_report(name, decoder, target, recipe.eval, recipe.seed)

    def export(self) -> None:
        for engine in self.engines:
            folder = self.output.folder / "export" / engine
            serving = ranks.first(
                partial(export, str(self.drafter_folder), engine, folder, self.target, self.recipe.export)
            )
            say(f"Exported for {engine}. Serve it with:\n  {serving}")
