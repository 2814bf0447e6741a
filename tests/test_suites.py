"""Named suites, through `datasets`, on local files that are laid out as the public ones."""

import json
from pathlib import Path

import datasets
import pytest

from distill.errors import DistillError
from distill.evaluation.suites import SUITES, load_suite
from distill.settings import EvalSettings


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """`datasets` takes a folder of a data set's name before the hub's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def store(path, *rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_list(list(rows)).to_parquet(f"{path}-00000-of-00001.parquet")


def turns(name, **settings):
    prompts = load_suite(EvalSettings(prompts=name, **settings))
    return [(prompt.category, prompt.messages[0]["content"], *prompt.later_turns) for prompt in prompts]


def test_mt_bench_keeps_its_turns_and_a_limit_reaches_every_category():
    rows = [{"category": kind, "prompt": [f"{i}?", "More."], "prompt_id": i} for i, kind in enumerate("abab")]
    store("HuggingFaceH4/mt_bench_prompts/data/train", *rows)
    assert turns("MT-Bench") == turns("mt_bench") == [(row["category"], *row["prompt"]) for row in rows]
    assert [row[0] for row in turns("mtbench", limit=2)] == ["a", "b"]


def test_gsm8k_is_the_test_split_without_its_answers():
    card = "---\nconfigs:\n"
    for name in ("socratic", "main"):
        card += f"- config_name: {name}\n  data_files:\n"
        for split in ("train", "test"):
            store(f"openai/gsm8k/{name}/{split}", {"question": f"{name} {split}?", "answer": "#### 4"})
            card += f"  - split: {split}\n    path: {name}/{split}-*\n"
    Path("openai/gsm8k/README.md").write_text(card + "---\n")
    assert turns("GSM8K") == [("gsm8k", "main test?")]


def test_humaneval_asks_for_the_function():
    store("openai/openai_humaneval/data/test", {"prompt": "\ndef f():\n    'One.'\n", "canonical_solution": "1"})
    assert turns("HumanEval") == [
        ("humaneval", "Complete this Python function.\n\n```python\ndef f():\n    'One.'\n```")
    ]


def test_spec_bench_with_references_of_mixed_types(monkeypatch):
    rows = [
        {"category": "writing", "turns": ["a\u2028b", "c"], "reference": ["x"]},
        {"category": "rag", "turns": ["d"], "reference": [["y"]]},
    ]
    Path("question.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    monkeypatch.setitem(SUITES["spec-bench"].source, "data_files", "question.jsonl")
    assert turns("spec-bench") == [("writing", "a\u2028b", "c"), ("rag", "d")]


def test_a_suite_out_of_reach_says_so_and_a_file_of_its_name_comes_first():
    with pytest.raises(DistillError, match="Cannot load the suite 'gsm8k'"):
        turns("gsm8k")
    Path("gsm8k").write_text('{"prompt": "Mine."}')
    assert turns("gsm8k") == [("all", "Mine.")]
