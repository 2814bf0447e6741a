"""A whole run for each kind of target, from a folder, with no code of ours that knows the architecture."""

import json

import pytest
import tiny
import torch

import distill
from distill.pipeline import opened
from distill.recipe import load_recipe

KINDS = ["llama", "qwen3", "qwen3_moe", "qwen3_5_text", "gemma2", "gemma3_text", "gemma3", "granite", "gpt_oss"]
KINDS += ["deepseek_v3", "gpt2", "lora", "int4"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_teacher_is_right_training_helps_and_the_output_is_lossless(kind, recipe, tmp_path):
    folder, model = tmp_path / "model", tiny.model(kind if kind in tiny.ARCHITECTURES else "llama")
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    keys = [f"target.model={folder}", "sampling.temperature=0", "export.to=[]", "eval.batch_size=1"]
    if kind == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)).eval()
        model.save_pretrained(tmp_path / "adapter")
        keys += [f"target.adapter={tmp_path / 'adapter'}"]
    if kind == "int4":
        from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

        quantize_(model.model, IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32)))
        keys += ["target.quantize=int4"]
    with opened(
        load_recipe(
            recipe,
            [*keys, "train.steps=25", "drafter.start=random", "train.learning_rate=0.02", "data.validation=0.25"],
        )
    ) as run:
        run.train()

    lines = (tmp_path / "runs/tiny/metrics.jsonl").read_text().splitlines()
    lengths = [record["accepted_length"] for record in map(json.loads, lines) if "accepted_length" in record]
    assert lengths[-1] > lengths[0] + 0.02

    speculator = distill.load(tmp_path / "runs/tiny/drafter", dtype="float32", draft_tokens=3)
    target, text = speculator.target, "train 5"
    prompt = target.chat.prompt([{"role": "user", "content": text}])
    with torch.no_grad():
        own, ours = model(torch.tensor([prompt])).logits, target.head(target.states(torch.tensor([prompt])).final)
    torch.testing.assert_close(ours, own, atol=1e-5 * float(own.abs().max()), rtol=0)
    assert speculator.generate(text, 16).token_ids == tiny.plain_greedy(model, prompt, 16, {1})
