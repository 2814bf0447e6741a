import copy
import json
import os
import shlex
import shutil
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import published
import pytest
import tiny
import torch
import transformers
from engine import Engine
from safetensors.torch import load_file, save_file
from test_drafters import VARIANTS
from tokenizers import normalizers
from transformers import AutoConfig, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb
from typer.testing import CliRunner

import distill
from distill.cli import app
from distill.drafters.layers import Shape, rotate
from distill.drafters.session import Level
from distill.drafters.standalone import Standalone, prune
from distill.errors import DistillError
from distill.files import atomic
from distill.formats import export as formats_export
from distill.formats import gguf
from distill.formats.checkpoint import Stored, save_drafter
from distill.formats.export import check_export
from distill.formats.layout import layout
from distill.pipeline import opened
from distill.recipe import load_recipe
from distill.sampling import Sampler
from distill.settings import DecodingSettings, ExportSettings, TargetSettings
from distill.target.head import Head
from distill.target.loading import Target, load_target

TOKENS = tiny.prompts(3)[2]


def export(name, engine, out, target=None, **options):
    return formats_export.export(name, engine, out, target or tiny.target(), **options)


def saved(drafter, folder, target=None):
    save_drafter(drafter, target or tiny.target(), Sampler(0.7), DecodingSettings(), folder / "drafter")
    return str(folder / "drafter")


@torch.no_grad()
def our_draft(drafter, target, text=TOKENS):
    tokens, rows, session = torch.tensor([text]), slice(0, 1), drafter.session(1, len(text) + 8)
    session.observe(rows, tokens, target.states(tokens[:, :-1], drafter.taps).taps, torch.tensor([len(text) - 1]))
    drafted = session.propose(rows, 3, None, tiny.chance()).tokens
    logits = [session.first(rows, 3), *(session.next(rows, Level(d, drafted[:, d, None])) for d in range(2))]
    return drafted[0].tolist(), torch.cat(logits)[:, 0]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(("family", "options"), VARIANTS[:-1])
def test_an_engine_reading_the_export_drafts_as_we_do(tmp_path, family, options, engine):
    model = tiny.model(num_hidden_layers=6)
    model.lm_head.bfloat16().float()  # exports are in bfloat16
    target = Target(copy.deepcopy(model), tiny.tokenizer(), "tiny")
    drafter = tiny.drafter(family, target, taps=[1, 2, 4], **options)
    for weight in drafter.parameters():
        weight.data = weight.data.bfloat16().float()
    if engine == "sglang" and family == "dspark" and "vocabulary" in options:
        with pytest.raises(DistillError, match=r"drafter\.vocabulary=full"):
            export(saved(drafter, tmp_path, target), engine, tmp_path / "out", target)
        return
    export(saved(drafter, tmp_path, target), engine, tmp_path / "out", target)
    served = Engine(tmp_path / "out", model, engine)
    (ours, our_logits), (theirs, their_logits) = our_draft(drafter, target), served.draft(TOKENS, 3)
    assert ours == theirs
    torch.testing.assert_close(our_logits, their_logits, atol=2e-4, rtol=1e-4)
    assert set(served.weights) <= served.used
    served.taps = lambda: [2, 3, 5]
    assert not torch.allclose(served.draft(TOKENS, 3)[1], our_logits, atol=0.01)


@pytest.mark.parametrize(("family", "options"), VARIANTS)
def test_a_saved_drafter_opens_with_the_same_logits(tmp_path, family, options):
    drafter = tiny.drafter(family, tiny.target(), **options)
    again = Stored(saved(drafter, tmp_path)).load(tiny.target())
    assert type(again) is type(drafter)
    torch.testing.assert_close(our_draft(again, tiny.target()), our_draft(drafter, tiny.target()))


def test_the_vocabulary_map_holds_offsets_and_the_config_follows_the_target(tmp_path):
    target = tiny.target("qwen3", max_position_embeddings=4096)
    drafter = tiny.drafter("eagle3", target)
    drafter.restrict(torch.tensor([9, 2, 5]))
    export(saved(drafter, tmp_path, target), "vllm", tmp_path / "out", target)
    tensors, config = load_file(tmp_path / "out/model.safetensors"), AutoConfig.from_pretrained(tmp_path / "out")
    assert tensors["d2t"].tolist() == [2, 4, 7] and tensors["t2d"].nonzero()[:, 0].tolist() == [2, 5, 9]
    assert torch.equal(tensors["lm_head.weight"], target.head.weight[[2, 5, 9]].bfloat16())
    assert (config.draft_vocab_size, config.vocab_size, config.max_position_embeddings) == (3, 258, 4096)
    assert not config.tie_word_embeddings and target.config.tie_word_embeddings


def test_rotations_agree_with_the_exported_config_far_out(tmp_path):
    rotary = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    target = Target(tiny.model("phi", rope_parameters=rotary, max_position_embeddings=32768), tiny.tokenizer(), "tiny")
    drafter = tiny.drafter("eagle3", target)
    x, position = torch.randn(1, 1, 4, 8), torch.tensor([[30_000]])
    angles = LlamaRotaryEmbedding(AutoConfig.from_pretrained(saved(drafter, tmp_path, target)))(x, position)
    expected, _ = apply_rotary_pos_emb(x, x, *angles, unsqueeze_dim=2)
    torch.testing.assert_close(rotate(x, position, drafter.shape.rope_theta), expected)


def drafts_of_generate(command, model, prompt):
    """Runs the printed lines. Returns each round's text so far, and the draft that the target was then shown."""
    rounds = []

    def note(_module, _arguments, inputs):
        cache = inputs.get("cache") or inputs["past_key_values"]
        rounds.append((cache.get_seq_length(), inputs["input_ids"][0].tolist()))

    inputs = {"input_ids": torch.tensor([prompt]), "max_new_tokens": 40, "do_sample": False}
    scope = {"transformers": transformers, "target": model, "inputs": inputs}
    with model.register_forward_pre_hook(note, with_kwargs=True):
        exec(command.replace("\ntarget.generate", "\ntext = target.generate"), scope)
    text = scope["text"][0].tolist()
    assert text[len(prompt) :] == tiny.plain_greedy(model, prompt, 40, stops=[1])
    return [(text[: cached + 1], shown[1:]) for cached, shown in rounds[1:] if cached + 5 < len(text)]


@pytest.mark.parametrize(("family", "options"), [("standalone", {}), ("dflash", {}), ("dflash", {"causal": False})])
def test_transformers_generate_drafts_as_we_do(tmp_path, monkeypatch, family, options):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = tiny.model(num_hidden_layers=6)
    target = Target(copy.deepcopy(model), tiny.tokenizer(), "tiny")
    tapped = {} if family == "standalone" else {"taps": [1, 2, 4], "start": "random"}
    drafter = tiny.drafter(family, target, depth=5, **tapped | options)  # served shorter than it was trained
    for weight in drafter.parameters():
        weight.data = weight.data.bfloat16().float()

    def agreement():
        command = export(name, "transformers", tmp_path / "out", target)
        rounds = drafts_of_generate(command, model, TOKENS)
        assert len(rounds) >= 10
        return sum(draft == our_draft(drafter, target, text)[0] for text, draft in rounds) / len(rounds)

    name = saved(drafter, tmp_path, target)
    assert agreement() == 1
    if family == "standalone":
        assert AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == target.tokenizer.get_vocab()
        return
    drafter.taps = (2, 3, 5)
    saved(drafter, tmp_path, target)
    drafter.taps = (1, 2, 4)
    assert agreement() < 0.5


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
@torch.no_grad()
def test_a_pruned_target_is_the_target_with_layers_skipped(architecture):
    model = tiny.model(architecture)
    for skipped in (model.transformer.h if architecture == "gpt2" else model.model.layers)[1:3]:
        skipped.forward = lambda hidden, *_, **__: hidden
    pruned = Standalone(prune(tiny.model(architecture), [0, 3]), tiny.target(architecture))
    tokens = torch.tensor([TOKENS])
    torch.testing.assert_close(pruned.model(tokens).logits, model(tokens, use_cache=False).logits)


def test_serving_commands_keep_odd_folder_names_as_text(tmp_path):
    name, out = saved(tiny.drafter("eagle3", tiny.target()), tmp_path), tmp_path / "it's $(here)"
    speculation = json.loads(shlex.split(export(name, "vllm", out))[-1])
    assert speculation == {"model": str(out), "method": "eagle3", "num_speculative_tokens": 3}
    config = tmp_path / "drafter/config.json"
    config.write_text(config.read_text().replace('"argmax"', '"sampled"'))
    sampled = {"draft_sample_method": "probabilistic", "rejection_sample_method": "block"}
    assert json.loads(shlex.split(export(name, "vllm", out))[-1]) == speculation | sampled
    words = shlex.split(export(name, "sglang", out))
    flags = dict(zip(words[2::2], words[3::2], strict=True))
    assert (flags["--speculative-draft-model-path"], flags["--speculative-num-draft-tokens"]) == (str(out), "4")


def test_what_cannot_work_is_refused(tmp_path):
    name = saved(tiny.drafter("eagle3", tiny.target()), tmp_path)
    with pytest.raises(DistillError, match="no transformers export for eagle3"):
        export(name, "transformers", tmp_path / "out")
    with pytest.raises(DistillError, match="something other than an export"):
        export(name, "vllm", tmp_path / "drafter")
    with pytest.raises(DistillError, match="made for another target"):
        Stored(name).load(tiny.target(num_hidden_layers=6))
    tiny.model().save_pretrained(tmp_path / "swapped")
    tiny.tokenizer(swapped=True).save_pretrained(tmp_path / "swapped")
    with pytest.raises(DistillError, match="different ids"):
        Stored(str(tmp_path / "swapped")).load(tiny.target())
    config = tmp_path / "drafter/config.json"
    config.write_text(config.read_text().replace('"argmax"', '"best"'))
    with pytest.raises(DistillError, match="misstates `drafts`"):
        export(name, "vllm", tmp_path / "out")
    config.write_text(config.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(DistillError, match="format version 2"):
        Stored(name)


@pytest.mark.parametrize(
    ("engine", "family", "architecture", "message"),
    [
        ("sglang", "dflash", "gemma3_text", "embeddings scaled"),
        ("transformers", "dflash", "gemma3_text", "embeddings scaled"),
        ("transformers", "dflash", "phi", "output bias"),
        ("llama.cpp", "eagle3", "gemma2", "cannot tap.*drafter.family=standalone`.$"),
        ("vllm", "eagle3", "gemma2", "cannot tap.*drafter.family=standalone`.$"),
        ("vllm", "eagle3", "gemma3", "cannot tap.*or export to sglang.$"),
        ("sglang", "dspark", "granite", "cannot tap.*or export to vllm.$"),
        ("llama.cpp", "standalone", "gpt2", "architecture is gpt2.*convert_hf_to_gguf"),
        ("llama.cpp", "standalone", "mistral", "sliding windows"),
    ],
)
def test_what_an_engine_would_misread_is_refused_before_training_and_after(
    tmp_path, engine, family, architecture, message
):
    target = tiny.target(architecture)
    drafter = Standalone(tiny.model(architecture), target) if family == "standalone" else tiny.drafter(family, target)
    for start in (None, drafter):
        with pytest.raises(DistillError, match=message):
            check_export(ExportSettings(to=engine), family, drafter.taps, target, start)
    with pytest.raises(DistillError, match=message):
        export(saved(drafter, tmp_path, target), engine, tmp_path / "out", target)
    assert [path.name for path in tmp_path.iterdir()] == ["drafter"]


@pytest.mark.parametrize(
    ("architecture", "asked", "engines"),
    [
        ("gemma2", [], []),
        ("gemma3_text", [], ["sglang"]),
        ("llama", ["drafter.family=dflash", "drafter.vocabulary=50"], ["vllm"]),
    ],
)
def test_by_default_a_run_exports_for_the_engines_that_can_run_its_drafter(
    recipe, capsys, architecture, asked, engines
):
    tiny.model(architecture).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    with opened(load_recipe(recipe, ["target.model=model", "output=run", "train.steps=0", *asked])) as stages:
        assert capsys.readouterr().err.count("No export for") == 2 - len(engines)
        stages.train()
        stages.export()
    assert [path.name for path in recipe.parent.glob("run/export/*")] == engines


def test_an_architecture_that_we_do_not_know_is_not_refused():
    target = Target(tiny.model(), tiny.tokenizer(), "tiny")
    target.config.model_type, engines = "of_next_year", ["vllm", "sglang", "llama.cpp"]
    assert check_export(ExportSettings(to=engines), "eagle3", [1, 2, 3], target) == engines


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_default_drafter_exports_for_every_engine_that_runs_its_family(tmp_path, family):
    target, out = tiny.target(), tmp_path / "out"
    drafter, settings = tiny.drafter(family, target), ExportSettings(target_gguf=str(tmp_path / "own.gguf"))
    gguf.write(tmp_path / "own.gguf", "llama", target.config.to_dict(), tiny.model().state_dict(), target, "f16")
    name, engines = saved(drafter, tmp_path), list(layout(family).methods)
    check_export(settings.model_copy(update={"to": engines}), family, drafter.taps, target)
    for engine in engines:  # each replaces the one before, and spares what the user has put beside it
        command = export(name, engine, out, settings=settings)
        (out / "mine.txt").write_text("mine")
        assert len({path.stat().st_mode for path in out.iterdir()}) == 1
        assert str(out) in command and str(tmp_path) not in (out / "README.md").read_text()
        assert (out / "drafter.gguf").exists() == (engine == "llama.cpp") != (out / "model.safetensors").exists()
    assert len(engines) >= 3 and sorted(path.name for path in tmp_path.iterdir()) == ["drafter", "out", "own.gguf"]


@pytest.mark.parametrize(
    ("kind", "refusals"),
    [
        ("original", {}),
        ("specforge", {"llama.cpp": "fc_norm"}),
        ("speculators", {"sglang": "norm_before_residual", "llama.cpp": "norm_output"}),
        ("windowed", {"sglang": "sliding window", "llama.cpp": "sliding window"}),
        ("z-lab", {"llama.cpp": "both causal and bidirectional", "transformers": "sliding window"}),
        ("deepseek", {"sglang": "embedding of its own"}),
    ],
)
def test_a_published_drafter_is_exported_for_the_engines_that_would_read_it_right(tmp_path, kind, refusals):
    target = tiny.target(num_hidden_layers=8)
    name, settings = published.write(tmp_path / kind, kind), ExportSettings(target_gguf=str(tmp_path / "own.gguf"))
    weights = tiny.model(num_hidden_layers=8).state_dict()
    gguf.write(tmp_path / "own.gguf", "llama", target.config.to_dict(), weights, target, "f16")
    drafter = Stored(name).load(target)
    able = [engine for engine in layout(drafter.family).methods if engine not in refusals]
    for engine, reason in refusals.items():
        with pytest.raises(DistillError, match=f"{reason}.*export to {' or '.join(able)}.$"):
            check_export(ExportSettings(to=engine), drafter.family, drafter.taps, target, drafter)
        with pytest.raises(DistillError, match=reason):
            export(name, engine, tmp_path / engine, target)
    for engine in able:
        export(name, engine, tmp_path / engine, target, settings=settings)
        assert f"converted with draft-distill from `.../{kind}`" in (tmp_path / engine / "README.md").read_text()
    served = Stored(str(tmp_path / "vllm")).load(target)
    torch.testing.assert_close(our_draft(served, target)[1][0], our_draft(drafter, target)[1][0], atol=0.1, rtol=0)
    assert json.loads((tmp_path / "vllm/config.json").read_text())["max_position_embeddings"] == 1024


def test_an_mtp_layer_is_served_from_a_copy_of_the_target(tmp_path):
    folder, out = published.write_target(tmp_path / "target", "deepseek_v3"), tmp_path / "out"
    target = load_target(TargetSettings(model=str(folder), dtype="float32"))
    drafter = Stored("mtp").load(target)
    for weight in drafter.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # as if fine-tuned
    check_export(ExportSettings(), "mtp", drafter.taps, target)
    name = saved(drafter, tmp_path, target)
    words = shlex.split(export(name, "vllm", out, target))
    assert words[2] == str(out) and json.loads(words[-1]) == {"method": "mtp", "num_speculative_tokens": 3}
    assert f"--model-path {out} --speculative-algorithm NEXTN" in export(name, "sglang", out, target)

    load, generate = export(name, "transformers", out, target).splitlines()
    scope = {"transformers": transformers}
    exec(load, scope)
    scope["target"]._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4.*"]  # it looks for the real model's 61
    rounds = drafts_of_generate(f"\n{generate}", scope["target"], TOKENS)
    assert len(rounds) >= 10 and all(draft == our_draft(drafter, target, text)[0][:1] for text, draft in rounds)
    with pytest.raises(DistillError, match="holds what is to be exported"):
        export("mtp", "vllm", out, load_target(TargetSettings(model=str(out))))


def test_commands_respect_how_the_target_was_loaded(tmp_path):
    settings = TargetSettings(model="a/base", adapter="a/lora\nls", revision="v1", template_args={"think": False})
    target = Target(tiny.model(), tiny.tokenizer(), settings)
    name = saved(tiny.drafter("eagle3", target), tmp_path, target)
    for engine in ("vllm", "sglang", "llama.cpp"):
        note, *lines = export(name, engine, tmp_path / engine, target).splitlines()
        assert "a/base with the adapter a/lora ls" in note and shlex.split(lines[-1])[-1] == '{"think": false}'
        assert "MERGED_MODEL" in "".join(lines) and "a/base" not in "".join(lines) and "v1" not in lines[-1].split()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_an_export_reads_back_beside_a_bfloat16_target(tmp_path, family):
    name = saved(tiny.drafter(family, tiny.target()), tmp_path)
    assert "vllm serve" in export(
        name, "vllm", tmp_path / "out", Target(tiny.model().bfloat16(), tiny.tokenizer(), "t")
    )


@pytest.mark.parametrize("fault", ["rows", "taps", "overflow"])
def test_an_export_that_reads_back_wrong_is_not_kept(tmp_path, monkeypatch, fault):
    drafter = tiny.drafter("eagle3", tiny.target(), start="random")
    export(saved(drafter, tmp_path), "vllm", tmp_path / "out")
    before, write = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}, gguf.write

    def faulty(path, kind, config, tensors, target, precision, taps):
        changed = tensors["fc.weight"].flip(0) if fault == "rows" else tensors["fc.weight"]
        head = tensors["lm_head.weight"] * (1e6 if fault == "overflow" else 1)
        tensors = tensors | {"fc.weight": changed, "lm_head.weight": head}
        write(path, kind, config, tensors, target, precision, (1, 1, 3) if fault == "taps" else taps)

    monkeypatch.setattr(gguf, "write", faulty)
    with pytest.raises(DistillError, match="cannot hold" if fault == "overflow" else "not kept"):
        export(str(tmp_path / "drafter"), "llama.cpp", tmp_path / "out")
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def test_a_target_that_we_cannot_write_is_left_to_the_converter(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    target = Target(tiny.model(), tokenizer, "some/model")
    name = saved(tiny.drafter("dspark", target), tmp_path, target)
    reason, convert, serve = export(name, "llama.cpp", tmp_path / "out", target).splitlines()
    assert reason.startswith("# We cannot write this target as GGUF: its tokenizer")
    assert shlex.split(convert)[2:4] == ["--remote", "some/model"]
    assert shlex.split(convert)[-1] == shlex.split(serve)[2] == str(tmp_path / "out/target.gguf")
    (tmp_path / "out/target.gguf").write_text("the converter's, which the next export must spare")
    export(name, "llama.cpp", tmp_path / "out", target)
    with pytest.raises(DistillError, match="Cannot read"):
        export(name, "llama.cpp", tmp_path / "b", target, settings=ExportSettings(target_gguf=shlex.split(serve)[2]))
    wide = tiny.model(hidden_size=64)
    gguf.write(tmp_path / "wide.gguf", "llama", wide.config.to_dict(), wide.state_dict(), tiny.target(), "f16")
    with pytest.raises(DistillError, match="is not a GGUF of some/model"):
        check_export(ExportSettings(to="llama.cpp", target_gguf=str(tmp_path / "wide.gguf")), "dspark", [1], target)


def test_the_command_finds_the_target_or_is_told_it(tmp_path, target_folder):
    name = saved(tiny.drafter("dflash", tiny.target()), tmp_path, Target(tiny.model(), tiny.tokenizer(), "/gone/a/b"))
    words = ["export", name, "--to", "SGLang", "--out", str(tmp_path / "out")]
    assert "name it with --target" in str(CliRunner().invoke(app, words).exception)
    words += ["--target", str(target_folder)]
    assert "1 to 3 tokens" in str(CliRunner().invoke(app, [*words, "--draft-tokens", "4"]).exception)
    printed = CliRunner().invoke(app, [*words, "--draft-tokens", "2"]).stdout
    assert f"--model-path {target_folder}" in printed and "--speculative-num-draft-tokens 3" in printed


@pytest.mark.parametrize(
    ("width", "theirs", "ours"),
    [(576, (9, 3, 64), (9, 3, 64)), (5120, (24, 4, 256), (40, 8, 128)), (2560, (32, 32, 80), (40, 40, 64))],
)
def test_heads_are_ones_that_engines_run(width, theirs, ours):
    target = SimpleNamespace(head=Head(torch.empty(0, width)), attention=theirs, served_positions=4096)
    shape = Shape.of(target)
    assert (shape.num_attention_heads, shape.num_key_value_heads, shape.head_dim) == ours


@pytest.mark.parametrize("family", ["dflash", "standalone", "mtp"])
def test_an_export_holds_nothing_private_and_still_finds_its_target(tmp_path, family):
    folder = (
        published.write_target(tmp_path / "hush/mine", "deepseek_v3") if family == "mtp" else tmp_path / "hush/mine"
    )
    if family != "mtp":
        tiny.model().save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    for file in (".env", "trainer_state.json", "train.jsonl"):
        (folder / file).write_text("hush")
    (folder / "LICENSE").write_text("Terms")
    target = load_target(TargetSettings(model=str(folder), dtype="float32", system="Say hush."))
    drafter = tiny.drafter(family, target) if family == "dflash" else None
    name = saved(drafter or Stored("mtp" if family == "mtp" else str(folder)).load(target), tmp_path, target)
    assert not [path for path in (tmp_path / "drafter").iterdir() if b"hush" in path.read_bytes()]
    for engine in layout(family).methods:
        command = formats_export.export(name, engine, tmp_path / engine)
        assert not [path for path in (tmp_path / engine).iterdir() if b"hush" in path.read_bytes()]
        assert engine != "vllm" or family == "mtp" or str(folder) in command
    assert (tmp_path / "vllm/LICENSE").exists() == (family == "mtp")
    assert formats_export.target_of(Stored(str(tmp_path / "vllm"))).name == str(folder)


def test_a_drafter_remembers_what_its_folder_leaves_out(tmp_path, target_folder, monkeypatch, capsys):
    def remembered(folder):
        settings = distill.load(tmp_path / folder).target.settings
        return settings.model, settings.system

    for system in ("Say hush.", "Say more."):
        target = load_target(TargetSettings(model=str(target_folder), dtype="float32", system=system))
        saved(tiny.drafter("dflash", target), tmp_path / system, target)
    (tmp_path / "Say hush.").rename(tmp_path / "run")
    shutil.copytree(tmp_path / "run/drafter", tmp_path / "Say more./drafter", dirs_exist_ok=True)
    monkeypatch.setattr("sys.prefix", "/another/installation")
    assert remembered("Say more./drafter") == (str(target_folder), None)  # not another drafter's
    assert "trained under a system prompt" in capsys.readouterr().err

    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "another machine"))
    assert remembered("run/drafter") == (str(target_folder), "Say hush.")
    config = json.loads((path := tmp_path / "Say more./drafter/config.json").read_text())
    del config["distill"]["withheld"]  # as 0.1.0 wrote it
    config["distill"]["target"] |= {"model": str(target_folder), "system": "Say less."}
    path.write_text(json.dumps(config))
    assert remembered("Say more./drafter") == (str(target_folder), "Say less.")
    assert "system prompt" not in capsys.readouterr().err


def test_on_another_machine_an_export_asks_for_its_target(tmp_path, target_folder, monkeypatch):
    target = load_target(TargetSettings(model=str(target_folder), dtype="float32"))
    name = saved(tiny.drafter("dflash", target), tmp_path, target)
    for engine in ("vllm", "transformers"):
        export(name, engine, tmp_path / engine, target)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "elsewhere"))
    with pytest.raises(DistillError, match=r"no model folder.*--target"):
        formats_export.target_of(Stored(str(tmp_path / "vllm")))
    with pytest.raises(DistillError, match="Name the drafter that it was made from"):
        Stored(str(tmp_path / "transformers"))


def test_a_drafter_cannot_choose_whose_code_an_export_runs(tmp_path):
    stored = Stored(saved(tiny.drafter("standalone", tiny.target()), tmp_path))
    with pytest.raises(DistillError, match="own code, name it with --target"):
        formats_export.target_of(stored, trust_remote_code=True)


@pytest.mark.parametrize("folder", ["drafter", "out"])
def test_saving_again_spares_the_users_files_and_an_edited_card(tmp_path, folder):
    def write(drafter):
        export(saved(drafter, tmp_path), "vllm", tmp_path / "out")
        return (tmp_path / folder / "model.safetensors").read_bytes()

    first = write(tiny.drafter("standalone", tiny.target()))
    (tmp_path / folder / ".git").mkdir()
    mine = [tmp_path / folder / name for name in (".git/HEAD", "tokens.txt", "README.md")]
    for path in mine:
        path.write_text("mine")
    for _ in range(2):
        assert write(tiny.drafter("eagle3", tiny.target())) != first
    assert {path.read_text() for path in mine} == {"mine"} and not (tmp_path / folder / "tokenizer.json").exists()


def test_a_stop_while_an_export_is_replaced_never_mixes_two_drafters(tmp_path, monkeypatch):
    target, out, move = tiny.target(num_hidden_layers=6), tmp_path / "out", os.replace
    names = [saved(tiny.drafter("eagle3", target, taps=[1, 2, n]), tmp_path / str(n), target) for n in (3, 4)]

    def held():
        files = out / "config.json", out / "model.safetensors"
        return [path.read_bytes() for path in files] if files[1].exists() else None

    (tmp_path / ".out.partial").mkdir()  # as a kill leaves it, just after the first export has appeared
    out.mkdir()
    whole, seen = [export(name, "vllm", out, target) and held() for name in names], []

    def watched(*paths):
        seen.append(held())
        if len(seen) == stop:
            raise KeyboardInterrupt
        move(*paths)

    for stop in count(1):  # noqa: B007
        seen.clear()
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(os, "rename", watched)
            patch.setattr(os, "replace", watched)
            export(names[0], "vllm", out, target)
            break
        assert held() in (None, *whole)
        export(names[1], "vllm", out, target)
        assert held() == whole[1] and len(list(out.iterdir())) == 3
    assert None in seen and held() == whole[0] and not list(tmp_path.rglob("*.partial"))


def test_tensors_that_cannot_be_written_give_a_plain_error(tmp_path):
    with pytest.raises(OSError, match="Cannot write"), atomic(tmp_path / "weights") as scratch:
        save_file({"x": torch.ones(1)}, scratch / "no" / "folder")
