"""The prompts of a report: the bundled ones, a public suite by name, or the user's."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from distill.corpus.reader import Prompt, read_prompts
from distill.errors import DistillError
from distill.files import bundled
from distill.settings import EvalSettings

T = TypeVar("T")
SPEC_BENCH = (
    "https://raw.githubusercontent.com/hemingkx/Spec-Bench/66230f10cb0a02aced5ef3ce1e85163c16160454"
    "/data/spec_bench/question.jsonl"
)


@dataclass(frozen=True)
class Suite:
    source: dict[str, str]  # arguments of `datasets.load_dataset`
    question: Callable[[dict[str, Any]], dict[str, Any]]  # a row → the user's `turns`, and perhaps a `category`


SUITES = {
    "mt-bench": Suite(
        {"path": "HuggingFaceH4/mt_bench_prompts", "split": "train"}, lambda row: row | {"turns": row["prompt"]}
    ),
    "gsm8k": Suite({"path": "openai/gsm8k", "name": "main", "split": "test"}, lambda row: {"turns": [row["question"]]}),
    "humaneval": Suite(
        {"path": "openai/openai_humaneval", "split": "test"},
        lambda row: {"turns": [f"Complete this Python function.\n\n```python\n{row['prompt'].strip()}\n```"]},
    ),
    # As lines of text, because its `reference` column mixes types.
    "spec-bench": Suite(
        {"path": "text", "data_files": SPEC_BENCH, "split": "train"}, lambda row: json.loads(row["text"])
    ),
}


def load_suite(settings: EvalSettings) -> list[Prompt]:
    if name := known_suite(settings.prompts):
        prompts = read_prompts(bundled("data") / "suite.jsonl") if name == "suite" else _download(name)
    else:
        prompts = read_prompts(settings.prompts, settings.columns)
    return some(prompts, settings.limit or len(prompts))


def known_suite(prompts: str) -> str | None:
    """The bundled or public suite that is meant, or None for the user's own prompts."""
    if prompts == "suite":
        return prompts
    letters = re.sub(r"[-_ ]", "", prompts.lower())
    return next((name for name in SUITES if name.replace("-", "") == letters and not Path(prompts).is_file()), None)


def some(prompts: list[Prompt], count: int) -> list[Prompt]:
    """Evenly spread over each category, whether the file groups or interleaves them."""
    return spread(sorted(prompts, key=lambda prompt: prompt.category), count) if count < len(prompts) else prompts


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, evenly spaced."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _download(name: str) -> list[Prompt]:
    try:
        from datasets import load_dataset

        questions = [SUITES[name].question(row) for row in load_dataset(**SUITES[name].source)]
    except (ImportError, OSError, ValueError, KeyError) as error:
        raise DistillError(f"Cannot load the suite '{name}' ({error}). A file of its prompts works too.") from None
    return [
        Prompt(
            [{"role": "user", "content": question["turns"][0]}],
            f"{name}, question {number}",
            question.get("category", name),
            tuple(question["turns"][1:]),
        )
        for number, question in enumerate(questions, 1)
    ]
