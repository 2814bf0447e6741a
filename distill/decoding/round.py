"""One round on the device: draft, verify, commit. It knows tensors only, and nothing of replies."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from distill.decoding.tree import TreeSession, level_width, lineage_of
from distill.decoding.verify import verify
from distill.drafters.ngram import History
from distill.drafters.session import Draft, Proposer, Session, StepSession
from distill.sampling import Chance, Sampler
from distill.settings import DecodingSettings
from distill.target.cache import SlotCache
from distill.target.model import LanguageModel, States
from distill.target.static import peek


@dataclass
class Outcome:
    """Of one pass. A row's branch is its anchor and the drafted tokens that it kept."""

    counts: Tensor  # [B] tokens in the branch
    line: Tensor  # [B, D + 2] the branch, then the new anchor at index `counts`
    states: States  # [B, D + 1, ...] of the branch
    draft: Draft | None = None
    path: Tensor | None = None  # [B, D + 1] in a tree: the branch's places in the pass


class Rounds:
    """All that `size` rows remember between passes. It changes in place, so that a CUDA graph can replay a round."""

    def __init__(
        self,
        target: LanguageModel,
        sampler: Sampler,
        drafter: Proposer | None,
        settings: DecodingSettings,
        taps: tuple[int, ...],
        size: int,
        length: int,
        chance: Chance,
    ) -> None:
        self.target, self.sampler, self.settings, self.taps, self.chance = target, sampler, settings, taps, chance
        self.depth = settings.draft_tokens if drafter else 0
        # How far a round may write behind the committed tokens, in the target's cache or the drafter's.
        self.overhang = max(settings.tree_nodes, self.depth * level_width(settings.tree_nodes)) + self.depth + 2
        self.slots = length + self.overhang + self.depth
        self.cache = target.new_cache(size, self.slots, self.depth)
        self.session = self._session(drafter, size) if drafter else None
        self.draft_sampler = sampler if settings.drafts == "sampled" and sampler.temperature else None
        self.anchors = torch.zeros(size, 1, dtype=torch.long, device=target.device)
        self.wanted = torch.zeros_like(self.anchors[:, 0])  # tokens still to write; a row without any stands still
        self.seen: Tensor | None = None  # [size, V] tokens so far, for the repetition penalty
        if sampler.repetition_penalty != 1:
            self.seen = torch.zeros(size, len(target.head), dtype=torch.bool, device=target.device)
        self.clock: dict[str, float] | None = None

    def prefill(self, rows: slice, tokens: Tensor, counts: Tensor, limits: Tensor) -> Outcome:
        """Starts rows on prompts [B, N], of which `counts` [B] tokens are real."""
        states = self.target.prefill(self.cache, rows, tokens, self.taps)
        logits = self.target.head(states.final[torch.arange(len(tokens)), counts - 1])
        if self.seen is not None:
            real = torch.arange(tokens.shape[1], device=tokens.device) < counts[:, None]
            self.seen[rows].fill_(False).scatter_(1, torch.where(real, tokens, tokens[:, :1]), True)
            logits = self.sampler.penalise(logits, self.seen[rows])
        self.wanted[rows] = limits + counts - 1
        return self._commit(rows, tokens, states, counts, self.sampler.sample(logits, self.chance))

    def round(self, rows: slice) -> Outcome:
        self._lap(None)
        draft = self._draft(rows)
        self._lap("draft")
        tokens = torch.cat([self.anchors[rows], draft.tokens], 1)  # [B, K + 1]
        lineage = None if draft.parents is None else lineage_of(draft.parents, self.depth)
        states = self.target.extend(self.cache, rows, tokens, self.taps, lineage=lineage)
        logits = self.target.head(states.final)
        row, depth = torch.arange(len(tokens), device=tokens.device), min(self.depth, draft.tokens.shape[1])
        if self.seen is not None:
            before = tokens.new_ones(tokens.shape[1], tokens.shape[1]).tril() > 0 if lineage is None else lineage
            so_far = torch.where(before, tokens[:, None], tokens[:, None, :1])  # [B, K + 1, K + 1]
            seen = self.seen[rows, None].expand_as(logits).scatter(2, so_far, True)
            logits = self.sampler.penalise(logits, seen)
        last, following = verify(logits, draft, self.sampler, self.chance, self.settings.verification, depth)
        if self.seen is not None:
            self.seen[rows] = seen[row, last]
        counts, path = last + 1, None
        if lineage is not None and isinstance(self.cache, SlotCache):
            branch = lineage[row, last]
            counts = branch.sum(1)
            path = (~branch).byte().argsort(stable=True)[:, : peek(counts, depth + 1)]
            self.cache.straighten(path)
            tokens, states = tokens.gather(1, path), states[row[:, None], path]
        self._lap("verify")
        outcome = self._commit(rows, tokens, states, counts * (self.wanted[rows] > 0), following)
        self._lap("draft")
        outcome.draft, outcome.path = Draft(draft.tokens, draft.counts, parents=draft.parents), path
        return outcome

    def move(self, source: int, to: int) -> None:
        """Puts row `source` in the place of row `to`, and empties it."""
        self.cache.move(source, to)
        if self.session:
            self.session.move(source, to)
        for values in (self.anchors, self.wanted, *([] if self.seen is None else [self.seen])):
            values[to] = values[source]
        self.wanted[source] = 0

    def _session(self, drafter: Proposer, size: int) -> Session:
        session, settings = drafter.session(size, self.slots), self.settings
        if not isinstance(session, StepSession):  # without logits there is neither a tree nor a confidence
            return session
        if not settings.tree_nodes:
            session.confidence = settings.confidence
            return session
        history = History(size, self.slots) if settings.lookup else None
        return TreeSession(session, history, settings, self.sampler.temperature)

    def _draft(self, rows: slice) -> Draft:
        nothing = Draft(self.anchors[rows, :0], torch.zeros_like(self.wanted[rows]))
        if not self.session:
            return nothing
        draft = self.session.propose(rows, self.depth, self.draft_sampler, self.chance)
        if not (width := peek(draft.counts, draft.tokens.shape[1])):
            return nothing
        q, parents = (None if x is None else x[:, :width] for x in (draft.q, draft.parents))
        return Draft(draft.tokens[:, :width], draft.counts, q, parents)

    def _commit(self, rows: slice, tokens: Tensor, states: States, counts: Tensor, following: Tensor) -> Outcome:
        """Each row keeps the first `counts` of the tokens that the target has just seen, and then `following`."""
        self.cache.commit(rows, counts)
        width = peek(counts, tokens.shape[1])
        line = pad(tokens[:, :width], (0, 1)).scatter(1, counts[:, None], following[:, None])
        if self.session:
            self.session.observe(rows, line, states.taps[:, :width], counts)
        self.anchors[rows, 0] = following
        self.wanted[rows] -= counts
        return Outcome(counts, line, states)

    def _lap(self, part: str | None) -> None:
        if self.clock is not None:
            if self.anchors.is_cuda:
                torch.cuda.synchronize(self.anchors.device)
            now = time.perf_counter()
            if part:
                self.clock[part] = self.clock.get(part, 0.0) + now - self._lapped
            self._lapped: float = now
