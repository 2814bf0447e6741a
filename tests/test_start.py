"""The closed-form start copies from the context before any training."""

import pytest
import tiny
import torch
from torch.nn.utils.rnn import pad_sequence

from distill.corpus.batches import Batch
from distill.corpus.store import Example
from distill.drafters import family_class
from distill.settings import DrafterSettings
from distill.target.loading import Target
from distill.target.model import States
from distill.training.vocabulary import draw_sample

WIDE = {"hidden_size": 256, "head_dim": 64, "max_position_embeddings": 32_768, "spread": 0.02}


def wide_target(tied):
    model = tiny.model(tie_word_embeddings=tied, **WIDE)
    if not tied:  # as in trained models, the head is related to the embedding but lies in another basis
        embedding = model.model.embed_tokens.weight.data
        model.lm_head.weight.data = (embedding + 0.02 * torch.randn_like(embedding)) @ torch.linalg.qr(
            torch.randn(256, 256)
        ).Q
    return Target(model, tiny.tokenizer(), "tiny")


def with_previous_token(target, taps):
    """Trained models keep the previous token in their states, as a block drafter's start needs; random ones do not.

    To stay quick, the target sees a long text in pieces.
    """

    def states(examples):
        tokens = pad_sequence([example.tokens.long() for example in examples], batch_first=True)
        pieces = [target.states(piece, taps) for piece in tokens.split(256, 1)]
        found = States(torch.cat([x.taps for x in pieces], 1), torch.cat([x.final for x in pieces], 1))
        for row, example in zip(found.taps, examples, strict=True):
            row[1 : len(example), 0] = target.embedding[example.tokens[:-1].long()]
        return found

    return states


@torch.no_grad()
def share_copied(family, tied, start, gap):
    """A phrase comes `gap` tokens after itself, or after another. How often does its next token gain the most?"""
    target, kind, settings = wide_target(tied), family_class(family), DrafterSettings(start=start)
    source = with_previous_token(target, kind.choose_taps(target, settings))
    corpus = [Example.of([0], torch.randint(258, (gap + 90,)).tolist()) for _ in range(8000 // (gap + 90) + 1)]
    sample = draw_sample(corpus, source, torch.ones(258) / 258)
    drafter, filler = kind.create(target, settings, 3, lambda: sample), torch.randint(200, 258, (gap,)).tolist()
    phrase, other = torch.randperm(200)[:80].view(2, 40).tolist()
    texts = [Example.of(first + filler + phrase[:2], phrase[2:]) for first in (phrase, other)]
    batch = Batch.of(texts, source)
    rows = drafter.rows(batch.tokens, batch.states.taps, tiny.all_anchors(batch, texts), 1)
    repeated, new = rows.logits(drafter.head)[:, 0].chunk(2)
    return float(((repeated - new).argmax(-1) == torch.tensor(phrase[2:])).float().mean())


@pytest.mark.parametrize(
    ("tied", "gap"),
    [(True, 10), (False, 10), pytest.param(False, 30_000, marks=pytest.mark.slow)],
    ids=["tied", "untied", "far"],
)
@pytest.mark.parametrize("family", ["eagle3", "dspark"])
def test_an_untrained_drafter_continues_a_repeat(family, tied, gap):
    assert share_copied(family, tied, "copying", gap) > 0.6


def test_a_random_start_does_not():
    assert share_copied("eagle3", False, "random", 10) < 0.1
