"""Whole rounds as CUDA graphs: static shapes, and no word with the host until a burst of rounds is done."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distill.console import say
from distill.decoding.round import Outcome, Rounds
from distill.target.model import LanguageModel
from distill.target.static import static

BURST = 4  # rounds between looks at the tokens; a finished reply wastes fewer than this
FEWEST_SLOTS = 256
WARM_UP = 2  # eager rounds of a shape before its graph: they compile, and allocate what is allocated once


class Graphs:
    """Rows and cache lengths are rounded up to powers of two, with a graph for each pair that lasts."""

    def __init__(self, rounds: Rounds) -> None:
        self.rounds = rounds
        self.runs: dict[tuple[int, int], int] = {}
        self.graphs: dict[tuple[int, int], Callable[[], Outcome]] = {}
        self.capturable: bool | None = None
        self.pool: Any = None

    @staticmethod
    def suit(target: LanguageModel) -> bool:
        return target.device.type == "cuda" and target.tier == "batched"

    def burst(self, rows: int, longest: int, count: int) -> list[Outcome]:
        """`count` rounds of the first `rows` rows, which hold `longest` tokens at most."""
        rounds = self.rounds
        needed = max(FEWEST_SLOTS, longest + count * (rounds.depth + 1) + rounds.overhang)
        shape = min(len(rounds.anchors), _power_of_two(rows)), min(rounds.slots, _power_of_two(needed))
        device = rounds.target.device
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return [self._run(shape) for _ in range(count)]

    def _run(self, shape: tuple[int, int]) -> Outcome:
        eager = partial(self._static_round, *shape)
        if self.capturable is None:  # some targets, such as those that route to experts on the host, cannot be captured
            with torch.compiler.set_stance("force_eager"), HostWatch() as watch:
                outcome = eager()
            self.capturable = not watch.found
            return outcome
        self.runs[shape] = self.runs.get(shape, 0) + 1
        if not self.capturable or self.runs[shape] <= WARM_UP:
            return eager()
        if shape not in self.graphs:
            try:
                self.graphs[shape] = self._capture(eager)
            except RuntimeError as error:  # a capture runs nothing, so nothing is lost
                say(f"Decoding without CUDA graphs: {str(error).splitlines()[0]}")
                self.capturable = False
                return eager()
        return _copy(self.graphs[shape]())

    def _static_round(self, rows: int, slots: int) -> Outcome:
        with static(slots):
            return self.rounds.round(slice(0, rows))

    def _capture(self, eager: Callable[[], Outcome]) -> Callable[[], Outcome]:
        """Records a round without running it. Each replay overwrites the same outcome."""
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self.rounds.chance.generator)
        with torch.cuda.graph(graph, self.pool, torch.cuda.Stream(), capture_error_mode="thread_local"):
            outcome = eager()
        self.pool = graph.pool()

        def replay() -> Outcome:
            graph.replay()
            return outcome

        return replay


class HostWatch(TorchDispatchMode):
    """Notes the operations that a graph cannot hold: those that read a value, or move one between devices."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        name = operation.overloadpacket.__name__
        if name in ("index", "index_put_", "index_put"):  # only a mask among the indices gives a dynamic shape
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif "grouped_mm" in name:  # experts: where it is not native, a capture would copy their weights for each token
            x = args[0]
            reads = not (x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10))
        else:
            reads = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        moves = len({x.device for x in tensors if x.ndim or name in ("_to_copy", "copy_")}) > 1
        if reads or moves:
            self.found.append(name)
        return result


def _copy(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{field.name: _copy(getattr(value, field.name)) for field in fields(value)})
    return value.clone() if isinstance(value, Tensor) else value


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
