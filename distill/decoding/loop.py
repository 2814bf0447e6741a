"""The decoding loop: prompts in, replies out, in a batch that is refilled. Without a drafter it is plain decoding."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice

import torch
from torch.nn.utils.rnn import pad_sequence

from distill.decoding.graphs import BURST, Graphs
from distill.decoding.round import Outcome, Rounds
from distill.drafters.session import Proposer
from distill.errors import DistillError
from distill.sampling import Chance, Sampler
from distill.settings import DecodingSettings
from distill.target.model import LanguageModel, States

PREFILL_TOKENS = 2048  # prompts share a pass up to this many tokens, padding included
PREFILL_PADDING = 128  # tokens, which cost about as much as one more pass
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
    ranks: list[list[int]] = field(default_factory=list)  # per drafted round: the kept tokens' places in the draft
    rejected: list[list[int]] = field(default_factory=list)  # and how the draft went on after them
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
        if self.target.tier == "single" and self.drafter and self.settings.tree_nodes:
            raise DistillError("This target's cache, as that of recurrent layers, verifies chains but not trees.")
        if self.drafter and self.settings.draft_tokens > self.drafter.max_depth:
            raise DistillError(f"This drafter proposes at most {self.drafter.max_depth} tokens in a round.")

    def generate(self, prompts: Sequence[list[int]], limit: int | Sequence[int], chance: Chance) -> list[Reply]:
        """A finished reply for each prompt, in their order."""
        replies = (reply for reply in self.stream(prompts, limit, chance) if reply.finish_reason)
        return sorted(replies, key=lambda reply: reply.index)

    def stream(
        self,
        prompts: Sequence[list[int]],
        limit: int | Sequence[int],
        chance: Chance,
        clock: dict[str, float] | None = None,
    ) -> Iterator[Reply]:
        """Yields a reply each time it grows, by at most `limit` tokens in all.

        Seconds spent on "draft" and "verify" are added to `clock`, which on a GPU means going without CUDA graphs.
        """
        # Inference mode is the faster, but hides from `HostWatch` what an operation is made of.
        mode = torch.no_grad() if Graphs.suit(self.target) else torch.inference_mode()
        return mode(self._stream)(prompts, limit, chance, clock)

    def _stream(
        self, prompts: Sequence[list[int]], limit: int | Sequence[int], chance: Chance, clock: dict[str, float] | None
    ) -> Iterator[Reply]:
        replies, positions = [], self.target.position_limit
        limits = [limit] * len(prompts) if isinstance(limit, int) else limit
        for index, (prompt, most) in enumerate(zip(prompts, limits, strict=True)):
            if not 0 < len(prompt) < positions:
                raise DistillError(f"A prompt has {len(prompt):,} tokens; the target takes 1 to {positions - 1:,}.")
            replies.append(Reply(index, prompt, min(most, positions - len(prompt))))
        if not replies:
            return
        waiting = deque(sorted(replies, key=lambda reply: -len(reply.prompt)))  # like lengths waste little padding
        batch = Batch(self, replies, chance, clock)
        while waiting or batch.replies:
            if batch.free >= batch.size * REFILL_AT[self.target.device.type]:
                while waiting and batch.free:
                    count = _prefill_count([len(reply.prompt) for reply in islice(waiting, batch.free)])
                    yield from batch.prefill([waiting.popleft() for _ in range(count)])
            if batch.replies:
                yield from batch.advance()


class Batch:
    """The replies in progress. Row `i` of the rounds belongs to `replies[i]`."""

    def __init__(self, decoder: Decoder, replies: list[Reply], chance: Chance, clock: dict[str, float] | None) -> None:
        self.decoder, target, drafter = decoder, decoder.target, decoder.drafter
        self.size = min(decoder.batch_size, len(replies)) if target.tier == "batched" else 1
        taps = drafter.taps if drafter else decoder.keep_taps or ()
        length = max(len(reply.prompt) + reply.limit for reply in replies)
        self.rounds = Rounds(target, decoder.sampler, drafter, decoder.settings, taps, self.size, length, chance)
        self.rounds.clock = clock
        self.graphs = Graphs(self.rounds) if clock is None and Graphs.suit(target) else None
        self.replies: list[Reply] = []

    @property
    def free(self) -> int:
        return self.size - len(self.replies)

    def prefill(self, replies: list[Reply]) -> Iterator[Reply]:
        rows, device = slice(len(self.replies), len(self.replies) + len(replies)), self.decoder.target.device
        self.replies += replies
        tokens = pad_sequence([torch.tensor(reply.prompt) for reply in replies], batch_first=True).to(device)
        counts, limits = torch.tensor([(len(reply.prompt), reply.limit) for reply in replies], device=device).T
        yield from self._record(replies, self.rounds.prefill(rows, tokens, counts, limits))
        self._retire()

    def advance(self) -> Iterator[Reply]:
        """One round; or with CUDA graphs a burst of them, before the host looks at any."""
        if self.graphs:
            longest = max(len(reply.prompt) + len(reply.tokens) for reply in self.replies)
            most = max(reply.limit - len(reply.tokens) for reply in self.replies)
            outcomes = self.graphs.burst(len(self.replies), longest, min(BURST, most))
        else:
            outcomes = [self.rounds.round(slice(0, len(self.replies)))]
        for outcome in outcomes:
            yield from self._record(self.replies, outcome)
        self._retire()

    def _record(self, replies: list[Reply], outcome: Outcome) -> Iterator[Reply]:
        lines, counts = outcome.line.tolist(), outcome.counts.tolist()
        drafts = _drafts(outcome) if self.decoder.drafter else []
        for row, (reply, line, count) in enumerate(zip(replies, lines, counts, strict=False)):
            if reply.finish_reason:  # earlier in this burst
                continue
            if self.decoder.keep_taps is not None:
                _keep_states(reply, outcome.states[row, :count])
            if reply.tokens:
                reply.accepted.append(min(count - 1, self._emit(reply, line[1 : count + 1])))
            else:
                self._emit(reply, [line[count]])
            if drafts:
                reply.ranks.append(drafts[row][0])
                reply.rejected.append(drafts[row][1] if reply.accepted[-1] == count - 1 else [])
            yield reply

    def _emit(self, reply: Reply, tokens: list[int]) -> int:
        """Appends tokens up to a stop token or the limit, and says how many."""
        for count, token in enumerate(tokens, 1):
            reply.tokens.append(token)
            if token in self.decoder.stop_tokens or len(reply.tokens) == reply.limit:
                reply.finish_reason = "stop" if token in self.decoder.stop_tokens else "length"
                return count
        return len(tokens)

    def _retire(self) -> None:
        """The last row takes a finished one's place, so that the rows in use stay contiguous."""
        for row in reversed(range(len(self.replies))):
            if self.replies[row].finish_reason:
                self.rounds.move(len(self.replies) - 1, row)
                self.replies[row] = self.replies[-1]
                self.replies.pop()


def _prefill_count(lengths: list[int]) -> int:
    """How many prompts of these descending lengths share the next pass."""
    fitting = lengths[: max(1, PREFILL_TOKENS // lengths[0])]
    return sum(padding <= PREFILL_PADDING for padding in accumulate(lengths[0] - length for length in fitting))


def _drafts(outcome: Outcome) -> list[tuple[list[int], list[int]]]:
    """For each row, the places of the kept tokens, and the likeliest way on from them, which the target turned down."""
    if not (draft := outcome.draft):
        return []
    chain = [range(draft.tokens.shape[1] + 1)] * len(draft.tokens)
    paths, parents = (chain if x is None else x.tolist() for x in (outcome.path, draft.parents))
    found = []
    for tokens, real, above, path, count in zip(
        draft.tokens.tolist(), draft.counts.tolist(), parents, paths, outcome.counts.tolist(), strict=True
    ):
        node = path[count - 1]
        rejected: list[int] = []
        for index in range(node, real):
            if above[index] == node:
                node, rejected = index + 1, [*rejected, tokens[index]]
        found.append((list(path[1:count]), rejected))
    return found


def _keep_states(reply: Reply, new: States) -> None:
    """Records the states of the positions up to the reply's newest token."""
    if reply.states is None:
        length = len(reply.prompt) + reply.limit - 1
        reply.states = States(*(x.new_empty(length, *x.shape[1:]) for x in (new.taps, new.final)))
    end = len(reply.prompt) + len(reply.tokens)
    reply.states.taps[end - len(new.final) : end] = new.taps
    reply.states.final[end - len(new.final) : end] = new.final
