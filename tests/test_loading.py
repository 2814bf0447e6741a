"""Targets as users have them: quantised, adapted, spread out, with code of their own."""

import copy
import gc
import json
import platform
import shutil
import sys
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from typer.testing import CliRunner

import distill
from distill.cli import app
from distill.decoding.loop import Decoder
from distill.drafters.ngram import Ngram
from distill.drafters.standalone import Standalone
from distill.errors import DistillError
from distill.formats.checkpoint import Stored, save_drafter
from distill.sampling import Sampler
from distill.settings import DecodingSettings, DrafterSettings, SamplingSettings, TargetSettings
from distill.target import loading
from distill.target.linear import compile_pointwise
from distill.target.loading import load_target
from distill.target.quantization import quantization_config

TOKENS = torch.randint(258, (2, 14), generator=torch.Generator().manual_seed(0))


def saved(model, folder):
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def load(folder, layers=True, dtype="float32", **settings):
    return load_target(TargetSettings(model=str(folder), dtype=dtype, **settings), layers)


@torch.no_grad()
def assert_is(target, model, tolerance=1e-4):
    """The same logits, and in float32 the same greedy text under speculation."""
    expected = model(TOKENS).logits.float()
    assert (target.head(target.states(TOKENS).final) - expected).norm() < tolerance * expected.norm()
    replies = Decoder(target, Sampler(0.0), set(), Ngram(), batch_size=2).generate(tiny.prompts(2), 8, tiny.chance())
    if tolerance <= 1e-4:
        assert [reply.tokens for reply in replies] == [tiny.plain_greedy(model, p, 8) for p in tiny.prompts(2)]


@torch.no_grad()
def distance(target):
    expected = tiny.model()(TOKENS).logits
    return float((target.head(target.states(TOKENS).final) - expected).norm() / expected.norm())


def test_quantising_at_load_gives_what_the_libraries_compute(target_folder):
    errors, prints = {}, {load(target_folder).fingerprint}
    for name in ("int8", "fp8", "int4", "nf4"):
        target, config = load(target_folder, quantize=name), quantization_config(name, torch.float32)
        own = AutoModelForCausalLM.from_pretrained(target_folder, quantization_config=config)
        assert_is(target, own.train())  # in eval mode bitsandbytes repacks for some CPUs, which refuse tiny layers
        assert target.precision == f"{name} weights in float32" and target.remembered()["quantize"] == name
        errors[name] = distance(target)
        prints.add(target.fingerprint)
    assert 1e-4 < errors["int8"] < errors["fp8"] < min(errors["int4"], errors["nf4"]) and len(prints) == 5


def test_quantising_that_would_do_little_is_refused(tmp_path):
    with pytest.raises(DistillError, match="would leave most weights"):
        load(saved(tiny.model("gpt2"), tmp_path), quantize="int8")


def compressed(scheme, folder, ignore):
    """Round-to-nearest, as the library's quantisers do it."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = (
        tiny.model(hidden_size=128, intermediate_size=128, head_dim=32, spread=0.05),
        preset_name_to_scheme(scheme, ["Linear"]),
    )
    apply_quantization_config(model.bfloat16(), QuantizationConfig(config_groups={"all": scheme}, ignore=ignore))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        groups, overall = layer.weight.data.float().view(*layer.weight_scale.shape, -1), None
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = overall = generate_gparam(groups.min(), groups.max())
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data.fill_(100)
        layer.weight_scale.data.copy_(calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, overall)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(saved(model, folder))
    return folder


@pytest.mark.parametrize(
    ("scheme", "dtype", "ignore"),
    [
        ("FP8_DYNAMIC", "float32", ["lm_head"]),
        ("W4A16", "float32", []),
        ("NVFP4", "bfloat16", ["lm_head"]),
        ("NVFP4A16", "float32", ["lm_head"]),
    ],
)
def test_compressed_tensors_checkpoints(scheme, dtype, ignore, tmp_path):
    target = load(compressed(scheme, tmp_path, ignore), dtype=dtype)
    own = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16 if "NV" in scheme else torch.float32)
    assert_is(target, own, 1e-4 if scheme == "W4A16" else 0.05)
    assert target.tier == "batched" and "quantized weights" in target.precision
    with pytest.raises(DistillError, match="quantised already"):
        load(tmp_path, quantize="int8")


@pytest.mark.parametrize("options", [{"load_in_8bit": True}, {"load_in_4bit": True, "llm_int8_skip_modules": []}])
def test_bitsandbytes_checkpoints_also_with_a_packed_head(options, target_folder, tmp_path):
    own = AutoModelForCausalLM.from_pretrained(target_folder, quantization_config=BitsAndBytesConfig(**options))
    target = load(saved(own, tmp_path))
    assert_is(target, own.train(), 0.02)
    assert distance(target) > 1e-3 and target.precision == "bitsandbytes weights in float32"


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC", "load_in_4bit"])
def test_a_standalone_drafter_made_of_a_quantised_model_opens_again(scheme, target_folder, tmp_path):
    if scheme == "load_in_4bit":
        config = BitsAndBytesConfig(load_in_4bit=True)
        saved(AutoModelForCausalLM.from_pretrained(target_folder, quantization_config=config), tmp_path / "target")
    else:
        compressed(scheme, tmp_path / "target", ["lm_head"])
    target = load(tmp_path / "target")
    whole, pruned = Stored(target.name).load(target), Standalone.create(target, DrafterSettings(), 3, None)
    assert_is(target, whole.model, 0.05)
    for drafter in (whole, pruned):
        save_drafter(drafter, target, Sampler(), DecodingSettings(), tmp_path / "drafter")
        again = Stored(str(tmp_path / "drafter")).load(target)
        assert torch.equal(again.model(TOKENS).logits, drafter.model(TOKENS).logits)


def test_a_target_that_cannot_be_pruned_is_refused_before_it_generates(target_folder, tmp_path):
    config = BitsAndBytesConfig(load_in_8bit=True)
    rounded = AutoModelForCausalLM.from_pretrained(target_folder, quantization_config=config)
    for name, model in {"plain one in": rounded, "attention layers only": tiny.model("qwen3_5_text")}.items():
        with pytest.raises(DistillError, match=name):
            Standalone.choose_taps(load(saved(model, tmp_path / name)), DrafterSettings())


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="reads /proc, on packed layers")
def test_a_loaded_target_does_not_hold_its_file_in_memory_too(tmp_path):
    target = load(saved(tiny.model(), tmp_path))
    gc.collect()
    assert target.loaded and str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.fixture(scope="module")
def adapted(target_folder, tmp_path_factory):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(target_folder), config).eval()
    model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"), save_embedding_layers=False)
    return model, folder


def test_an_adapter_by_its_key_or_as_the_model(adapted, target_folder):
    model, folder = adapted
    for target in (load(target_folder, adapter=str(folder)), load(folder), load(folder, layers=False)):
        assert_is(target, model)
        assert target.remembered() == {"model": str(target_folder), "adapter": str(folder), "revision": None}
        assert target.fingerprint != tiny.target().fingerprint
    assert_is(load(folder, quantize="int8"), model, 0.1)
    assert distance(target) > 0.3


def test_a_drafter_keeps_its_adapter_on_a_moved_base_and_on_no_other_model(adapted, target_folder, tmp_path):
    model, name = adapted[0], str(tmp_path / "drafter")
    base, lora = (shutil.copytree(old, tmp_path / new) for old, new in ((target_folder, "base"), (adapted[1], "lora")))
    target = load(base, adapter=str(lora))
    save_drafter(tiny.drafter("eagle3", target), target, Sampler(), DecodingSettings(), Path(name))
    moved, merged = base.rename(tmp_path / "moved"), saved(copy.deepcopy(model).merge_and_unload(), tmp_path / "merged")

    def export(*words):
        return CliRunner().invoke(app, ["export", name, "--to", "vllm", "--out", *map(str, (tmp_path / "out", *words))])

    for named in (moved, merged):  # the second must not get the adapter twice
        assert_is(distill.load(name, named, "float32").target, model)
    assert_is(distill.load(name, moved, "float32", adapter="").target, tiny.model())
    assert "vllm serve MERGED_MODEL" in export("--target", moved).stdout
    assert f"vllm serve {merged}" in export("--target", merged).stdout
    lora = lora.rename(tmp_path / "moved lora")
    assert "--adapter" in str(export("--target", moved).exception)
    assert f"with the adapter {lora} merged" in export("--target", moved, "--adapter", lora).stdout


def test_an_adapter_of_another_model_is_refused(adapted, tmp_path):
    for name, other in {"deeper": tiny.model(num_hidden_layers=5), "wider": tiny.model(hidden_size=64)}.items():
        with pytest.raises(DistillError, match="does not fit"):
            load(saved(other, tmp_path / name), adapter=str(adapted[1]))


def test_layers_that_a_device_map_puts_elsewhere(target_folder):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.layers.3", "lm_head"], "disk")
    target = load(target_folder, device_map=places)
    assert target.model.model.layers[1].mlp.up_proj.weight.is_meta
    assert target.fingerprint == tiny.target().fingerprint and target.tier == "batched"
    assert_is(target, tiny.model())
    target.unload()
    assert_is(target, tiny.model())


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gemma3", "gpt2"])
def test_the_ends_load_alone_and_the_layers_on_demand(architecture, tmp_path, monkeypatch):
    whole = load(saved(tiny.model(architecture), tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(loading, "load_model", None)
        light, final = load(tmp_path, layers=False), torch.randn(3, 32)
        assert torch.equal(light.head(final), whole.head(final)) and torch.equal(light.embedding, whole.embedding)
        assert (light.traits(), light.size, light.stop_tokens) == (whole.traits(), whole.size, whole.stop_tokens)
        assert light.sampler(SamplingSettings()) == whole.sampler(SamplingSettings()) and not light.loaded
    whole.unload()
    for target in (light, whole):
        assert_is(target, tiny.model(architecture))
    saved(tiny.model(architecture, seed=1), tmp_path)
    assert load(tmp_path, layers=False).fingerprint != whole.fingerprint


def test_remote_code_runs_only_when_it_is_allowed(target_folder, tmp_path):
    folder, mark = shutil.copytree(target_folder, tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(mark)!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | classes))
    with pytest.raises(DistillError, match="trust_remote_code=true"):
        distill.load("ngram", folder)
    assert not mark.exists()
    target = distill.load("ngram", folder, "float32", trust_remote_code=True).target
    assert mark.exists() and "trust_remote_code" not in target.remembered()
    assert_is(target, tiny.model())


def test_a_missing_extra_gives_an_install_hint(target_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(DistillError, match=r"pip install .*'torchao>="):
        load(target_folder, quantize="int8")


@torch.no_grad()
def test_all_layers_share_their_compiled_norm_and_mlp():
    model, compiled = tiny.model(num_hidden_layers=12), []
    compile_pointwise(model, backend=lambda graph, inputs: compiled.append(graph) or graph.forward)
    for tokens in (TOKENS, TOKENS[:, :5]):
        torch.testing.assert_close(model(tokens).logits, tiny.model(num_hidden_layers=12)(tokens).logits)
    assert 2 <= len(compiled) <= 4
