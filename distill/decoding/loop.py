"""The decoding loop: draft, verify, commit. Without a drafter it is plain decoding."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from distill.decoding.verify import verify
from distill.drafters.session import Draft, Proposer
from distill.errors import DistillError
from distill.sampling import Chance, Sampler
from distill.settings import DecodingSettings
from distill.target.model import LanguageModel, States

PREFILL_TOKENS = 2048  # prompts share a pass up to this many tokens, padding included
# The share of free rows at which new prompts come in. A CPU waits longer: its attention costs every row as much as the
# longest, so rows of one age go faster than a batch that is always full.
REFILL_AT = {"cpu": 1 / 2, "cuda": 1 / 8}


@dataclass
class Reply:
    index: int  # of its prompt
    prompt: list[int]
    limit: int
    tokens: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)  # drafted tokens emitted, per round; the prefill is no round
    finish_reason: str | None = None  # "stop" or "length"
    states: States | None = None  # of every token but the last, if they were asked for


@dataclass(frozen=True)
class Decoder:
    target: LanguageModel
    sampler: Sampler
    stop_tokens: set[int]
    drafter: Proposer | None = None
    settings: DecodingSettings = field(default_factory=DecodingSettings)
    batch_size: int = 1
    keep_taps: tuple[int, ...] | None = None  # hand back these taps and the final states; for plain decoding

    def __post_init__(self) -> None:
        # Asking for the tier runs its check, which is better done now than inside someone's timing.
        if self.target.tier == "forward" and self.drafter:
            raise DistillError("This target's cache cannot be rewound, so it cannot verify drafts in this decoder.")
        if self.drafter and self.settings.draft_tokens > self.drafter.max_depth:
            raise DistillError(f"This drafter proposes at most {self.drafter.max_depth} tokens in a round.")

    def generate(self, prompts: Sequence[list[int]], limit: int | Sequence[int], chance: Chance) -> list[Reply]:
        """A finished reply for each prompt, in their order."""
        replies = (reply for reply in self.stream(prompts, limit, chance) if reply.finish_reason)
        return sorted(replies, key=lambda reply: reply.index)

    @torch.no_grad()
    def stream(self, prompts: Sequence[list[int]], limit: int | Sequence[int], chance: Chance) -> Iterator[Reply]:
        """Yields a reply each time it grows, by at most `limit` tokens in all."""
        replies, positions = [], self.target.position_limit
        limits = [limit] * len(prompts) if isinstance(limit, int) else limit
        for index, (prompt, most) in enumerate(zip(prompts, limits, strict=True)):
            if not 0 < len(prompt) < positions:
                raise DistillError(f"A prompt has {len(prompt):,} tokens; the target takes 1 to {positions - 1:,}.")
            replies.append(Reply(index, prompt, min(most, positions - len(prompt))))
        if not replies:
            return
        waiting = deque(sorted(replies, key=lambda reply: -len(reply.prompt)))  # like lengths waste little padding
        batch = Batch(self, replies, chance)
        while waiting or batch.replies:
            if batch.free >= batch.size * REFILL_AT[self.target.device.type]:
                while waiting and batch.free:
                    count = min(len(waiting), batch.free, max(1, PREFILL_TOKENS // len(waiting[0].prompt)))
                    yield from batch.prefill([waiting.popleft() for _ in range(count)])
            if batch.replies:
                yield from batch.round()


class Batch:
    """The replies in progress. Row `i` of the cache, of the drafter's session and of `seen` belongs to `replies[i]`."""

    def __init__(self, decoder: Decoder, replies: list[Reply], chance: Chance) -> None:
        self.decoder, self.target, self.chance = decoder, decoder.target, chance
        drafter, sampler = decoder.drafter, decoder.sampler
        self.size = min(decoder.batch_size, len(replies)) if self.target.tier == "batched" else 1
        self.depth = decoder.settings.draft_tokens if drafter else 0
        slots = max(len(reply.prompt) + reply.limit for reply in replies) + 2 * (self.depth + 1)
        self.cache = self.target.new_cache(self.size, slots, self.depth)
        self.session = drafter.session(self.size, slots) if drafter else None
        self.taps = drafter.taps if drafter else decoder.keep_taps or ()
        self.draft_sampler = sampler if decoder.settings.drafts == "sampled" and sampler.temperature else None
        self.seen: Tensor | None = None  # [rows, V] tokens so far, for the repetition penalty
        if sampler.repetition_penalty != 1:
            self.seen = torch.zeros(self.size, len(self.target.head), dtype=torch.bool, device=self.target.device)
        self.replies: list[Reply] = []

    @property
    def free(self) -> int:
        return self.size - len(self.replies)

    def prefill(self, replies: list[Reply]) -> list[Reply]:
        rows = slice(len(self.replies), len(self.replies) + len(replies))
        self.replies += replies
        prompts = [self._tensor(reply.prompt) for reply in replies]
        tokens, counts = pad_sequence(prompts, batch_first=True), self._tensor([len(prompt) for prompt in prompts])
        states = self.target.extend(self.cache, rows, tokens, self.taps)
        logits = self.target.head(states.final[torch.arange(len(replies)), counts - 1])
        if self.seen is not None:
            for seen, prompt in zip(self.seen[rows], prompts, strict=True):
                seen.fill_(False).index_fill_(0, prompt, True)
            logits = self.decoder.sampler.penalise(logits, self.seen[rows])
        return self._commit(rows, tokens, states, counts, self.decoder.sampler.sample(logits, self.chance))

    def round(self) -> list[Reply]:
        rows, sampler = slice(0, len(self.replies)), self.decoder.sampler
        anchors = self._tensor([reply.tokens[-1:] for reply in self.replies])  # [B, 1]
        if self.session:
            draft = self.session.propose(rows, self.depth, self.draft_sampler, self.chance)
        else:
            draft = Draft(anchors[:, :0], torch.zeros_like(anchors[:, 0]))
        tokens = torch.cat([anchors, draft.tokens], 1)  # [B, K + 1]
        states = self.target.extend(self.cache, rows, tokens, self.taps)
        logits = self.target.head(states.final)
        if self.seen is not None:
            slot = torch.arange(tokens.shape[1], device=tokens.device)
            so_far = tokens[:, slot.minimum(slot[:, None])]  # [B, K + 1, K + 1] the tokens up to each slot
            seen = self.seen[rows, None].expand_as(logits).scatter(2, so_far, True)
            logits = sampler.penalise(logits, seen)
        kept, following = verify(logits, draft, sampler, self.chance, self.decoder.settings.verification)
        if self.seen is not None:
            self.seen[rows] = seen[torch.arange(len(kept)), kept]
        return self._commit(rows, tokens, states, kept + 1, following)

    def _commit(self, rows: slice, tokens: Tensor, states: States, counts: Tensor, following: Tensor) -> list[Reply]:
        """Each row keeps the first `counts` of the tokens that the target has just seen, and then `following`."""
        self.cache.commit(rows, counts)
        width = int(counts.max())
        tokens = pad(tokens[:, :width], (0, 1)).scatter(1, counts[:, None], following[:, None])
        if self.session:
            self.session.observe(rows, tokens, states.taps[:, :width], counts)
        grown = self.replies[rows]
        for row, (reply, line, count) in enumerate(zip(grown, tokens.tolist(), counts.tolist(), strict=True)):
            if self.decoder.keep_taps is not None:
                _keep_states(reply, states[row, :count])
            if reply.tokens:
                reply.accepted.append(min(count - 1, self._emit(reply, line[1 : count + 1])))
            else:
                self._emit(reply, [line[count]])
        for row in reversed(range(len(self.replies))):
            if self.replies[row].finish_reason:
                self._retire(row)
        return grown

    def _emit(self, reply: Reply, tokens: list[int]) -> int:
        """Appends tokens up to a stop token or the limit, and says how many."""
        for count, token in enumerate(tokens, 1):
            reply.tokens.append(token)
            if token in self.decoder.stop_tokens or len(reply.tokens) == reply.limit:
                reply.finish_reason = "stop" if token in self.decoder.stop_tokens else "length"
                return count
        return len(tokens)

    def _retire(self, row: int) -> None:
        """The last row takes the finished one's place, so that the rows in use stay contiguous."""
        last = len(self.replies) - 1
        self.cache.move(last, row)
        if self.session:
            self.session.move(last, row)
        if self.seen is not None:
            self.seen[row] = self.seen[last]
        self.replies[row] = self.replies[last]
        self.replies.pop()

    def _tensor(self, values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.target.device)


def _keep_states(reply: Reply, new: States) -> None:
    """Records the states of the positions up to the reply's newest token."""
    if reply.states is None:
        length = len(reply.prompt) + reply.limit - 1
        reply.states = States(*(x.new_empty(length, *x.shape[1:]) for x in (new.taps, new.final)))
    end = len(reply.prompt) + len(reply.tokens)
    reply.states.taps[end - len(new.final) : end] = new.taps
    reply.states.final[end - len(new.final) : end] = new.final
