"""Our side of the benchmarks: `python with_ours.py TASK JOB`."""

import json
import time
from argparse import Namespace
from functools import cache
from unittest import mock

import torch
from side import clock, measure, serve
from torch.nn.utils.rnn import pad_sequence
from torch.utils import flop_counter

from distill.corpus.batches import Batch
from distill.corpus.store import Example
from distill.drafters import family_class
from distill.objectives.chunk import Labels
from distill.pipeline import opened
from distill.recipe import load_recipe
from distill.sampling import Sampler
from distill.settings import DecodingSettings, DrafterSettings, LossSettings, TargetSettings, TrainSettings
from distill.target.loading import load_target
from distill.target.model import States
from distill.training.loop import Lesson, Trainer
from distill.training.memory import kept_pages
from distill.training.vocabulary import draw_sample


def trainer_for(job: Namespace) -> tuple[Trainer, list[list[Example]]]:
    """A trainer on the job's batches, whose states lie in memory as the peers' do."""
    torch.manual_seed(0)
    target = load_target(TargetSettings(model=job.target, dtype=job.dtype), layers=False)
    target.embedding.sum(), target.head.weight.sum()  # reads mapped files now, so that their pages count as weights
    groups = torch.load(job.batches, job.device)
    given = [x for group in groups for x in group]
    examples = [Example(x["tokens"].cpu(), x["trained"].cpu(), offset=i) for i, x in enumerate(given)]

    def source(some: list[Example]) -> States:
        parts = ([given[example.offset][part] for example in some] for part in ("taps", "final"))
        return States(*(pad_sequence(rows, batch_first=True) for rows in parts))

    counts = torch.cat([x["tokens"] for x in given]).bincount(minlength=len(target.head)) + 0.01
    mass, options = counts / counts.sum(), dict(job.options)
    settings = DrafterSettings(taps=job.taps, start="random")
    sample = cache(lambda: draw_sample(examples[:1], source, mass))
    drafter = family_class(job.family).create(target, settings, job.depth, sample)
    if size := options.pop("vocabulary", None):
        drafter.restrict(mass.topk(size).indices)
    if job.anchors:  # as many as the peers take
        drafter.choose_anchors = lambda x, _, generator: x[torch.randperm(len(x), generator=generator)[: job.anchors]]
    lesson, remaining = Lesson(target, Sampler(), examples, [], source, mass), iter(examples)
    train = TrainSettings(steps=100, depth=job.depth)
    trainer = Trainer(drafter, lesson, train, LossSettings(**options), DecodingSettings(), 0)
    return trainer, [[next(remaining) for _ in group] for group in groups]


def steps(job: Namespace) -> dict:
    trainer, batches = trainer_for(job)
    with kept_pages():  # as in `Trainer.run`
        result = measure(lambda examples: trainer.step(examples)["loss"], batches, trainer.drafter, job)
    if job.count_flops:
        with flop_counter.FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter:
            trainer.step(batches[-1])
        result["last_step_flops"] = counter.get_total_flops()
        result["machine_flops"] = product_rate(job)
    return result


def plain_steps(job: Namespace) -> dict:
    """The same drafter and loss as anyone would first write them: whole logits, autograd, and torch's optimisers."""
    trainer, batches = trainer_for(job)
    drafter, target, generator = trainer.drafter, trainer.lesson.target, torch.Generator().manual_seed(0)
    named = dict(drafter.named_parameters())
    matrices = {
        name: named.pop(name) for name, x in list(named.items()) if "markov" not in name and min(x.shape) > 1 < x.ndim
    }
    optimizers = torch.optim.Muon(matrices.values()), torch.optim.AdamW(named.values(), fused=True)
    decay = drafter.depth_decay ** torch.arange(job.depth, device=job.device)

    def step(examples: list[Example]) -> float:
        batch = Batch.of(examples, trainer.lesson.source)
        candidates = (example.trained[2:].nonzero()[:, 0] + 1 for example in examples)
        anchors = batch.mark([drafter.choose_anchors(x, job.depth, generator) for x in candidates])
        labels = Labels.of(batch.tokens, batch.trained, batch.states.final, anchors, job.depth)
        with target.autocast():
            rows = drafter.rows(batch.tokens, batch.states.taps, anchors, job.depth)
            log_q = rows.logits(drafter.head).float().log_softmax(-1)
            positions, index = labels.position.unique(return_inverse=True)
            log_p = target.head(labels.final[positions]).float().log_softmax(-1)[index]
        divergence = torch.nn.functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)
        loss = (divergence * labels.valid * decay / decay.sum()).sum(1).mean()
        drafter.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
        return loss.item()

    return measure(step, batches, drafter, job)


def race(job: Namespace) -> dict:
    """`distill train` once the target and the corpus are there, with the budget counted in CPU time."""
    with opened(load_recipe(job.recipe, job.overrides)) as run, mock.patch("time.monotonic", time.process_time):
        began = time.process_time()
        run.train()
        seconds = time.process_time() - began
    last = json.loads((run.output.folder / "metrics.jsonl").read_text().splitlines()[-1])
    return {"seconds": seconds, "tokens": last["tokens"]}


def product_rate(job: Namespace) -> float:
    """Operations a second in the best of several large matrix products."""
    a, b = torch.randn(2, *[2048 if job.device == "cpu" else 8192] * 2, device=job.device).to(getattr(torch, job.dtype))
    times = []
    for _ in range(5):
        began = clock(job.device)
        torch.nn.functional.linear(a, b)
        times.append(clock(job.device) - began)
    return 2 * len(a) ** 3 / min(times)


UNCOUNTED = {  # products on a CPU that torch's counter does not know; the arguments are shapes
    torch.ops.mkldnn._linear_pointwise: lambda x, weight, *_, **__: 2 * x.numel() * weight[0],
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: 4 * q.numel() * k[2],
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, q, k, *__, **___: (
        10 * q.numel() * k[2]
    ),
}

if __name__ == "__main__":
    serve(steps, plain_steps, race)
