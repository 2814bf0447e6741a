"""The MTP layer of a target's checkpoint, against transformers' own loader and forward pass."""

import json
from functools import cache
from pathlib import Path

import peer
import published
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from test_drafters import assert_decodes_as_it_trains, train
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import distill
from distill.corpus.batches import Batch
from distill.corpus.states import OnlineStates
from distill.errors import DistillError
from distill.formats.checkpoint import Stored, save_drafter
from distill.formats.mtp import write_back
from distill.sampling import Sampler
from distill.settings import DecodingSettings, TargetSettings
from distill.target.loading import load_target

each_architecture = pytest.mark.parametrize("architecture", published.MTP_TARGETS)
TOKENS = peer.TOKENS[:, :12]


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    return cache(lambda architecture: opened(published.write_target(tmp_path_factory.mktemp("mtp"), architecture)))


def opened(folder):
    return load_target(TargetSettings(model=str(folder), dtype="float32"))


@torch.no_grad()
def reference(folder, anchor=8, depth=3):
    """transformers' logits for the true tokens after the anchor; each further step runs on the layer's own output."""
    main = AutoModelForCausalLM.from_pretrained(folder)
    # What transformers knows only of the released sizes, and of other models.
    main._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.4\."]
    main.config.num_mtp_layers, main.config.mtp_layer_types = 1, ["full_attention"]
    mtp, logits = MtpModel.from_pretrained(main), []
    states = main(TOKENS[:, :anchor], output_hidden_states=True).hidden_states[-1]
    for end in range(anchor + 1, anchor + 1 + depth):
        tokens, positions = TOKENS[:, 1:end], torch.arange(1, end)[None]
        logits.append(mtp(tokens, states, None, positions, None)[1][0, 0])
        states = torch.cat([states, mtp.forward_layer(0, states, positions, None, input_ids=tokens)[:, -1:]], 1)
    return torch.stack(logits)


def ours(drafter, target, anchor=8, depth=3):
    rows = drafter.rows(TOKENS, target.states(TOKENS, drafter.taps).taps, torch.arange(12)[None] == anchor, depth)
    return rows.logits(drafter.head)[0]


@each_architecture
def test_logits_equal_transformers_in_training_and_in_decoding(architecture, targets):
    target = targets(architecture)
    drafter = Stored("mtp").load(target)
    torch.testing.assert_close(ours(drafter, target), reference(target.name), atol=2e-4, rtol=1e-4)
    examples = tiny.examples(target, Sampler(), 3)
    batch = Batch.of(examples, OnlineStates(target, drafter.taps))
    assert_decodes_as_it_trains(drafter, batch, tiny.all_anchors(batch, examples))


@each_architecture
def test_a_tuned_layer_is_written_back_where_transformers_finds_it(architecture, targets, tmp_path):
    target = targets(architecture)
    drafter = Stored("mtp").load(target)
    with torch.autocast("cpu", torch.bfloat16):
        ours(drafter, target).logsumexp(-1).sum().backward()
    for parameter in drafter.parameters():
        parameter.data -= 0.02 * parameter.grad / parameter.grad.abs().max()
    save_drafter(drafter, target, Sampler(), DecodingSettings(), tmp_path / "drafter")
    (tmp_path / "back").mkdir()
    write_back(Stored(str(tmp_path / "drafter")).load(target), target, tmp_path / "back")
    torch.testing.assert_close(reference(tmp_path / "back"), ours(drafter, target), atol=2e-4, rtol=1e-4)
    changed = [
        path.name
        for path in Path(target.name).iterdir()
        if path.read_bytes() != (tmp_path / "back" / path.name).read_bytes()
    ]
    assert changed == ["mtp.safetensors"]
    assert load_file(tmp_path / "back" / changed[0]).keys() == load_file(Path(target.name, changed[0])).keys()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["deepseek_v3", "qwen3_5_text"])
def test_fine_tuning_raises_accepted_length_and_decoding_stays_lossless(architecture, targets, recipe):
    name = targets(architecture).name
    keys = "drafter.family=mtp train.steps=25 train.learning_rate=0.02 sampling.temperature=0 data.validation=0.25"
    train(recipe, [f"target.model={name}", "output=run", *keys.split()])
    metrics = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    lengths = [line["accepted_length"] for line in metrics if "accepted_length" in line]
    assert lengths[-1] > lengths[0] + 0.02
    plain, *drafted = (
        distill.load(drafter, name, "float32", temperature=0).generate("Hi", 12).token_ids
        for drafter in ("none", "mtp", "run/drafter")
    )
    assert drafted == [plain, plain]


def test_a_layer_in_blockwise_fp8_is_read_and_written_back_in_it(targets, tmp_path):
    target, key = opened(published.write_target(tmp_path / "fp8", "deepseek_v3")), "model.layers.4.eh_proj.weight"
    target.config.quantization_config = {"weight_block_size": [24, 16]}
    tensors, scales = load_file(tmp_path / "fp8" / "mtp.safetensors"), torch.arange(1, 9).view(2, 4) / 1000
    codes = (tensors[key] * 100).to(torch.float8_e4m3fn)
    save_file(tensors | {key: codes, f"{key}_scale_inv": scales}, tmp_path / "fp8" / "mtp.safetensors")
    expected = codes.float() * scales[torch.arange(32)[:, None] // 24, torch.arange(64) // 16]
    drafter = Stored("mtp").load(target)
    assert torch.equal(drafter.shipped_weights()[key], expected)
    drafter.model.layers[0].eh_proj.weight.data *= 50
    (tmp_path / "back").mkdir()
    write_back(drafter, target, tmp_path / "back")
    assert load_file(tmp_path / "back" / "mtp.safetensors")[key].dtype == torch.float8_e4m3fn
    again = type(drafter)(target, str(tmp_path / "back")).shipped_weights()[key]
    torch.testing.assert_close(again, 50 * expected, rtol=0.07, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mtp.norm.weight": None}, "lacks"),
        ({"mtp.layers.1.x": torch.ones(1)}, "does not use"),
        ({"mtp.fc.weight": torch.ones(2, 2)}, "not fit"),
    ],
)
def test_a_layer_with_other_tensors_is_refused(change, message, tmp_path):
    target = opened(published.write_target(tmp_path, "qwen3_5_text"))
    tensors = load_file(tmp_path / "mtp.safetensors") | change
    save_file({key: x for key, x in tensors.items() if x is not None}, tmp_path / "mtp.safetensors")
    with pytest.raises(DistillError, match=message):
        Stored("mtp").load(target)


def test_a_target_without_the_layer_is_refused_before_anything_is_generated(recipe):
    with pytest.raises(DistillError, match="no MTP layer"):
        train(recipe, ["drafter.family=mtp", "output=run"])
    assert not Path("run").exists()
