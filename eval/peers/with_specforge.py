"""SpecForge's side of the benchmarks. Runs in its own environment: `python with_specforge.py TASK JOB`.

Examples go through one at a time, its default batch, and their gradients are accumulated.
"""

import json
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from importlib.util import find_spec
from unittest import mock

import torch
from side import measure, serve
from specforge.algorithms.common.dflash_family_model import OnlineDSparkModel
from specforge.modeling.auto import AutoDraftModel, AutoDraftModelConfig
from specforge.optimizer import BF16Optimizer
from specforge.utils import padding
from transformers import AutoModelForCausalLM

SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
DECAY = 0.8  # by depth, as in its EAGLE-3 strategy


def drafter(target: torch.nn.Module, **config: object) -> torch.nn.Module:
    config |= {key: getattr(target.config, key) for key in (*SHAPE, "max_position_embeddings")} | {"pad_token_id": 0}
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(config), file=file, flush=True)
        return AutoDraftModel.from_config(AutoDraftModelConfig.from_file(file.name)).to(target.dtype)


def eagle3(job: Namespace, target: torch.nn.Module, backend: str) -> tuple[torch.nn.Module, Callable]:
    if no_kernel := not find_spec("triton"):  # its loss is a Triton kernel, with a compiled reference beside it
        sys.modules["triton"] = sys.modules["triton.language"] = mock.MagicMock()
        from specforge.core import loss

        del sys.modules["triton"], sys.modules["triton.language"]
    from specforge.algorithms.eagle3 import model as module

    if no_kernel:
        module.LogSoftmaxLoss = Namespace(apply=loss._compute_loss)
    size = target.config.vocab_size
    model = drafter(target, architectures=["LlamaForCausalLMEagle3"], num_hidden_layers=1, draft_vocab_size=size)
    model.freeze_embedding()
    model.lm_head.requires_grad_(False)  # it trains its head by default; the others do not
    unrolled, head = module.OnlineEagle3Model(model, job.depth, backend), target.lm_head

    def loss_of(x: dict) -> torch.Tensor:
        tokens, final, trained = (padding(x[key], left=False) for key in ("tokens", "final", "trained"))
        losses = unrolled(
            tokens, torch.ones_like(trained), head(final), trained[..., None].long(), x["taps"].flatten(2)
        )
        return sum(DECAY**depth * value for depth, value in enumerate(losses[0]))

    return model, loss_of


def dspark(job: Namespace, target: torch.nn.Module, backend: str) -> tuple[torch.nn.Module, Callable]:
    options = dict(job.options)
    heads = {"markov_rank": options.pop("markov_rank"), "enable_confidence_head": True}
    heads |= {"confidence_head_with_markov": True, "mask_token_id": job.mask_token}
    model = drafter(
        target,
        architectures=["DSparkDraftModel"],
        num_hidden_layers=options.pop("num_layers"),
        num_target_layers=target.config.num_hidden_layers,
        block_size=job.depth,
        dflash_config=heads | {"target_layer_ids": [tap - 1 for tap in job.taps]},
    )
    model.config._attn_implementation = backend
    ends = target.lm_head, target.model.embed_tokens
    online = OnlineDSparkModel(model, *ends, job.mask_token, job.depth, backend, job.anchors, **options)
    return model, lambda x: online(x["tokens"], x["taps"].flatten(2), x["trained"].float(), x["final"])[0]


def steps(job: Namespace) -> dict:
    torch.manual_seed(0)
    target = AutoModelForCausalLM.from_pretrained(job.target, dtype=getattr(torch, job.dtype))
    target = target.to(job.device).requires_grad_(False)
    target.lm_head.weight.sum()  # reads the mapped file now, so that its pages count as weights
    backend = "flex_attention" if (job.device, job.family) == ("cuda", "dspark") else "sdpa"
    model, loss_of = {"eagle3": eagle3, "dspark": dspark}[job.family](job, target, backend)
    optimizer = BF16Optimizer(model.to(job.device).train(), lr=1e-4)

    def step(examples: list[dict]) -> float:
        total = 0.0
        for example in examples:
            loss = loss_of({key: x[None] for key, x in example.items()}) / len(examples)
            loss.backward()
            total += loss.item()
        optimizer.step()
        return total

    return measure(step, torch.load(job.batches, job.device), model, job)


if __name__ == "__main__":
    serve(steps)
