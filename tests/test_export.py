import copy
import json
import shlex
from types import SimpleNamespace

import pytest
import tiny
import torch
from engine import Engine
from safetensors.torch import load_file
from test_drafters import VARIANTS
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from distill.decoding.loop import Decoder
from distill.drafters.layers import Shape, rotate
from distill.drafters.standalone import Standalone, prune
from distill.errors import DistillError
from distill.formats.checkpoint import Stored, save_drafter
from distill.formats.export import export
from distill.sampling import Sampler
from distill.settings import DecodingSettings
from distill.target.head import Head
from distill.target.loading import Target

TOKENS = tiny.prompts(3)[2]


def saved(drafter, folder, target=None):
    save_drafter(drafter, target or tiny.target(), Sampler(0.7), DecodingSettings(), folder / "drafter")
    return str(folder / "drafter")


@torch.no_grad()
def our_draft(drafter, target):
    tokens, rows, session = torch.tensor([TOKENS]), slice(0, 1), drafter.session(1, 40)
    session.observe(rows, tokens, target.states(tokens[:, :-1], drafter.taps).taps, torch.tensor([len(TOKENS) - 1]))
    drafted = session.propose(rows, 3, None, tiny.chance()).tokens
    logits = [session.first(rows, 3), *(session.next(rows, drafted[:, d], d) for d in range(2))]
    return drafted[0].tolist(), torch.cat(logits)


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
            export(saved(drafter, tmp_path, target), engine, tmp_path / "out")
        return
    export(saved(drafter, tmp_path, target), engine, tmp_path / "out")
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
    opened = Stored(saved(drafter, tmp_path)).load(tiny.target())
    assert type(opened) is type(drafter)
    torch.testing.assert_close(our_draft(opened, tiny.target()), our_draft(drafter, tiny.target()))


def test_the_vocabulary_map_holds_offsets_and_the_config_follows_the_target(tmp_path):
    target = tiny.target("qwen3", max_position_embeddings=4096)
    drafter = tiny.drafter("eagle3", target)
    drafter.restrict(torch.tensor([9, 2, 5]))
    export(saved(drafter, tmp_path, target), "vllm", tmp_path / "out")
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


def test_transformers_drafts_with_a_standalone_export_as_we_do(tmp_path):
    target, model = tiny.target(), tiny.model()
    export(saved(tiny.drafter("standalone", target), tmp_path), "transformers", tmp_path / "out")
    assistant, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    assert AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == target.tokenizer.get_vocab()
    assistant.generation_config.update(
        num_assistant_tokens=3, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0
    )
    decoder = Decoder(target, Sampler(0.0), {1}, Stored(str(tmp_path / "out")).load(target))
    (reply,) = decoder.generate([TOKENS], 30, tiny.chance())
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    start = torch.tensor([TOKENS + reply.tokens[:1]])  # transformers drafts in its prefill too
    text = model.generate(start, assistant_model=assistant, max_new_tokens=29, do_sample=False)
    assert text[0].tolist() == TOKENS + reply.tokens
    assert len(passes) == len(reply.accepted) < 25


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
    config.write_text(config.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(DistillError, match="format version 2"):
        Stored(name)


def test_sglang_is_refused_a_block_drafter_for_a_target_that_scales_its_embedding(tmp_path):
    target = tiny.target("gemma3_text")
    name = saved(tiny.drafter("dflash", target), tmp_path, target)
    with pytest.raises(DistillError, match="embeddings scaled"):
        export(name, "sglang", tmp_path / "out")
    assert "dflash" in export(name, "vllm", tmp_path / "out")


@pytest.mark.parametrize(
    ("width", "theirs", "ours"),
    [(576, (9, 3, 64), (9, 3, 64)), (5120, (24, 4, 256), (40, 8, 128)), (2560, (32, 32, 80), (40, 40, 64))],
)
def test_heads_are_ones_that_engines_run(width, theirs, ours):
    target = SimpleNamespace(head=Head(torch.empty(0, width)), attention=theirs, position_limit=4096)
    shape = Shape.of(target)
    assert (shape.num_attention_heads, shape.num_key_value_heads, shape.head_dim) == ours
