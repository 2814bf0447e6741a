"""The product as users call it."""

import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import tiny
import torch
from conftest import THREADS
from safetensors.torch import load_file

import distill
from distill.cli import main
from distill.output import locked
from distill.pipeline import opened
from distill.recipe import load_recipe
from distill.target.model import LanguageModel

ROOT = Path(__file__).parent.parent
RUN = Path("runs/tiny")


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["distill", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capsys.readouterr()
        assert exit.value.code == status, printed.err
        return printed.err if status else printed.out

    return call


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.slow
def test_the_launcher_runs_a_recipe_under_accelerate_and_reports_mistakes_plainly(recipe):
    done = subprocess.run([ROOT / "launch.sh", recipe, "target.dtype=auto"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "n-gram lookup" in done.stdout and "vllm serve" in done.stderr
    for name in ("metrics.jsonl", "drafter/README.md", "export/vllm/model.safetensors", "export/sglang/config.json"):
        assert (RUN / name).stat().st_size
    resolved = load_recipe(RUN / "recipe.yaml")
    assert resolved.versions["torch"] == torch.__version__ and resolved.sampling.top_p == 1
    report = json.loads((RUN / "report.json").read_text())
    assert report["accepted_length"] == 1 + report["accepted"] / report["rounds"]
    assert report["accepted_length_ci"][0] <= report["accepted_length"] <= report["accepted_length_ci"][1]
    assert len(report["acceptance_by_depth"]) == 3 and report["speedup"] > 0 and report["tokens"] > report["rounds"]
    assert torch.cuda.is_available() or f" {THREADS} thread" in report["hardware"]
    refused = subprocess.run([ROOT / "launch.sh", recipe, "train.step=1"], capture_output=True, text=True)
    assert refused.returncode and "'train.steps'" in refused.stderr and "Traceback" not in refused.stderr


@pytest.mark.parametrize(
    "overrides",
    [
        "drafter.family=eagle3 drafter.vocabulary=64 loss.shortlist=0 loss.name=lk train.depth=2",
        "drafter.family=eagle3 sampling.temperature=0 data.states=online data.source= data.tokens=200",
        "drafter.family=dflash drafter.causal=false loss.name=bv decoding.drafts=sampled sampling.top_k=20",
        "drafter.family=dspark loss.depth_weights=reach loss.shortlist=1 drafter.vocabulary=99 export.to=vllm",
        "drafter.family=standalone drafter.layers=2 train.on_policy=0.5 export.to=transformers",
    ],
)
def test_every_family_trains_and_then_completes_losslessly(cli, recipe, overrides):
    cli("run", recipe, *overrides.split())
    common = "--prompt", "Hi", "--temperature", 0, "--dtype", "float32", "--max-new-tokens", 9
    result = json.loads(cli("complete", "--drafter", RUN / "drafter", "--json", *common))
    expected = tiny.plain_greedy(tiny.model(), tiny.tokenizer().encode("<s>u:Hi</s><s>a:"), 9, {1})
    assert (result["token_ids"], result["finish_reason"]) == (expected, "length")
    assert 2 <= result["rounds"] <= 8 and result["seconds"] > 0
    assert cli("complete", "--drafter", RUN / "drafter", *common) == result["text"] + "\n"


def test_stages_resume_and_a_larger_budget_goes_on(cli, recipe):
    cli("generate", recipe, "loss.name=tv")
    corpus = snapshot(RUN / "corpus")
    assert not (RUN / "drafter").exists()
    cli("train", recipe)
    table = cli("run", recipe)
    finished = snapshot(RUN)
    assert cli("run", recipe) == cli("run", RUN / "recipe.yaml", "sampling.top_k=") == table
    assert {p: c for p, c in snapshot(RUN).items() if p.suffix != ".yaml"} == {
        p: c for p, c in finished.items() if p.suffix != ".yaml"
    }
    cli("eval", "--drafter", RUN / "drafter", "--limit", 1, "--max-new-tokens", 2, "--out", RUN)
    assert "4 prompts" in cli("run", recipe)
    cli("run", recipe, "train.steps=9")
    assert json.loads((RUN / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 9
    assert snapshot(RUN / "corpus") == corpus


def test_a_folder_that_holds_something_else_is_left_untouched(cli, recipe):
    cli("run", recipe)
    before = snapshot(RUN)
    assert "loss.name was" in cli("run", recipe, "loss.name=tv", status=2)
    assert "sampler was" in cli("run", recipe, "sampling.temperature=1", status=2)
    assert "has trained for 6 steps" in cli("run", recipe, "train.steps=2", status=2)
    with locked(RUN):
        assert "Another process" in cli("run", recipe, status=2)
    assert snapshot(RUN) == before
    Path("mine/drafter").mkdir(parents=True)
    assert "not a run's" in cli("run", recipe, "output=mine", status=2)


@pytest.mark.parametrize("family", ["eagle3", "dspark", "standalone"])
def test_a_warm_start_keeps_the_vocabulary_and_the_weights(cli, recipe, family):
    reduced = [] if family == "standalone" else ["drafter.vocabulary=50"]
    cli("train", recipe, f"drafter.family={family}", "export.to=vllm", *reduced)
    Path("other.jsonl").write_text("\n".join(json.dumps({"prompt": letter * 9}) for letter in "abcdefgh"))
    warm = recipe, f"drafter.init={RUN / 'drafter'}", "data.source=other.jsonl", "output=warm", "export.to=vllm"
    cli("train", *warm, "train.steps=0")
    first, second = (load_file(folder / "drafter/model.safetensors") for folder in (RUN, Path("warm")))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    cli("run", *warm, "train.steps=2")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("target.model=./nowhere", "no model folder"),
        ("data.source=nowhere.jsonl", "no prompt file"),
        ("eval.prompts=nowhere.jsonl", "no prompt file"),
        ("export.to=transformers", "no transformers export"),
        ("train.on_policy=0.5", "write alone"),
        ("drafter.taps=[1,2,4]", "from 1 to 3"),
        ("drafter.family=standalone drafter.layers=4", "below the target's 4"),
        ("drafter.family=dflash drafter.vocabulary=50 export.to=sglang", "on a reduced vocabulary"),
        ("drafter.family=dspark train.depth=2", "at least `decoding.draft_tokens`"),
        ("loss.name=bv sampling.temperature=0", "above 0"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(cli, recipe, overrides, message):
    assert message in cli("run", recipe, *overrides.split(), status=2)
    assert not RUN.exists()


def test_a_target_that_cannot_be_rewound_is_measured_by_replay(cli, recipe, monkeypatch):
    monkeypatch.setattr(LanguageModel, "tier", "forward")
    assert "replay" in cli("run", recipe)


def test_eval_and_compare(cli, recipe, target_folder):
    Path("turns.jsonl").write_text('{"turns": ["a", "b"], "category": "[bold]x"}\n{"prompt": "c"}')
    common = "--target", target_folder, "--prompts", "turns.jsonl", "--max-new-tokens", 8
    table = cli("eval", "--drafter", "none", *common)
    assert "[bold]x" in table and "1.00 (one prompt)" in table
    cli("eval", "--drafter", target_folder, *common, "--out", "itself", "--dtype", "float32", "--draft-tokens", 7)
    plain, perfect = (json.loads(Path(folder, "report.json").read_text()) for folder in ("runs/eval-1", "itself"))
    assert (plain["accepted_length"], plain["speedup"], plain["tokens"], plain["rounds"]) == (1, 1, 24, 21)
    assert (perfect["accepted_length"], perfect["rounds"]) == (8, 3)
    table = cli("compare", "runs/eval-1", "itself")
    assert "1.00 [1.00, 1.00]" in table and "8.00 [8.00, 8.00]" in table and "differ in draft length" in table
    assert "+7.00 [+7.00, +7.00]" in table
    assert "no report" in cli("compare", "runs", status=2)
    assert "Name the target" in cli("eval", "--drafter", "ngram", status=2)
    assert "temperature" in cli("eval", "--drafter", "ngram", *common, "--temperature=-1", status=2)


def test_the_python_interface(recipe):
    assert distill.run(recipe, ["drafter.family=dspark"])["rounds"] > 0
    speculator = distill.load(RUN / "drafter", dtype="float32", temperature=0)
    parts = list(speculator.stream("Hi", max_new_tokens=20))
    assert all(later.text.startswith(earlier.text) for earlier, later in pairwise(parts))
    batch = speculator.generate_batch([[{"role": "user", "content": "Hi"}], "Other"], max_new_tokens=20)
    assert batch[0].token_ids == parts[-1].token_ids != batch[1].token_ids
    assert speculator.evaluate("eval.jsonl", max_new_tokens=6, limit=2)["prompts"] == 2
    with pytest.raises(distill.DistillError, match="at most 3 tokens"):
        distill.load(RUN / "drafter", draft_tokens=4)


def test_no_evaluation_prompt_is_trained_on_and_a_new_shape_is_measured_anew(recipe):
    Path("both.jsonl").write_text(Path("train.jsonl").read_text() + "\n" + Path("eval.jsonl").read_text())
    keys = ["data.source=both.jsonl", "eval.limit=1", "export.to=[]"]
    assert "chain" in distill.run(recipe, keys)["shape"]
    assert sum(json.loads(line)["prompts"] for line in (RUN / "corpus/shards.jsonl").read_text().splitlines()) == 40
    assert "tree of 8" in distill.run(recipe, [*keys, "decoding.tree_nodes=8"])["shape"]


@pytest.mark.parametrize(
    ("template", "replies", "start"),
    [(tiny.TEMPLATE, "regenerate", "<s>u:Why 7?</s><s>a:"), (None, "regenerate", "Why"), (None, "given", "W")],
)
def test_a_text_file_holds_questions_for_a_chat_model_and_text_for_a_base_model(recipe, template, replies, start):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained("model")
    tiny.model().save_pretrained("model")
    Path("lines.txt").write_text("".join(f"Why {n}?\n" for n in range(10)))
    with opened(load_recipe(recipe, ["target.model=model", "data.source=lines.txt", f"data.replies={replies}"])) as run:
        examples = run.generate()[0]
        starts = {tokenizer.decode(x.tokens[: x.trained.int().argmax()]) for x in map(examples.__getitem__, range(10))}
    assert start in starts
