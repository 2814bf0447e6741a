"""Runs randomised code once for every outcome of its random choices."""

from collections import defaultdict

import torch


class Scripted:
    """Stands in for `Chance`: follows a script of choices, then takes each first possible one and notes the others."""

    def __init__(self, script):
        self.script, self.taken, self.probability, self.others = script, [], 1.0, []

    def coin(self, probability):
        flat = [self._choose([1 - p, p]) for p in probability.flatten().tolist()]
        return torch.tensor(flat, dtype=torch.bool).view(probability.shape)

    def draw(self, weights):
        return torch.tensor([self._choose(row) for row in weights.flatten(0, -2).tolist()]).view(weights.shape[:-1])

    def _choose(self, weights):
        if len(self.taken) < len(self.script):
            choice = self.script[len(self.taken)]
        else:
            choice, *rest = [index for index, weight in enumerate(weights) if weight > 0]
            self.others += [[*self.taken, other] for other in rest]
        self.taken.append(choice)
        self.probability *= weights[choice] / sum(weights)
        return choice


def outcomes(function):
    """The exact distribution of `function(chance)`."""
    distribution, scripts = defaultdict(float), [[]]
    while scripts:
        chance = Scripted(scripts.pop())
        result = function(chance)
        distribution[result] += chance.probability
        scripts += chance.others
    return distribution


class Table:
    """A language model over three tokens, with its own logits after every prefix."""

    def __init__(self, seed):
        self.logits = 1.5 * torch.randn(400, 3, generator=torch.Generator().manual_seed(seed))

    def __call__(self, prefix):
        return self.logits[int("1" + "".join(map(str, prefix)), 3)]

    def after_each(self, tokens):
        return torch.stack([self(tokens[:i]) for i in range(len(tokens) + 1)])
