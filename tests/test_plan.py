"""`distill plan`, the refusal of what cannot fit, and the recipes for large targets."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import published
import pytest
import tiny
import torch
from safetensors.torch import load_file
from test_commands import RUN, cli  # noqa: F401
from transformers import AutoConfig

import distill
from distill import hardware
from distill.decoding.tuning import tune
from distill.pipeline import opened
from distill.planning.job import Outline
from distill.planning.plan import Plan
from distill.recipe import load_recipe
from distill.settings import DecodingSettings, TargetSettings
from distill.target import loading

QWEN3 = {"vocab_size": 151_936, "hidden_size": 4096, "head_dim": 128, "tie_word_embeddings": False}
DENSE = QWEN3 | {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8}
EXPERTS = QWEN3 | {"num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4}
EXPERTS |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
ARCHITECTURES = {
    "qwen3-8b": "qwen3",
    "llama-3.1-8b": "llama",
    "qwen3-235b-moe": "qwen3_moe",
    "qwen3-8b-fp8": "qwen3",
    "fine-tune": "qwen3",
}


def outline(folder, architecture, shape, **settings):
    AutoConfig.for_model(architecture, **shape).save_pretrained(folder)
    return Outline.of(TargetSettings(model=str(folder), dtype="bfloat16", **settings))


def test_a_config_gives_the_weights_in_a_models_name_and_the_processes_that_fit(tmp_path, monkeypatch):
    dense, experts = outline(tmp_path, "qwen3", DENSE), outline(tmp_path, "qwen3_moe", EXPERTS)
    assert [round(n / 1e9) for n in (dense.size, experts.size, experts.active + experts.tables)] == [8, 235, 22]
    rounded, gpu = outline(tmp_path, "qwen3_moe", EXPERTS, quantize="int4"), torch.device("cuda")
    monkeypatch.setattr(hardware, "memory", lambda _: 80 << 30)
    assert [model.processes(8, gpu) for model in (dense, rounded, experts)] == [8, 2, 1]


@pytest.mark.parametrize("family", ["eagle3", "dspark", "standalone"])
def test_the_plan_needs_no_weights_and_foresees_the_disk(cli, recipe, tmp_path, family):  # noqa: F811
    tiny.model(hidden_size=192, head_dim=48).save_pretrained("wide")
    tiny.tokenizer().save_pretrained("wide")
    shutil.copytree("wide", "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    asked = recipe, f"drafter.family={family}", "train.steps=1", "drafter.start=random"
    plan = json.loads(cli("plan", *asked, "target.model=bare", "--json"))
    assert not RUN.exists()
    cli("train", *asked, "target.model=wide")
    sizes = {name: sum(p.stat().st_size for p in RUN.glob(name)) for name in ("corpus/**/*", "checkpoint.pt")}
    assert [plan["disk"]["corpus"], plan["disk"]["checkpoint"]] == pytest.approx(list(sizes.values()), rel=0.15)


@pytest.mark.parametrize("asked", ["drafter.family=mtp", "export.to=llama.cpp"])
def test_the_plan_counts_the_copies_of_the_target_that_exports_hold(recipe, tmp_path, asked):
    folder = published.write_target(tmp_path / "target", "deepseek_v3")
    if "mtp" not in asked:
        tiny.model(num_hidden_layers=40).save_pretrained(folder := tmp_path / "deep")
        tiny.tokenizer().save_pretrained(folder)
    checked = load_recipe(recipe, [f"target.model={folder}", asked, "train.steps=0", "data.tokens=100"])
    with opened(checked) as run:
        run.train()
        run.export()
    written = sum(path.stat().st_size for pattern in ("drafter/*", "export/*/*") for path in RUN.glob(pattern))
    in_bfloat16 = written / 2 if "mtp" in asked else written  # as real targets are stored
    assert run.job.disk(100, 16)["drafter and exports"] == pytest.approx(in_bfloat16, rel=0.2)


@pytest.mark.parametrize("asked", ["eval.limit=2", "eval.prompts=train.jsonl eval.max_new_tokens=48"])
def test_the_plan_foresees_the_targets_work_for_the_report(recipe, asked, monkeypatch):
    def tuned(decoder, *rest):  # all the work, but a choice that does not go by the clock
        return replace(tune(decoder, *rest), drafter=decoder.drafter, settings=DecodingSettings(tree_nodes=3))

    monkeypatch.setattr("distill.evaluation.report.tune", tuned)
    checked, sizes = load_recipe(recipe, ["data.source=", "data.tokens=100", "train.steps=0", *asked.split()]), []
    with opened(checked) as run:
        run.train()
        with run.target.model.register_forward_pre_hook(lambda _, given: sizes.append(given[0].numel())):
            run.evaluate()
    assert Plan(checked, 1, "ddp").measuring() == pytest.approx((len(sizes), sum(sizes)), rel=0.4)


def test_the_plan_says_what_does_not_fit_and_what_sharding_saves(cli, recipe):  # noqa: F811
    assert "It fits" in cli("plan", recipe)
    assert "more disk than" in cli("plan", recipe, "data.source=", f"data.tokens={10**15}")
    plans = [json.loads(cli("plan", recipe, "--json", "--devices", 8, "--strategy", s)) for s in ("ddp", "ZeRO1")]
    assert plans[0]["memory"]["train"] >= plans[1]["memory"]["train"] and plans[1]["processes"] == 8
    assert "no model folder" in cli("plan", recipe, "target.model=./nowhere", status=2)


def test_a_run_that_cannot_fit_on_the_disk_is_refused_but_not_for_what_it_has_written(cli, recipe, monkeypatch):  # noqa: F811
    refusal = cli("run", recipe, "data.source=", f"data.tokens={10**15}", status=2)
    assert "TB more on the disk" in refusal and "data.states=online" in refusal and not RUN.exists()
    larger = recipe, "data.tokens=4000", "data.batch_size=64", "train.steps=1"
    cli("generate", *larger)
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=600_000))
    assert "more on the disk" in cli("train", *larger, "output=anew", status=2)
    cli("train", *larger)


def test_training_from_stored_states_never_loads_the_layers(cli, recipe, monkeypatch):  # noqa: F811
    cli("generate", recipe)
    monkeypatch.setattr(loading, "load_model", lambda *_: pytest.fail("loaded"))
    cli("train", recipe)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_recipe_for_a_large_target_runs_on_a_shrunken_one(recipe, name):
    tiny.model(ARCHITECTURES[name], num_hidden_layers=8, tie_word_embeddings=False).save_pretrained("shrunken")
    tiny.tokenizer().save_pretrained("shrunken")
    small = "target.model=shrunken data.source=train.jsonl data.tokens=200 data.max_new_tokens=8 train.steps=3 "
    small += "train.validations=1 eval.prompts=eval.jsonl eval.limit=1 eval.max_new_tokens=4 output=out"
    start = [f"drafter.init={published.write(Path('start'), 'specforge')}"] * (name == "fine-tune")
    assert distill.run(name, [*small.split(), *start])["rounds"] > 0
    assert torch.load("out/checkpoint.pt")["progress"]["step"] == 3
    assert all(x.isfinite().all() for x in load_file("out/export/vllm/model.safetensors").values())
