"""Which tokens a drafter is trained on, and which it serves."""

import copy
from collections.abc import Callable, Sequence
from itertools import count, takewhile

import torch
from torch import Tensor

from distill.console import say
from distill.corpus.batches import possible_anchors
from distill.corpus.states import StateSource
from distill.corpus.store import Example
from distill.drafters.base import Drafter, Sample
from distill.objectives.chunk import Columns
from distill.target.head import Head
from distill.target.loading import Target
from distill.target.model import LanguageModel, States

Measure = Callable[[Drafter], float]
SAMPLE_ROWS = 16_384
MASS_ROWS = 4096
SMALLEST_SERVED = 4096
SPEED_SLACK = 0.03  # a larger vocabulary may cost this much speed: real traffic is more varied than a corpus


def token_mass(target: LanguageModel, examples: Sequence[Example], source: StateSource) -> Tensor:
    """[V] how often the target says each token. Its own probabilities rank the tokens that the corpus lacks."""
    counts = torch.zeros(len(target.head), device=target.device)
    for example in examples:
        said = example.tokens[example.trained].to(target.device)
        counts.index_add_(0, said, torch.ones_like(said, dtype=counts.dtype))
    expected, rows = torch.zeros_like(counts), 0
    for example in examples:
        final = source([example]).final[0, :-1][example.trained[1:]][::4]
        for part in final.split(64):
            expected += target.head(part).float().softmax(-1).sum(0)
        if (rows := rows + len(final)) >= MASS_ROWS:
            break
    return (counts / counts.sum() + expected / rows) / 2 + 1e-12


def draw_sample(examples: Sequence[Example], source: StateSource, mass: Tensor) -> Sample:
    parts: list[tuple[Tensor, ...]] = []
    for example in examples:
        states, tokens = source([example])[0], example.tokens.to(mass.device, torch.long)
        at = possible_anchors(example).to(mass.device)
        at = at[at > 4] if len(at) > 16 else at  # the first activations are huge
        around = torch.stack([tokens[at - 1], tokens[at], tokens[at + 1]], 1)
        parts.append((around, states.taps[at], states.final[at], states.final[at + 1]))
        if sum(len(part[0]) for part in parts) >= SAMPLE_ROWS:
            break
    around, taps, final, next_final = (torch.cat(column) for column in zip(*parts, strict=True))
    return Sample(around, States(taps, final), next_final, mass, sum(map(len, examples)) / len(examples))


def choose_served(drafter: Drafter, target: Target, mass: Tensor, depth: int, measure: Measure) -> int:
    """The vocabulary size with the best accepted length per cost of a round.

    Accepted length is measured by replay. A round's cost is the number of weights that it reads, which is what bounds
    decoding at small batches on any hardware, and which does not vary from one run to the next as a timing does.
    """
    full, width = drafter.head.weight.shape
    layers = sum(x.numel() for x in drafter.learned().values())
    sizes = [*takewhile(lambda size: size <= full * 2 // 3, (SMALLEST_SERVED << n for n in count())), full]
    speed: dict[int, float] = {}
    for size in sizes:
        trial = copy.copy(drafter)  # shares the weights
        if size < full:
            trial.restrict(mass.topk(size).indices)
        length, cost = measure(trial), 1 + depth * (layers + size * width) / target.size
        say(f"Vocabulary of {size:,}: accepted length {length:.3f}, a round costs {cost:.2f} target passes.")
        speed[size] = length / cost
        if speed[size] < (1 - SPEED_SLACK) * max(speed.values()):
            break
    return max(size for size in speed if speed[size] >= (1 - SPEED_SLACK) * max(speed.values()))


def shortlist(
    student: Head, teacher: Head, mass: Tensor, size: int, present: Tensor, generator: torch.Generator
) -> Columns:
    """The tokens `present` in a batch, and about `size` others, weighted to stand for the whole vocabulary.

    This is priority sampling (Duffield, Lund and Thorup): frequent tokens are always in, a rare one now and then, and
    any weighted sum over the columns is unbiased. So rare tokens are pushed down as hard as in a full softmax.
    """
    present = present.unique()
    size = (size + len(present) + 255) // 256 * 256  # few different shapes, for the matrix kernels' caches
    if size >= len(mass):
        return Columns(student, teacher)
    importance = (mass + 0.02 / len(mass)).index_fill(0, present.to(mass.device, torch.long), torch.inf)
    priority, order = (importance / (1 - torch.rand(len(mass), generator=generator)).to(mass.device)).topk(size + 1)
    ids = order[:-1].sort().values
    short, weight = student.select(ids), (priority[-1] / importance[ids]).clamp(min=1)
    return Columns(short, short if teacher is student else teacher.select(ids), ids, weight)
