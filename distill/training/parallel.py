"""One optimiser step on any number of processes: replicated by DDP, or sharded by FSDP2 or DeepSpeed's ZeRO.

A drafter is a layer or two that run several times in a pass, so all of it is one sharding unit. Frozen weights are
never sharded. Each wrapper is built here rather than by accelerate, which falls back to DDP without a word, and whose
ZeRO path cannot run Muon.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distill import ranks
from distill.console import say
from distill.corpus.batches import Batch
from distill.drafters.base import Drafter
from distill.errors import DistillError
from distill.objectives.chunk import Columns, Labels
from distill.objectives.fused import Objective
from distill.target.model import LanguageModel
from distill.training.launch import STRATEGIES, strategy
from distill.training.optimizer import Optimizer, Rule

Sums = tuple[Tensor, Tensor, Tensor]
MOST_NORM = 1.0  # of the gradient


class Student(nn.Module):
    """The drafter and its loss in one forward pass, which is what distributed wrappers need."""

    def __init__(self, drafter: Drafter, objective: Objective, depth: int, target: LanguageModel) -> None:
        super().__init__()
        self.drafter, self.objective, self.depth, self.autocast = drafter, objective, depth, target.autocast

    def forward(self, batch: Batch, anchors: Tensor, columns: Columns) -> Sums:
        """The loss summed over the anchors; by depth, the sum of the rows' acceptance rates and their number."""
        # Processes wait for each other's gradients, so every tensor must get one, used or not, and in one order.
        nothing = 0 * sum(p.flatten()[0] for p in self.trained()) if ranks.size() > 1 else 0
        with self.autocast():
            rows = self.drafter.rows(batch.tokens, batch.states.taps, anchors, self.depth)
        labels = Labels.of(batch.tokens, batch.trained, batch.states.final, anchors, self.depth)
        loss, alpha = self.objective(rows, labels, columns)
        return loss + nothing, (alpha * labels.valid).sum(0), labels.valid.sum(0)

    def trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]


class Replicated:
    """Every process holds everything."""

    def __init__(self, student: Student, rule: Rule) -> None:
        self.student, self.optimizer = student, Optimizer(student, rule)
        self.module: Any = student
        if ranks.size() > 1:
            self.module = nn.parallel.DistributedDataParallel(
                student, broadcast_buffers=False, init_sync=False, gradient_as_bucket_view=True
            )

    def backward(self, inputs: tuple[Batch, Tensor, Columns], weight: float, last: bool) -> Sums:
        """Adds `weight` times the gradient of one micro-batch to the step's, which is summed over the processes."""
        with self.module.no_sync() if not last and hasattr(self.module, "no_sync") else nullcontext():
            sums = self.module(*inputs)
            (sums[0] * (weight * ranks.size())).backward()  # every wrapper takes the mean
        return sums

    def step(self, rate: float) -> bool:
        """Clips and applies the gradient. Returns whether it was finite."""
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        return self._apply()

    def _apply(self) -> bool:
        norm: Any = nn.utils.clip_grad_norm_(self.student.trained(), MOST_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return math.isfinite(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)

    def whole(self) -> AbstractContextManager[Any]:
        """While this lasts, the drafter can be read and run like any other. All processes must enter it."""
        return nullcontext()

    def weights(self) -> dict[str, Tensor]:
        """A whole copy of what the drafter has learned."""
        drafter = self.student.drafter
        names = list(drafter.learned())  # not further down: FSDP2 shards again for a state dict
        with self.whole():
            return {name: attrgetter(name)(drafter).detach().to("cpu", copy=True) for name in names}

    def release(self, weights: dict[str, Tensor]) -> None:
        """Gives the drafter plain parameters again, with these values."""
        drafter = self.student.drafter
        for name, old in list(drafter.named_parameters(remove_duplicate=False)):
            if old.requires_grad:
                owner, _, leaf = name.rpartition(".")
                setattr(drafter.get_submodule(owner), leaf, nn.Parameter(weights[name].to(old.device)))


class FullySharded(Replicated):
    def __init__(self, student: Student, rule: Rule) -> None:
        from torch.distributed.fsdp import fully_shard

        frozen = {parameter for parameter in student.parameters() if not parameter.requires_grad}
        mesh = dist.device_mesh.init_device_mesh(student.trained()[0].device.type, (ranks.size(),))
        self.student, self.module = student, fully_shard(student, mesh=mesh, ignored_params=frozen)
        self.optimizer = Optimizer(student, rule, "rows")
        _require(all(hasattr(p, "placements") for p in student.trained()))

    @contextmanager
    def whole(self) -> Iterator[None]:
        self.module.unshard()
        yield
        self.module.reshard()


class Zero(Replicated):
    def __init__(self, student: Student, rule: Rule, stage: int) -> None:
        import deepspeed

        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        # On a CPU it would compile a shared-memory kernel first: that needs g++, and a killed build hangs later runs.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.student, self.optimizer, self.parameters = student, Optimizer(student, rule, "flat"), student.trained()
        bucket = min(200_000_000, sum(p.numel() for p in self.parameters))
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 2,  # any number above 1: `backward` says where a step ends
            "gradient_clipping": MOST_NORM,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": bucket,
                "stage3_param_persistence_threshold": 0,
            },
        }
        self.module, *_ = deepspeed.initialize(model=_Unit(student), optimizer=self.optimizer, config=config)
        self.gathered = deepspeed.zero.GatheredParameters
        _require(self.module.zero_optimization_stage() == stage and self.module.dp_world_size == ranks.size())

    def backward(self, inputs: tuple[Batch, Tensor, Columns], weight: float, last: bool) -> Sums:
        self.module.set_gradient_accumulation_boundary(last)
        sums = self.module(*inputs)
        self.module.backward(sums[0] * (weight * ranks.size()), scale_wrt_gas=False)
        return sums

    def _apply(self) -> bool:
        self.module.step()
        return self.module.was_step_applied() and math.isfinite(self.module.get_global_grad_norm())

    def whole(self) -> AbstractContextManager[Any]:
        return self.gathered(self.parameters)  # does nothing below stage 3

    def release(self, weights: dict[str, Tensor]) -> None:
        super().release(weights)
        self.module.destroy()


class _Unit(nn.Module):
    """Shows ZeRO the trained tensors as those of one module, so that it gathers them at once and hooks nothing else."""

    def __init__(self, student: Student) -> None:
        super().__init__()
        self.run = student.forward
        for number, parameter in enumerate(student.trained()):
            self.register_parameter(str(number), parameter)

    def forward(self, *inputs: Any) -> Sums:
        return self.run(*inputs)


def spread(student: Student, rule: Rule) -> Replicated:
    """Wraps the student as the launcher asks, with the weights of the first process."""
    if not dist.is_initialized():
        return Replicated(student, rule)
    key = strategy()
    with torch.no_grad():
        for tensor in student.drafter.learned().values():
            dist.broadcast(tensor, 0)
    say(f"Training with {STRATEGIES[key]} on {ranks.size()} processes.")
    if key.startswith("zero"):
        return Zero(student, rule, int(key[-1]))
    return (FullySharded if key == "fsdp2" else Replicated)(student, rule)


def _require(sharded: bool) -> None:
    if not sharded:
        raise DistillError(f"The launcher asks for {STRATEGIES[strategy()]}, but the drafter was not sharded so.")
