import numpy as np
import pytest
import tiny
import torch
from test_decoding import GREEDY, near_copy

import distill
from distill.decoding import tuning
from distill.decoding.loop import Decoder
from distill.drafters.ngram import Ngram
from distill.settings import DecodingSettings


def costing(monkeypatch, per_token, per_step=0.0):
    """A machine on which each verified token, and each step of the drafter, costs a known share of a pass."""

    def seconds(decoder):
        shape = decoder.settings
        return 1 + (per_token * (shape.tree_nodes or shape.draft_tokens) + per_step * shape.draft_tokens) * bool(
            decoder.drafter
        )

    monkeypatch.setattr(tuning, "time_rounds", lambda decoders, *_: [np.array([seconds(d)]) for d in decoders])
    monkeypatch.setattr(tuning, "PROMPTS", 2)
    monkeypatch.setattr(tuning, "REPLY_TOKENS", 33)


@pytest.mark.parametrize(
    ("noise", "per_token", "per_step", "expected"),
    [(0.03, 1.1, 0, None), (0, 0.05, 0, (0, 7)), (0.03, 0.001, 0.001, (31, 7))],
)
def test_the_shape_follows_the_costs(noise, per_token, per_step, expected, monkeypatch):
    costing(monkeypatch, per_token, per_step)
    tuned = tuning.tune(Decoder(tiny.target(), GREEDY, set(), near_copy("llama", tiny.target(), noise)))
    assert (tuned.drafter and (tuned.settings.tree_nodes, tuned.settings.draft_tokens)) == expected


def test_a_recurrent_target_gets_a_chain_or_nothing():
    target = tiny.target("qwen3_5_text")
    assert not tuning.tune(Decoder(target, GREEDY, set(), Ngram())).settings.tree_nodes


def test_the_choice_is_kept_and_made_only_when_untold(target_folder, tmp_path, monkeypatch):
    tiny.model().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    costing(monkeypatch, 0.05)
    first = distill.load(tmp_path, target_folder, "float32").generate("Hello", 17)
    assert first.rounds == 2
    monkeypatch.setattr(tuning, "time_rounds", None)
    assert distill.load(tmp_path, target_folder, "float32").generate("Hello", 17).rounds == 2
    told = distill.load(tmp_path, target_folder, "float32", draft_tokens=1).generate("Hello", 17)
    assert (told.rounds, told.token_ids) == (8, first.token_ids)
    with torch.no_grad():
        tiny.model(seed=3).save_pretrained(tmp_path)
    with pytest.raises(TypeError):  # another drafter in the same folder is measured anew
        distill.load(tmp_path, target_folder, "float32").generate("Hello", 17)


def test_following_a_text_finds_the_rounds_that_decoding_it_takes():
    target, settings = tiny.target(), DecodingSettings(tree_nodes=9, draft_tokens=4)
    decoder = Decoder(target, GREEDY, set(), near_copy("llama", target, 0.02), settings)
    (reply,) = decoder.generate(tiny.prompts(1), 30, tiny.chance())
    assert any(reply.ranks) and tuning._follow(decoder, [reply])[:-1] == reply.ranks[:-1]
