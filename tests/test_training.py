import copy
import json

import pytest
import tiny
import torch

from distill.corpus.states import OnlineStates
from distill.corpus.store import Example
from distill.errors import DistillError
from distill.sampling import Sampler
from distill.settings import DecodingSettings, LossSettings, TrainSettings
from distill.target.loading import Target
from distill.training.checkpoint import Checkpoints
from distill.training.loop import Lesson, Trainer
from distill.training.optimizer import MOMENTUM, Optimizer, Rule
from distill.training.vocabulary import choose_served, token_mass

SAMPLER = Sampler(0.7)


def trainer(family="eagle3", target=None, loss=None, examples=None, depth=3, noise=0.05, **settings):
    target = target or tiny.target()
    drafter = tiny.drafter(family, target, noise=noise)
    examples, source = examples or tiny.examples(target, SAMPLER, 40), OnlineStates(target, drafter.taps)
    lesson = Lesson(
        target, SAMPLER, examples[8:] or examples, examples[:8], source, token_mass(target, examples, source)
    )
    train = TrainSettings(**{"batch_tokens": 48, "validations": 2} | settings)
    return Trainer(drafter, lesson, train, LossSettings(**loss or {}), DecodingSettings(draft_tokens=depth), 0)


def optimizer_at(rate, model, name, dtype):
    optimizer = Optimizer(model, Rule(name, 0.1, dtype))
    for group in optimizer.param_groups:
        group["lr"] = rate
    return optimizer


def gradients(made, examples):
    """Of one step, as the optimiser gets them."""
    found = {}
    made.parallel.optimizer.step = lambda: found.update(
        {n: p.grad for n, p in made.drafter.named_parameters() if p.requires_grad}
    )
    return made.step(examples)["loss"], found


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_accumulation_changes_neither_loss_nor_gradients(family):
    examples = tiny.examples(tiny.target(), SAMPLER, 5)
    whole, apart = (gradients(trainer(family, loss={"name": "lk+bv"}, micro_tokens=n), examples) for n in (4096, 1))
    assert whole[0] == pytest.approx(apart[0], rel=1e-5)
    torch.testing.assert_close(whole[1], apart[1], atol=1e-5, rtol=1e-3)
    assert all(gradient.any() for gradient in whole[1].values())


def test_the_loss_is_a_mean_over_tokens_not_over_micro_batches():
    short, long = Example.of([5, 6], [7]), Example.of([8, 9], [10, 11, 12])
    one, three, both = (
        gradients(trainer(depth=1, micro_tokens=1), batch)[0] for batch in ([short], [long], [short, long])
    )
    assert both == pytest.approx((one + 3 * three) / 4, rel=1e-5) and both != pytest.approx((one + three) / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "optimizer"), [*((family, "muon") for family in tiny.FAMILIES), ("eagle3", "adamw")]
)
def test_training_raises_accepted_length_and_keeps_the_best(tmp_path, family, optimizer):
    target = tiny.target(vocab_size=24, spread=0.08)
    examples = tiny.examples(target, SAMPLER, 128, 24)
    made = trainer(
        family,
        target,
        None,
        examples,
        noise=1.0,
        steps=40 if optimizer == "muon" else 100,
        batch_tokens=200,
        optimizer=optimizer,
        learning_rate=0.01,
    )
    made.run(Checkpoints(tmp_path))
    records = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    lengths = [record["accepted_length"] for record in records if "accepted_length" in record]
    assert len(lengths) == 3 and max(lengths) > lengths[0] + 0.1
    assert made.accepted_length(made.drafter) == max(lengths)


def test_a_ruined_drafter_is_not_the_one_kept(tmp_path):
    made = trainer("standalone", steps=4, learning_rate=0.5)
    start = copy.deepcopy(made.drafter.learned())
    made.run(Checkpoints(tmp_path))
    torch.testing.assert_close(made.drafter.learned(), start, atol=0, rtol=0)


@pytest.mark.parametrize(("family", "options"), [("eagle3", {}), ("dspark", {}), ("standalone", {"on_policy": 0.5})])
def test_ten_steps_equal_five_a_restart_and_five_bit_for_bit(tmp_path, family, options):
    def make():
        return trainer(family, loss={"name": "lk", "shortlist": 1}, steps=10, save_steps=5, **options)

    make().run(Checkpoints(tmp_path / "whole"))
    first = make()
    step = first.step
    first.step = lambda examples: step(examples) if first.state.step < 7 else pytest.exit("killed")
    with pytest.raises(pytest.exit.Exception):
        first.run(Checkpoints(tmp_path / "resumed"))
    make().run(Checkpoints(tmp_path / "resumed"))
    whole, resumed = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("whole", "resumed"))
    torch.testing.assert_close(whole["weights"], resumed["weights"], atol=0, rtol=0)
    logs = [(tmp_path / name / "metrics.jsonl").read_text().splitlines() for name in ("whole", "resumed")]
    assert [json.loads(line).get("loss") for line in logs[0]] == [json.loads(line).get("loss") for line in logs[1]]


def test_budgets_in_epochs_and_minutes(tmp_path, monkeypatch):
    by_epochs = trainer(epochs=2)
    by_epochs.run(Checkpoints(tmp_path / "a"))
    assert 64 <= by_epochs.state.examples < 70
    by_time = trainer(minutes=1)
    monkeypatch.setattr("time.monotonic", lambda: 10.1 * by_time.state.step + 1e-9 * next(ticks))
    ticks = iter(range(1, 10**6))
    by_time.run(Checkpoints(tmp_path / "b"))
    assert by_time.state.step == by_time.state.validated_step == 6


def test_master_weights_keep_updates_that_bfloat16_would_round_away():
    target = Target(tiny.model().bfloat16(), tiny.tokenizer(), "tiny")
    made = trainer(target=target, optimizer="adamw", learning_rate=1e-4)
    made.step(list(made.lesson.training[:4]))
    weight = made.drafter.midlayer.post_attention_layernorm.weight
    optimizer, weight.data[:] = optimizer_at(1e-4, made.drafter, "adamw", torch.bfloat16), 1
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert weight.tolist() == pytest.approx([0.99] * 32, abs=1e-5)


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_the_optimiser_steps_like_those_of_torch(name):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(24, 40, bias=False), torch.nn.Linear(40, 16, bias=False))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    reference = {
        "muon": torch.optim.Muon(theirs.parameters(), 0.01, 0.1, MOMENTUM, adjust_lr_fn="match_rms_adamw"),
        "adamw": torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.95), weight_decay=0.1),
    }[name]
    optimizer = optimizer_at(0.01, ours, name, torch.float32)
    for _ in range(5):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimizer.step()
        reference.step()
    for key, expected in theirs.state_dict().items():  # torch's Muon orthogonalises in bfloat16
        assert (ours.state_dict()[key] - expected).norm() < (0.03 if name == "muon" else 1e-5) * (
            expected - start[key]
        ).norm()


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    made = trainer(steps=3)
    made.drafter.fc.weight.data[0, 0] = torch.nan
    with pytest.raises(DistillError, match="not finite at step 1"):
        made.run(Checkpoints(tmp_path))


def test_on_policy_text_is_the_drafters_and_its_labels_the_targets():
    made = trainer("standalone", noise=1.0, on_policy=1.0, depth=1, loss={"name": "kl", "temperature": 1.0})
    given = list(made.lesson.training[:3])
    written = made._rewrite(given)
    assert [e.prompt for e in written] == [e.prompt for e in given]
    assert not any(torch.equal(a.tokens, b.tokens) for a, b in zip(written, given, strict=True))
    with torch.no_grad():
        p, q = (
            torch.cat([model(e.tokens[None].long()).logits[0, :-1][e.trained[1:]] for e in written]).log_softmax(-1)
            for model in (tiny.model(), made.drafter.model)
        )
    assert gradients(made, given)[0] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-4)


@pytest.mark.parametrize(
    ("lengths", "expected"), [({64: 1.2, 128: 1.6, 258: 1.6}, 128), ({64: 1, 128: 1.5, 258: 2}, 258)]
)
def test_the_served_vocabulary_weighs_coverage_against_cost(monkeypatch, lengths, expected):
    monkeypatch.setattr("distill.training.vocabulary.SMALLEST_SERVED", 64)
    drafter = tiny.drafter("eagle3", tiny.target())
    assert choose_served(drafter, tiny.target(), torch.rand(258), 3, lambda trial: lengths[len(trial.head)]) == expected
    assert drafter.vocabulary is None
