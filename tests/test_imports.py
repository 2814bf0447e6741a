"""Published drafters: opened, decoded, fine-tuned, and refused. test_peers.py holds their logits to their trainers'."""

import json
from pathlib import Path

import peer
import published
import pytest
import tiny
import torch
from safetensors.torch import load_file
from test_drafters import assert_decodes_as_it_trains, train
from test_graphs import facts, replays  # noqa: F401

from distill.corpus.batches import Batch
from distill.corpus.states import OnlineStates
from distill.decoding.loop import Decoder
from distill.errors import DistillError
from distill.formats.checkpoint import Stored, save_drafter
from distill.sampling import Sampler
from distill.settings import DecodingSettings


def target():
    return tiny.target(num_hidden_layers=8)


@pytest.fixture(scope="module")
def target_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    tiny.model(num_hidden_layers=8).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def logits(name):
    drafter = Stored(str(name)).load(target())
    anchors = torch.arange(40)[None] > 0
    return drafter.rows(peer.TOKENS, target().states(peer.TOKENS, drafter.taps).taps, anchors, 3).logits(drafter.head)


@pytest.mark.parametrize(
    ("kind", "family", "taps"),
    [
        ("original", "eagle3", (2, 4, 5)),
        ("specforge", "eagle3", (2, 4, 5)),
        ("speculators", "eagle3", (1, 4, 7)),
        ("windowed", "eagle3", (2, 4, 5)),
        ("z-lab", "dflash", (2, 6)),
        ("deepseek", "dspark", (2, 6)),
    ],
)
def test_an_import_decodes_as_it_trains(kind, family, taps, tmp_path):
    drafter = Stored(published.write(tmp_path, kind)).load(target())
    assert (drafter.family, drafter.taps, drafter.shape.max_position_embeddings) == (family, taps, 1024)
    examples = tiny.examples(target(), Sampler(), 3)
    batch = Batch.of(examples, OnlineStates(target(), taps))
    assert_decodes_as_it_trains(drafter, batch, tiny.all_anchors(batch, examples))


@pytest.mark.parametrize("kind", ["speculators", "z-lab"])
def test_an_import_drafts_inside_a_graph_as_outside(kind, tmp_path, replays):  # noqa: F811
    drafter = Stored(published.write(tmp_path, kind)).load(target()).freeze(torch.float32)
    decoder = Decoder(target(), Sampler(0.0), set(), drafter, DecodingSettings(draft_tokens=3), 4)
    eager, count = decoder.generate(tiny.prompts(3), 12, tiny.chance()), replays()
    assert facts(decoder.generate(tiny.prompts(3), 12, tiny.chance())) == facts(eager)
    assert count


@pytest.mark.parametrize("kind", ["original", "speculators", "z-lab", "deepseek"])
def test_a_warm_start_keeps_the_vocabulary_and_the_logits_until_it_trains(kind, recipe, tmp_path):
    start = published.write(tmp_path / "start", kind)
    train(recipe, [f"drafter.init={start}", "train.steps=0", "output=still"])
    assert torch.equal(logits("still/drafter"), logits(start))
    train(recipe, [f"drafter.init={start}", "train.learning_rate=0.01", "output=moved"])
    lengths = [json.loads(line).get("accepted_length") for line in Path("moved/metrics.jsonl").read_text().splitlines()]
    assert len(set(lengths) - {None}) > 1
    given, saved = published.tensors(kind), load_file("moved/drafter/model.safetensors")
    for frozen in ("d2t", "t2d", "lm_head.weight", "embed_tokens.weight"):
        assert (frozen in saved) == (frozen in given)
        assert frozen not in given or torch.equal(saved[frozen], given[frozen])


def test_pickled_shards_read_as_one_file_does(tmp_path):
    whole = logits(published.write(tmp_path, "original"))
    items = list(torch.load(tmp_path / "pytorch_model.bin").items())
    (tmp_path / "pytorch_model.bin").unlink()
    for i in range(2):
        torch.save(dict(items[i::2]), tmp_path / f"{i}.bin")
    index = {name: f"{i % 2}.bin" for i, (name, _) in enumerate(items)}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    assert torch.equal(logits(tmp_path), whole)
    (tmp_path / "1.bin").unlink()
    with pytest.raises(DistillError, match=r"1\.bin"):
        logits(tmp_path)


def test_a_vocabulary_map_may_come_in_any_order(tmp_path):
    head, ids = published.tensors("original")["lm_head.weight"], peer.KEPT.nonzero()[:, 0]
    turned = {"lm_head.weight": head.roll(7, 0), "d2t": ids.roll(7) - torch.arange(86)}
    plain = published.write(tmp_path / "a", "original")
    assert torch.equal(logits(published.write(tmp_path / "b", "original", weights=turned)), logits(plain))


def test_copies_of_the_targets_tables_are_not_kept(tmp_path):
    copies = {"embed_tokens.weight": target().embedding, "lm_head.weight": target().head.weight}
    drafter = Stored(published.write(tmp_path / "a", "deepseek", weights=copies)).load(target())
    save_drafter(drafter, target(), Sampler(), DecodingSettings(), tmp_path / "b")
    assert not copies.keys() & load_file(tmp_path / "b" / "model.safetensors").keys()


def test_a_mask_embedding_replaces_its_row_and_leaves_the_target_alone(tmp_path):
    table = target().embedding.clone()
    table[257] += 1
    expected = logits(published.write(tmp_path / "a", "z-lab", weights={"embed_tokens.weight": table}))
    assert not torch.allclose(logits(published.write(tmp_path / "b", "z-lab")), expected)
    torch.save({"mask_token_id": 257, "embedding": table[257].clone()}, tmp_path / "b" / "mask_embedding.pt")
    assert torch.equal(logits(tmp_path / "b"), expected)
    assert not torch.equal(target().embedding, table)


@pytest.mark.parametrize(
    ("kind", "config", "weights", "message"),
    [
        ("z-lab", {"architectures": ["DFlash2DraftModel"]}, {}, "DFlash2DraftModel"),
        ("z-lab", {"architectures": ["DominoDraftModel"]}, {}, "DominoDraftModel"),
        ("z-lab", {"architectures": ["Qwen3ForCausalLM"]}, {}, "neither"),
        ("speculators", {"speculators_model_type": "peagle"}, {}, "peagle"),
        ("deepseek", {"markov_head_type": "rnn"}, {}, "markov_head_type: rnn"),
        ("deepseek", {"hidden_act": "gelu"}, {}, "hidden_act: gelu"),
        ("deepseek", {"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, "rope_type: dynamic"),
        ("deepseek", {"rope_parameters": {"partial_rotary_factor": 0.5}}, {}, "partial_rotary_factor"),
        ("deepseek", {"rope_scaling": {"type": "llama3", "factor": 2}}, {}, "low_freq_factor"),
        ("deepseek", {"mask_token_id": 258}, {}, "mask_token_id"),
        ("deepseek", {"block_size": None}, {}, "block_size"),
        ("deepseek", {"intermediate_size": "wide"}, {}, "intermediate_size"),
        ("deepseek", {"target_layer_ids": None}, {}, "target_layer_ids"),
        ("deepseek", {"target_layer_ids": [1, 7]}, {}, "another target"),
        ("deepseek", {"num_target_layers": 36}, {}, "another target"),
        ("deepseek", {"intermediate_size": 10**9}, {}, "do not fit"),
        ("original", {"num_hidden_layers": 2}, {}, "2 layers"),
        ("original", {}, {"midlayer.mlp.up_proj.bias": torch.ones(48)}, "does not use: midlayer.mlp.up_proj.bias"),
        ("original", {}, {"input_norm.weight": torch.ones(96)}, "does not use: input_norm"),
        ("original", {}, {"norm.weight": None}, "lacks tensors: norm.weight"),
        ("original", {}, {"norm.weight": torch.full((32,), torch.nan)}, "not finite"),
        ("original", {}, {"fc.weight": torch.ones(32, 96, dtype=torch.int8)}, "quantised"),
        ("original", {}, {"d2t": None}, "no `d2t`"),
        ("original", {}, {"d2t": torch.full((86,), 200)}, "offsets"),
        ("original", {}, {"d2t": -torch.arange(86)}, "offsets"),
        ("original", {}, {"fc.weight": Path("not a tensor")}, "holds code"),
    ],
)
def test_what_we_would_misread_is_refused(kind, config, weights, message, tmp_path):
    with pytest.raises(DistillError, match=message):
        Stored(published.write(tmp_path, kind, config, weights)).load(target())


@pytest.mark.parametrize(("kind", "file"), [("original", "pytorch_model.bin"), ("z-lab", "model.safetensors")])
@pytest.mark.parametrize("kept", [0, 5, 5000])
def test_weights_that_were_cut_short_are_refused(kind, file, kept, tmp_path):
    published.write(tmp_path, kind)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:kept])
    with pytest.raises(DistillError, match=f"Cannot read .*{file}"):
        logits(tmp_path)


@pytest.mark.parametrize("key", ["target", "target_traits", "sampling", "decoding"])
def test_damaged_notes_are_refused(key, tmp_path):
    save_drafter(tiny.drafter("standalone", target()), target(), Sampler(), DecodingSettings(), tmp_path / "a")
    config = json.loads((tmp_path / "a" / "config.json").read_text())
    config["distill"][key] = [1]
    (tmp_path / "a" / "config.json").write_text(json.dumps(config))
    with pytest.raises(DistillError, match=f"distill.{key}"):
        Stored(str(tmp_path / "a"))


def test_a_config_names_its_target_but_cannot_allow_code(tmp_path, target_folder):
    verifier = {"verifier": {"name_or_path": str(target_folder), "trust_remote_code": True}}
    stored = Stored(published.write(tmp_path / "a", "speculators", {"speculators_config": verifier}))
    assert stored.target == {"model": str(target_folder)}
    save_drafter(stored.load(target()), target(), Sampler(), DecodingSettings(), tmp_path / "b")
    config = json.loads((tmp_path / "b" / "config.json").read_text())
    config["distill"]["target"]["trust_remote_code"] = True
    (tmp_path / "b" / "config.json").write_text(json.dumps(config))
    ours = Stored(str(tmp_path / "b"))
    assert ours.target == ours.notes["target"] == target().remembered()
    config = json.loads((target_folder / "config.json").read_text()) | {"attn_implementation": "owner/kernel"}
    (tmp_path / "b" / "config.json").write_text(json.dumps(config))
    with pytest.raises(DistillError, match="may not bring code"):
        Stored(str(tmp_path / "b"))
