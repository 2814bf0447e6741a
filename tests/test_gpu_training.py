"""Training on a CUDA device, against the CPU."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from test_distributed import launcher
from test_objectives import MEAN_ALPHA, PROGRESS, case
from test_training import SAMPLER, gradients, trainer

from distill.drafters.base import Rows
from distill.objectives.chunk import Columns, Labels
from distill.objectives.formulas import parse
from distill.objectives.fused import Objective
from distill.sampling import Sampler
from distill.target.loading import Target

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def moved(head):
    return replace(head, weight=head.weight.to(DEVICE), bias=None if head.bias is None else head.bias.to(DEVICE))


@pytest.mark.parametrize("name", ["kl", "ce + reverse_kl + jsd + lk + bv"])
def test_the_compiled_loss_equals_the_plain_one(name):
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    sampler = Sampler(0.7, top_k=20)
    objective, (rows, labels, columns) = (
        Objective(parse(name), sampler, 0.8, "sampled", MEAN_ALPHA, PROGRESS),
        case(True, sampler),
    )
    leaves = rows.hidden, rows.extra, rows.extra_weight
    copies = [x.detach().to(DEVICE).requires_grad_() for x in leaves]
    expected, alpha = objective(rows, labels, columns)
    found, found_alpha = objective(
        Rows(*copies),
        Labels(*(x.to(DEVICE) for x in (labels.tokens, labels.valid, labels.position, labels.final))),
        Columns(moved(columns.student), moved(columns.teacher), columns.ids.to(DEVICE)),
    )
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    torch.testing.assert_close(
        (found, found_alpha, *torch.autograd.grad(found, copies)),
        (expected, alpha, *torch.autograd.grad(expected, leaves)),
        atol=1e-4, rtol=1e-3, check_device=False,
    )  # fmt: skip


def on_device(dtype, **options):
    return Target(tiny.model(**options).to(DEVICE, dtype), tiny.tokenizer(), "tiny")


@pytest.mark.parametrize("family", ["eagle3", "dspark"])
def test_bfloat16_gradients_point_the_way_of_float32_ones(family):
    examples = tiny.examples(tiny.target(), SAMPLER, 40)
    exact, rounded = (trainer(family, on_device(d), examples=examples) for d in (torch.float32, torch.bfloat16))
    rounded.drafter.load_state_dict(exact.drafter.state_dict())
    (loss, expected), (found_loss, found) = (gradients(made, examples[:16]) for made in (exact, rounded))
    assert found_loss == pytest.approx(loss, rel=0.05)
    for name, gradient in expected.items():
        assert found[name].dtype == torch.float32
        assert torch.cosine_similarity(found[name].flatten(), gradient.flatten(), 0) > 0.9, name


def test_training_in_bfloat16_gets_as_far_as_in_float32():
    shape = {"vocab_size": 24, "spread": 0.08}
    examples, losses = tiny.examples(tiny.target(**shape), SAMPLER, 32, 24), []
    for dtype in (torch.float32, torch.bfloat16):
        made = trainer("eagle3", on_device(dtype, **shape), None, examples, noise=1.0, steps=30, learning_rate=0.01)
        losses.append([made.step(examples[:12])["loss"] for _ in range(30)])
    exact, rounded = losses
    assert rounded[-1] < 0.7 * rounded[0] and rounded[-1] < exact[-1] + 0.15 * exact[0]


@pytest.mark.parametrize("config", ["ddp", "fsdp2", "zero3"])
def test_a_whole_run_on_the_gpus(recipe, config):
    count = min(2, torch.cuda.device_count())
    run = "-m", "distill", "run", recipe, "target.dtype=bfloat16"
    process = launcher(config, "--num_processes", count, *run, environment={})
    said = process.communicate()[0]
    assert process.returncode == 0, said
    assert json.loads(Path("runs/tiny/report.json").read_text())["hardware"] == torch.cuda.get_device_name()
