"""Tree drafts: the likeliest prefixes under the drafter, grown a level at a time up to a budget of nodes.

A node's *reach* is the estimated chance that the target's text passes through it. No node is drawn at random, so any
tree is lossless.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.drafters.ngram import History, best_match
from distill.drafters.session import Draft, Level, Session, StepSession
from distill.sampling import Chance, Sampler
from distill.settings import DecodingSettings
from distill.target.static import peek

CHILDREN = 8  # most that a node has
DISCOUNT = 0.9  # a drafter is too sure of itself. It also keeps a child's reach below its parent's
WORTH_GROWING = 0.4  # a level is grown if a child with this share of its parent's reach would enter the tree
LONGEST_MATCH = 8
EVEN_MATCH = 6  # a match of this many tokens is trusted as much as the drafter


def level_width(nodes: int) -> int:
    """How many nodes of a level get children. Most nodes of a good tree are leaves."""
    return min(CHILDREN, (nodes + 3) // 4)


class TreeSession(Session):
    def __init__(
        self, drafter: StepSession, history: History | None, settings: DecodingSettings, temperature: float
    ) -> None:
        self.drafter, self.history, self.nodes = drafter, history, settings.tree_nodes
        self.least = max(settings.confidence, 1e-6)
        self.sampler = Sampler(max(temperature, 1.0))  # a colder target does not make the drafter any surer
        self.parts = [drafter, history] if history else [drafter]

    def observe(self, rows: slice, tokens: Tensor, taps: Tensor, counts: Tensor) -> None:
        for part in self.parts:
            part.observe(rows, tokens, taps, counts)

    def move(self, source: int, to: int) -> None:
        for part in self.parts:
            part.move(source, to)

    def propose(self, rows: slice, depth: int, sampler: Sampler | None, chance: Chance) -> Draft:
        logits = self.drafter.first(rows, depth)
        (batch, _, columns), device = logits.shape, logits.device
        children, width = min(CHILDREN, self.nodes, columns), min(level_width(self.nodes), columns)
        # All candidates so far, [B, C], with the anchor as number 0; and the numbers of the level's nodes, [B, W].
        tokens = parents = level = torch.zeros(batch, 1, dtype=torch.long, device=device)
        reach = growing = torch.ones(batch, 1, device=device)
        lineage = torch.ones(batch, 1, 0, dtype=torch.bool, device=device)
        itself = torch.eye(width, dtype=torch.bool, device=device).expand(batch, -1, -1)
        lookup = Lookup(self.history, rows) if self.history else None
        for index in range(depth):
            q, picked = self.sampler.probs(logits).topk(children)  # [B, W, children]
            picked = self.drafter.ids(picked)
            if lookup:
                q, picked = lookup.merge(q, picked)
            new, known = (growing[..., None] * q * DISCOUNT).flatten(1), tokens.shape[1]
            tokens, reach = torch.cat([tokens, picked.flatten(1)], 1), torch.cat([reach, new], 1)
            parents = torch.cat([parents, level[..., None].expand_as(q).flatten(1)], 1)
            best, chosen = reach.topk(min(self.nodes + 1, reach.shape[1]))  # a tree, with parents first
            growing, place = new.topk(width)
            bar = best[:, -1:].clamp(min=self.least) if best.shape[1] > self.nodes else self.least
            growing = growing * (growing[:, :1] * WORTH_GROWING >= bar)
            if index + 1 == depth or not peek(growing > 0, True):
                break
            level, above = known + place, place // q.shape[2]
            lineage = torch.cat([lineage.take_along_dim(above[..., None], 1), itself], 2)
            step = Level(index, tokens.gather(1, level), above, lineage)
            logits = self.drafter.next(rows, step)
            if lookup:
                lookup.advance(step)
        rank = torch.zeros_like(tokens).scatter(
            1, chosen, torch.arange(chosen.shape[1], device=device).expand_as(chosen)
        )
        chosen, counts = chosen[:, 1:], (best[:, 1:] >= self.least).sum(1)
        return Draft(tokens.gather(1, chosen), counts, parents=rank.gather(1, parents.gather(1, chosen)))


class Lookup:
    """n-gram lookup for every node of a level: its best match in the text so far suggests one more child."""

    def __init__(self, history: History, rows: slice) -> None:
        text = history.text(rows)
        self.text, self.matches = text[:, None], history.matches(rows, text, LONGEST_MATCH)[:, None]  # [B, W, N]

    def merge(self, q: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Mixes the suggestion into the drafter's [B, W, C] children. It need not be in the drafter's vocabulary."""
        length, position = best_match(self.matches)
        suggested, trust = self.text.take_along_dim(position, 2).clamp(min=0), length / (length + EVEN_MATCH)
        q, same = q * (1 - trust), tokens == suggested
        return torch.cat([q * ~same, trust + (q * same).sum(2, keepdim=True)], 2), torch.cat([tokens, suggested], 2)

    def advance(self, level: Level) -> None:
        longer = (level.inherit(self.matches) + 1) * (self.text == level.tokens[..., None])
        self.matches = pad(longer, (1, -1)) * (self.text >= 0)


def lineage_of(parents: Tensor, depth: int) -> Tensor:
    """[B, K] → [B, K + 1, K + 1]: marks the ancestors of the anchor and of each drafted token, and itself."""
    size = parents.shape[1] + 1
    nodes = torch.arange(size, device=parents.device)
    linked = ((pad(parents, (1, 0))[..., None] == nodes) | (nodes[:, None] == nodes)).float()
    for _ in range((depth - 1).bit_length()):  # each squaring doubles the generations
        linked = linked @ linked
    return linked > 0
