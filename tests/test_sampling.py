import pytest
import tiny
import torch
import transformers as hf

from distill.sampling import Sampler
from distill.settings import SamplingSettings
from distill.target.loading import Target


@pytest.mark.parametrize("spread", [0.3, 4.0], ids=["flat", "peaked"])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 1, 0), (20, 1, 0), (0, 0.9, 0), (0, 1, 0.1), (400, 0.8, 0.02)]
)
def test_probabilities_equal_those_of_transformers(spread, top_k, top_p, min_p):
    torch.manual_seed(0)
    logits, history = spread * torch.randn(8, 1000), torch.randint(1000, (8, 200))
    expected = hf.LogitsProcessorList(
        [
            hf.RepetitionPenaltyLogitsProcessor(1.3),
            hf.TemperatureLogitsWarper(0.7),
            hf.TopKLogitsWarper(top_k or 1000),
            hf.TopPLogitsWarper(top_p),
            hf.MinPLogitsWarper(min_p),
        ]
    )(history, logits.clone()).softmax(-1)
    sampler = Sampler(0.7, top_k, top_p, min_p, 1.3)
    seen = torch.zeros(8, 1000, dtype=torch.bool).scatter(1, history, True)
    torch.testing.assert_close(sampler.probs(sampler.penalise(logits, seen)), expected)


def test_draws_follow_their_weights_and_never_hit_a_zero():
    weights = torch.tensor([0.0, 1.0, 0.0, 2.0, 5.0, 0.0])
    shares = tiny.chance().draw(weights.expand(100_000, -1)).bincount(minlength=6) / 100_000
    assert shares.tolist() == pytest.approx((weights / 8).tolist(), abs=0.006)
    assert shares[weights == 0].sum() == 0
    assert tiny.chance().coin(torch.full((100_000,), 0.3)).float().mean() == pytest.approx(0.3, abs=0.006)


def test_defaults_come_from_the_generation_config():
    model = tiny.model()
    target = Target(model, tiny.tokenizer(), "tiny")
    assert target.sampler(SamplingSettings()) == Sampler(0.0)
    model.generation_config.update(do_sample=True, temperature=0.6, top_p=0.9)
    assert target.sampler(SamplingSettings(top_k=5)) == Sampler(0.6, top_k=5, top_p=0.9)
