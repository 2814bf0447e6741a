import pytest
import tiny
import torch

from distill import hardware
from distill.errors import DistillError
from distill.settings import TargetSettings
from distill.target.attention import by_products
from distill.target.chat import Chat
from distill.target.loading import Target, load_target

TOKENS = torch.randint(258, (2, 14), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@torch.no_grad()
def test_teacher_logits_and_taps_equal_the_models_own(architecture):
    target, own = tiny.target(architecture), tiny.model(architecture)(TOKENS, output_hidden_states=True)
    states = target.states(TOKENS, (1, 3))
    torch.testing.assert_close(target.head(states.final), own.logits, atol=1e-5 * float(own.logits.abs().max()), rtol=0)
    expected = torch.stack([own.hidden_states[1], own.hidden_states[3]], 2)
    torch.testing.assert_close(states.taps, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@torch.no_grad()
def test_a_rewound_cache_gives_the_uncached_logits_at_every_depth(architecture):
    target, expected = tiny.target(architecture), tiny.model(architecture)(TOKENS[:1]).logits
    assert target.tier == ("single" if architecture == "qwen3_5_text" else "batched")
    for kept in range(1, 5):
        cache, row = target.new_cache(1, 20, 4), slice(0, 1)
        target.extend(cache, row, TOKENS[:1, :6])
        cache.commit(row, torch.tensor([6]))
        target.extend(cache, row, torch.cat([TOKENS[:1, 6 : 6 + kept], TOKENS[1:, : 4 - kept]], 1))
        cache.commit(row, torch.tensor([kept]))
        logits = target.head(target.extend(cache, row, TOKENS[:1, 6 + kept : 10 + kept]).final)
        torch.testing.assert_close(logits, expected[:, 6 + kept : 10 + kept], atol=2e-4, rtol=1e-4)


def test_a_head_that_cannot_be_rebuilt_is_refused_at_load():
    model = tiny.model()

    def bend(_model, _inputs, output):
        output.logits = output.logits + output.logits.sin()

    model.register_forward_hook(bend)
    with pytest.raises(DistillError, match="cannot be rebuilt"):
        Target(model, tiny.tokenizer(), "bent")


def test_the_dtype_follows_the_hardware(monkeypatch):
    cpu = torch.device("cpu")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert hardware.compute_dtype("auto", cpu) == torch.float32
    assert hardware.compute_dtype("bfloat16", cpu) == torch.bfloat16


def test_the_fingerprint_knows_the_weights_in_either_dtype(target_folder):
    prints = {
        load_target(TargetSettings(model=str(target_folder), dtype=d)).fingerprint for d in ("float32", "bfloat16")
    }
    assert prints == {tiny.target().fingerprint} != {tiny.target(seed=1).fingerprint}


def test_a_checkpoint_with_missing_weights_is_refused(tmp_path):
    tiny.model().model.save_pretrained(tmp_path)
    with pytest.raises(DistillError, match="lacks lm_head"):
        load_target(TargetSettings(model=str(tmp_path)))


def test_prompts_are_rendered_as_serving_would():
    tokenizer, chat = tiny.tokenizer(), [{"role": "user", "content": "Hi {{ x }}"}]
    assert Chat(tokenizer).prompt(chat) == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(Chat(tokenizer).open_turn("Write a")) == "<s>u:Write a"
    tokenizer.chat_template = None
    assert tokenizer.decode(Chat(tokenizer).prompt(chat)) == "Hi {{ x }}"


@pytest.mark.parametrize("offset", [0, 60])
def test_attention_in_bfloat16_keeps_small_differences_between_large_scores(offset):
    """Some models add a large bias to their queries and keys."""
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 4, 3, 16), *torch.randn(2, 2, 2, 40, 16)
    q[..., 0] = k[..., 0] = offset
    q, k, v = (x.bfloat16() for x in (q, k, v))
    keys, values = (x.double().repeat_interleave(2, 1) for x in (k, v))
    expected = (q.double() @ keys.mT / 4).softmax(-1) @ values
    assert (by_products(q, k, v, q.new_zeros(2, 1, 3, 40)) - expected).norm() < 0.02 * expected.norm()
