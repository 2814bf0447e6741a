"""Every name that we hand vLLM and SGLang, looked up in the file of theirs that reads it. Nothing of theirs is run.

Unpack their wheels into one folder, and name it in DISTILL_ENGINE_SOURCES.
"""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
import tiny
from safetensors.torch import load_file
from test_endpoint import measured, stand_in  # noqa: F401
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from distill.formats.checkpoint import save_drafter
from distill.formats.engines import untapped
from distill.formats.export import export
from distill.sampling import Sampler
from distill.settings import DecodingSettings, TargetSettings
from distill.target.loading import Target

ROOT = os.environ.get("DISTILL_ENGINE_SOURCES")
pytestmark = pytest.mark.skipif(not ROOT, reason="DISTILL_ENGINE_SOURCES names no folder with vllm and sglang")
MODELS = {
    ("vllm", "eagle3"): "llama llama_eagle3",
    ("vllm", "dflash"): "qwen2 qwen3_dflash",
    ("vllm", "dspark"): "qwen2 qwen3_dflash qwen3_dspark",
    ("sglang", "eagle3"): "llama llama_eagle3",
    ("sglang", "dflash"): "dflash",
    ("sglang", "dspark"): "dflash dspark",
}
READERS = {  # of a drafter's config, beside its model
    "vllm": ["**/eagle3_utils.py", "**/spec_decode/d*/speculator.py", "config/speculative.py", "**/models/registry.py"],
    "sglang": ["**/spec_aux_hidden_state.py", "**/dflash_utils.py", "**/dspark_config.py", "**/hf_transformers/*.py"],
}
OPTIONS = {
    "vllm": ["config/speculative.py", "engine/arg_utils.py", "**/common/cli_args.py"],
    "sglang": ["**/arg_groups/fields/*.py", "**/speculative/spec_info.py"],
}
UNREAD = {  # keys that are there for the other engine. SGLang is refused a drafter for which they would matter.
    "vllm": {"num_target_layers", "rope_theta"},
    "sglang": {"norm_before_residual", "draft_vocab_size"},
}


def source(engine, *patterns):
    found = [list(Path(ROOT, engine).glob(pattern)) for pattern in patterns]
    assert all(found), patterns
    return "\n".join(path.read_text(encoding="utf-8") for paths in found for path in paths)


def absent(names, text, before=r"\b"):
    return {name for name in names if not re.search(rf"{before}{re.escape(name)}\b", text)}


def keys(value):
    return {
        name for key, inner in value.items() for name in {key} | (keys(inner) if isinstance(inner, dict) else set())
    }


@pytest.mark.parametrize(("engine", "family"), MODELS)
def test_the_engine_knows_every_name_in_an_export_and_its_command(tmp_path, engine, family):
    settings = TargetSettings(model="some/model", revision="main", template_args={"enable_thinking": False})
    target = Target(tiny.model(), tiny.tokenizer(), settings)
    drafter = tiny.drafter(family, target, vocabulary=40 if engine == "vllm" or family == "eagle3" else None)
    save_drafter(drafter, target, Sampler(), DecodingSettings(drafts="sampled"), tmp_path / "drafter")
    words = shlex.split(export(str(tmp_path / "drafter"), engine, tmp_path / "out", target))

    model = source(engine, *(f"**/models/{name}.py" for name in MODELS[engine, family].split()))
    parts = {part for name in load_file(tmp_path / "out/model.safetensors") for part in name.split(".")}
    assert not absent(
        {part for part in parts if not part.isdigit()} - {"weight", "bias"}, model, before=r"(self\.|\"\.?|\.)"
    )

    config, readers = json.loads((tmp_path / "out/config.json").read_text()), model + source(engine, *READERS[engine])
    del config["distill"]
    assert absent({*keys(config), *config["architectures"]}, readers) <= UNREAD[engine]

    names = {word[2:].replace("-", "_") for word in words if word.startswith("--")}
    if engine == "vllm":
        speculation = json.loads(words[words.index("--speculative-config") + 1])
        names |= {*speculation, *(speculation[key] for key in speculation if key.endswith("method"))}
    else:
        names.add(words[words.index("--speculative-algorithm") + 1])
    assert not absent(names, source(engine, *OPTIONS[engine]))


@pytest.mark.parametrize(("engine", "family"), MODELS)
def test_the_engines_own_model_of_a_target_that_we_refuse_has_no_taps(engine, family):
    text = source(engine, "**/models/**/*.py")
    classes = dict(re.findall(r"^class (\w+)(.*?)(?=^\w)", text, re.DOTALL | re.MULTILINE))
    setters = f"{family}|dflash" if family == "dspark" else family
    sign = "SupportsEagle3" if engine == "vllm" else f"def set_({setters})_layers_to_capture"

    def taps(name):
        bases = re.findall(r"\w+", classes.get(name, "").partition(":")[0])
        return bool(re.search(sign, classes.get(name, ""))) or any(taps(base) for base in bases if base != name)

    assert taps("LlamaForCausalLM")
    assert not [kind for kind in untapped(engine, family) if taps(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])]


@pytest.mark.parametrize(
    ("engine", "requests", "replies"),
    [
        ("vllm", ["**/openai/completion/protocol.py"], "v1/spec_decode/metrics.py"),
        ("sglang", ["**/sampling/sampling_params.py", "**/managers/io_struct.py"], "**/managers/tokenizer_manager.py"),
    ],
)
def test_the_engine_knows_every_field_of_a_measuring_request(stand_in, engine, requests, replies):  # noqa: F811
    server = stand_in(engine)
    measured()
    assert not absent(keys(server.requests[-1]), source(engine, *requests), before=r"\n    ")
    if engine == "vllm":
        counters = set(re.findall(r"(vllm:\w+)_total", server.metrics()))
    else:
        counters = {"output_ids", "spec_verify_ct", "spec_num_proposed_drafts", "spec_correct_drafts_histogram"}
    assert not absent(counters, source(engine, replies), before='"')
