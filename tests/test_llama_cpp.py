"""Exports in a real llama-server, started with the command that `distill export` prints."""

import json
import re
import shlex
import subprocess
import sys
import time
from functools import cache

import gguf
import llama
import numpy as np
import peer
import published
import pytest
import tiny
import torch
from test_endpoint import question
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX
from typer.testing import CliRunner

import distill
from distill.cli import app
from distill.decoding.loop import Decoder
from distill.drafters.standalone import Standalone
from distill.errors import DistillError
from distill.evaluation.endpoint import Endpoint
from distill.evaluation.live import measure
from distill.files import bundled
from distill.formats.checkpoint import Stored, save_drafter
from distill.formats.export import export
from distill.sampling import Sampler
from distill.settings import DecodingSettings, ExportSettings, TargetSettings
from distill.target.loading import load_target

pytestmark = pytest.mark.slow
DEPTH, AGREEMENT = 3, 0.9
PROMPTS = [prompt * 3 for prompt in tiny.prompts(4)]
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"rope_theta": 100.0, "original_max_position_embeddings": 32}
TAPPED = [
    ("eagle3", {}),
    ("eagle3", {"vocabulary": 40}),
    ("dflash", {}),
    ("dflash", {"causal": False, "vocabulary": 40}),
    ("dspark", {"causal": False}),
    ("dspark", {"vocabulary": 40}),
]


@pytest.fixture(scope="module")
def stored_target(tmp_path_factory):
    llama.binary()

    @cache
    def make(architecture="llama", layers=6):
        folder = tmp_path_factory.mktemp(architecture)
        tiny.model(architecture, num_hidden_layers=layers).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return load_target(TargetSettings(model=str(folder), dtype="float32"))

    return make


def exported(drafter, target, folder, **settings):
    """The arguments of the printed command."""
    save_drafter(drafter, target, Sampler(0.0), DecodingSettings(draft_tokens=DEPTH), folder / "drafter")
    command = export(str(folder / "drafter"), "llama.cpp", folder / "out", target, ExportSettings(**settings))
    program, *arguments = shlex.split(command)
    assert program == "llama-server"
    return arguments


def greedy(server, prompt, count):
    return server.post("/completion", prompt=prompt, n_predict=count, temperature=0, return_tokens=True)["tokens"]


def served_rounds(arguments):
    """Each round's text so far and the tokens that the server drafted, which it shows only in its log."""
    with llama.serving(*arguments, "--verbose") as server:
        for prompt in PROMPTS:
            start = server.log.stat().st_size
            tokens = greedy(server, prompt, 40)
            deadline = time.monotonic() + 30
            while "stop processing" not in (log := server.log.read_bytes()[start:].decode(errors="replace")):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            drafted, done = [int(token) for token in re.findall(r"draft candidate +0, pos +\d+: +(\d+)", log)], 1
            for draft in (drafted[i : i + DEPTH] for i in range(0, len(drafted), DEPTH)):
                if done + DEPTH >= len(tokens):  # the last drafts are cut short
                    break
                yield prompt + tokens[:done], draft
                done += 1 + next((d for d in range(DEPTH) if draft[d] != tokens[done + d]), DEPTH)


@torch.no_grad()
def our_draft(drafter, target, text):
    tokens, rows, session = torch.tensor([text]), slice(0, 1), drafter.session(1, len(text) + 2 * DEPTH)
    session.observe(rows, tokens, target.states(tokens[:, :-1], drafter.taps).taps, torch.tensor([len(text) - 1]))
    return session.propose(rows, DEPTH, None, tiny.chance()).tokens[0].tolist()


def agreement(arguments, drafter, target):
    """The share of the server's drafts that are ours, token for token."""
    same = [draft == our_draft(drafter, target, text) for text, draft in served_rounds(arguments)]
    assert len(same) >= 30
    print(f"{sum(same)} of {len(same)} rounds agree")
    return sum(same) / len(same)


@pytest.mark.parametrize(("family", "options"), TAPPED)
def test_the_server_drafts_as_we_do_and_not_with_taps_shifted_by_one(tmp_path, stored_target, family, options):
    target = stored_target()
    drafter = tiny.drafter(family, target, taps=[1, 2, 4], start="random", **options)
    assert agreement(exported(drafter, target, tmp_path), drafter, target) >= AGREEMENT
    drafter.taps = (2, 3, 5)
    shifted = exported(drafter, target, tmp_path)
    drafter.taps = (1, 2, 4)
    assert agreement(shifted, drafter, target) < AGREEMENT / 2


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_server_drafts_as_we_do_from_the_default_start(tmp_path, stored_target, family, architecture):
    target = stored_target(architecture)
    drafter = tiny.drafter(family, target)
    assert agreement(exported(drafter, target, tmp_path), drafter, target) >= AGREEMENT


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("original", {}),
        ("original", {"rope_scaling": LLAMA3_ROPE | SHORT}),
        ("original", {"rope_scaling": peer.YARN}),
        ("speculators", {"norm_output": False, "transformer_layer_config": published.EAGLE}),
        ("z-lab", {"is_causal": True}),
        ("z-lab", {"is_causal": False, "rope_scaling": peer.YARN}),
        ("deepseek", {}),
        ("deepseek", {"sample_from_anchor": False}),
        ("deepseek", {"markov_rank": 0}),
    ],
)
def test_the_server_drafts_as_we_do_with_a_published_drafter(tmp_path, stored_target, kind, config):
    target, heads = (
        stored_target(layers=8),
        [name for name in published.tensors(kind) if name.startswith(("mar", "con"))],
    )
    name = published.write(tmp_path / kind, kind, config, dict.fromkeys(heads if "markov_rank" in config else ()))
    arguments = shlex.split(export(name, "llama.cpp", tmp_path / "out", target, draft_tokens=DEPTH))[1:]
    assert agreement(arguments, Stored(name).load(target), target) >= AGREEMENT


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_q8_0_drafter_serves_beside_the_users_own_target(tmp_path, stored_target, family):
    target = stored_target()
    own, drafter = llama.target_gguf(target.name, tmp_path / "own.gguf"), tiny.drafter(family, target)
    arguments = exported(drafter, target, tmp_path, gguf="q8_0", target_gguf=str(own))
    assert arguments[1] == str(own) and not (tmp_path / "out/target.gguf").exists()
    kinds = {x.name: x.tensor_type.name for x in gguf.GGUFReader(tmp_path / "out/drafter.gguf").tensors}
    assert kinds["blk.0.ffn_up.weight"] == "Q8_0" and kinds.get("fc.weight", "F32") == "F32"
    assert agreement(arguments, drafter, target) >= 0.7  # rounding turns some of a random model's near ties


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 16}),
        ("llama", {"rope_parameters": LLAMA3_ROPE | SHORT}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 32.0} | SHORT}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}}),
        ("mistral", {"sliding_window": None, "vocab_size": 288}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_a_targets_gguf_has_its_probabilities(tmp_path, monkeypatch, architecture, options):
    monkeypatch.setitem(tiny.ARCHITECTURES, "qwen2", {})
    model, prompt = tiny.model(architecture, **options), PROMPTS[2] * 3
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    tiny.tokenizer().save_pretrained(tmp_path)
    with llama.serving("-m", llama.target_gguf(tmp_path, tmp_path / "target.gguf")) as server:
        reply = server.post(
            "/completion", prompt=prompt, n_predict=1, n_probs=20, logit_bias=[[40, 99.0]]
        )  # a whole letter
    top = reply["completion_probabilities"][0]["top_logprobs"]
    expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[[x["id"] for x in top]]
    assert [x["logprob"] for x in top] == pytest.approx(expected.tolist(), abs=0.05)


@pytest.mark.parametrize(
    ("split", "whole_words"),
    [(None, False), ("digits", False), (PRETOKENIZE_REGEX, False), (TikTokenConverter().pattern, True)],
    ids=["gpt-2", "smollm", "qwen2", "llama-bpe"],
)
def test_the_server_reads_text_as_the_tokenizer_does(tmp_path, split, whole_words):
    texts = (bundled("data") / "seed-prompts.jsonl").read_text(encoding="utf-8").splitlines()
    texts += ["I'LL pay   12345.67 €,\n\n\t ok?\r\n  2024  <think>日本語 🙂</s>"] * 50
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split in (None, "digits"))]
    if split:
        first = pre_tokenizers.Digits(True) if split == "digits" else pre_tokenizers.Split(Regex(split), "isolated")
        steps.insert(0, first)
    backend = Tokenizer(models.BPE(ignore_merges=whole_words))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()  # learnt without splitting, so that a wrong split shows
    learning = trainers.BpeTrainer(vocab_size=900, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet)
    backend.train_from_iterator([text.replace("<", " ") for text in texts], learning)
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    if whole_words:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.add_tokens(["<think>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=tiny.TEMPLATE
    )
    tokenizer.save_pretrained(tmp_path)
    tiny.model(vocab_size=928).save_pretrained(tmp_path)
    text, chat = "\n".join(texts[:-49:10] + texts[-1:]), [{"role": "user", "content": "Hi"}]
    with llama.serving("-m", llama.target_gguf(tmp_path, tmp_path / "target.gguf")) as server:
        assert server.post("/tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
        shown = server.post("/apply-template", messages=chat)["prompt"]
        rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        assert server.post("/tokenize", content=shown, add_special=True)["tokens"] == tokenizer.encode(
            rendered, add_special_tokens=False
        )


def convert(*arguments):
    """llama.cpp's converter knows tokenizers by a list of hashes, which the tiny one is not on."""
    script = (
        "import sys; sys.path.insert(0, 'gguf-py'); import conversion.base, convert_hf_to_gguf;"
        "conversion.base.TextModel.get_vocab_base_pre = lambda *_: 'gpt-2'; convert_hf_to_gguf.main()"
    )
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, cwd=llama.binary().parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


def test_drafters_serve_beside_a_hybrid_target_that_the_printed_conversion_writes(tmp_path):
    llama.binary()
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
    layers = {"layer_types": ["linear_attention", "full_attention"] * 3, "full_attention_interval": 2}
    tiny.model("qwen3_5_text", num_hidden_layers=6, rope_parameters=rope, **layers).save_pretrained(tmp_path / "t")
    tiny.tokenizer().save_pretrained(tmp_path / "t")
    (tmp_path / "t/merges.txt").write_text("no ne")
    target = load_target(TargetSettings(model=str(tmp_path / "t"), dtype="float32"))
    for family in ("dspark", "eagle3"):
        drafter = tiny.drafter(family, target, start="random")
        save_drafter(drafter, target, Sampler(0.0), DecodingSettings(draft_tokens=DEPTH), tmp_path / "drafter")
        _, conversion, serving = export(str(tmp_path / "drafter"), "llama.cpp", tmp_path / "out", target).splitlines()
        if not (tmp_path / "out/target.gguf").exists():
            convert(*shlex.split(conversion)[2:], "--no-mtp")
        assert agreement(shlex.split(serving)[1:], drafter, target) >= 0.8  # more of EAGLE-3's near ties turn here


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_llama_cpps_own_converter_writes_the_same_file(tmp_path, stored_target, family):
    target = stored_target()
    drafter = tiny.drafter(family, target, vocabulary=40 if family in ("eagle3", "dspark") else None)
    exported(drafter, target, tmp_path)
    options = ["--target-model-dir", target.name, "--outtype", "f16", "--outfile", tmp_path / "theirs.gguf"]
    convert(tmp_path / "drafter", *options)
    ours, theirs = (gguf.GGUFReader(tmp_path / name) for name in ("out/drafter.gguf", "theirs.gguf"))
    tensors = {x.name: x.data for x in ours.tensors}
    assert set(tensors) == {x.name for x in theirs.tensors}
    for tensor in theirs.tensors:
        np.testing.assert_array_equal(tensors[tensor.name].astype(tensor.data.dtype), tensor.data, tensor.name)
    kind = theirs.fields["general.architecture"].contents()
    keys = [key for key in theirs.fields if key.startswith((kind, "tokenizer.ggml.token", "tokenizer.ggml.mask"))]
    assert {key: ours.fields[key].contents() for key in keys} == {key: theirs.fields[key].contents() for key in keys}


def test_the_servers_counters_give_our_accepted_length(tmp_path, stored_target, monkeypatch):
    target = stored_target()
    model = tiny.model(num_hidden_layers=6)
    model.model.layers[-1].mlp.down_proj.weight.data.zero_()  # a drafter that is often right
    drafter = Standalone(model, target)
    prompts = [question(f"Count to {n}.", "More.") for n in range(6)]
    arguments = exported(drafter, target, tmp_path)
    ours = measure(Decoder(target, Sampler(0.0), target.stop_tokens, drafter), target, prompts, 80, 0)
    with llama.serving(*arguments, "--api-key", "sesame") as server:
        with pytest.raises(DistillError, match="DISTILL_API_KEY"):
            Endpoint(server.url).measure(target, prompts, Sampler(0.0), 80, 0, DEPTH)
        monkeypatch.setenv("DISTILL_API_KEY", "sesame")
        theirs = Endpoint(f"{server.url}/v1/").measure(target, prompts, Sampler(0.0), 80, 0, DEPTH)
        sampled = Endpoint(server.url).measure(target, prompts, Sampler(1.0, 20, 0.9, 0.01, 1.1), 80, 0, DEPTH + 2)
    assert ours["accepted_length"] > 1.2
    assert theirs["accepted_length"] == pytest.approx(ours["accepted_length"], rel=0.03)
    assert theirs["acceptance_by_depth"] == pytest.approx(ours["acceptance_by_depth"], abs=0.03)
    assert theirs["tokens"] == pytest.approx(ours["tokens"], rel=0.1)
    assert (theirs["engine"], theirs["notes"]) == ("llama.cpp", []) and "sesame" not in json.dumps(theirs)
    assert sampled["accepted_length"] < theirs["accepted_length"] and "--draft-tokens" in sampled["notes"][0]


def test_a_server_without_counters_or_drafter_is_named_so(tmp_path, stored_target):
    target = stored_target()
    path, prompts = llama.target_gguf(target.name, tmp_path / "t.gguf"), [question("Hi")]
    with llama.serving("-m", path) as server, pytest.raises(DistillError, match="only with --metrics"):
        Endpoint(server.url)
    with llama.serving("-m", path, "--metrics") as server:
        plain = Endpoint(server.url).measure(target, prompts, Sampler(0.0), 20, 0, DEPTH)
    assert plain["accepted_length"] == 1 and plain["tokens_per_second"] > 0 and "drafted nothing" in plain["notes"][0]


def test_a_run_exports_for_the_server_and_eval_measures_it(recipe, tmp_path):
    llama.binary()
    distill.run(recipe, ["export.to=llama.cpp", "output=run"])
    card = (tmp_path / "run/export/llama.cpp/README.md").read_text()
    words = shlex.split(card.splitlines()[-1])[1:]
    with llama.serving(*(f"run/export/llama.cpp/{x}" if x.endswith(".gguf") else x for x in words)) as server:
        options = "--drafter run/drafter --prompts eval.jsonl --temperature 0 --dtype float32 --out served"
        shown = CliRunner().invoke(app, ["eval", *options.split(), "--endpoint", server.url], catch_exceptions=False)
    report = json.loads((tmp_path / "served/report.json").read_text())
    assert "The server gave" in shown.output and report["endpoint"]["rounds"] > 20
    assert report["endpoint"]["accepted_length"] == pytest.approx(report["accepted_length"], rel=0.03)
