"""Rounds as CUDA graphs. Without a GPU, a tape of the same operations on the same memory stands in for the graph."""

import pytest
import tiny
import torch
from test_decoding import GREEDY, near_copy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distill.decoding import graphs
from distill.decoding.graphs import Graphs, HostWatch
from distill.decoding.loop import Decoder
from distill.drafters.ngram import Ngram
from distill.sampling import Chance, Sampler
from distill.settings import DecodingSettings
from distill.target.loading import Target

SHAPES = [{}, {"tree_nodes": 10}, {"confidence": 0.2}]


class Tape(TorchDispatchMode):
    """As in a graph, recording changes nothing, and a replay runs no Python of the round."""

    def __init__(self):
        super().__init__()
        self.steps, self.undo = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation._schema.is_mutable:
            self.undo.append((args[0], args[0].clone()))
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.steps.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, result in self.steps:
            for old, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if old is not new and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def replays(monkeypatch):
    count = []

    def capture(self, eager):
        with Tape() as tape:
            outcome = eager()
        for tensor, before in reversed(tape.undo):
            tensor.copy_(before)
        return lambda: count.append(tape.replay()) or outcome

    monkeypatch.setattr(graphs, "FEWEST_SLOTS", 8)
    monkeypatch.setattr(Graphs, "_capture", capture)
    return lambda: monkeypatch.setattr(Graphs, "suit", lambda target: True) or count


def facts(replies):
    return [(reply.tokens, reply.accepted, reply.rejected, reply.finish_reason) for reply in replies]


@pytest.mark.parametrize(
    ("name", "shape"), [("none", {}), ("ngram", {}), *((name, shape) for name in tiny.FAMILIES for shape in SHAPES)]
)
def test_replayed_rounds_equal_eager_ones(name, shape, replays):
    target, prompts, limits = tiny.target("gemma3_text", vocab_size=12), tiny.prompts(5, 12), [30, 4, 9, 25, 2]
    drafter = tiny.drafter(name, target, noise=0.3) if name in tiny.FAMILIES else {"ngram": Ngram()}.get(name)
    decoder = Decoder(target, Sampler(0.0, repetition_penalty=1.2), set(), drafter, DecodingSettings(**shape), 4)
    eager, count = decoder.generate(prompts, limits, tiny.chance()), replays()
    assert facts(decoder.generate(prompts, limits, tiny.chance())) == facts(eager)
    assert count


def test_a_burst_stops_replies_and_keeps_states_as_single_rounds_do(replays):
    target, prompts = tiny.target(), tiny.prompts(6)
    decoder = Decoder(
        target, GREEDY, {tiny.plain_greedy(tiny.model(), prompts[0], 7)[-1]}, batch_size=3, keep_taps=(1, 2)
    )
    eager, count = decoder.generate(prompts, 20, tiny.chance()), replays()
    replayed = decoder.generate(prompts, 20, tiny.chance())
    assert count and facts(replayed) == facts(eager) and any(reply.finish_reason == "stop" for reply in eager)
    for one, other in zip(eager, replayed, strict=True):
        end = len(one.prompt) + len(one.tokens) - 1
        torch.testing.assert_close(one.states.taps[:end], other.states.taps[:end], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rule", ["token", "block"])
def test_sampled_rounds_can_be_captured(rule, replays):
    target, count = tiny.target(), replays()
    settings = DecodingSettings(drafts="sampled", verification=rule)
    decoder = Decoder(target, Sampler(1.0, top_k=5, top_p=0.9), set(), near_copy("llama", target, 0), settings)
    (reply,) = decoder.generate(tiny.prompts(1), 41, tiny.chance())
    assert count and reply.accepted == [3] * 10


def test_a_target_that_reads_values_on_the_host_is_not_captured(replays):
    model, prompt, count = tiny.model(), tiny.prompts(1)[0], replays()
    model.model.norm.register_forward_hook(lambda module, inputs, output: output * (float(output.sum()) * 0 + 1))
    (reply,) = Decoder(Target(model, tiny.tokenizer(), "tiny"), GREEDY, set()).generate([prompt], 20, tiny.chance())
    assert not count and reply.tokens == tiny.plain_greedy(tiny.model(), prompt, 20)


@pytest.mark.parametrize("read", [int, torch.nonzero, lambda x: x[x > 0], lambda x: x.to("meta")])
def test_the_watch_sees_what_a_graph_cannot_hold(read):
    x = torch.ones(1)
    with HostWatch() as watch:
        read(x)
    assert watch.found


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", ["ngram", *tiny.FAMILIES])
def test_cuda_graphs_equal_eager_rounds(name, shape, monkeypatch):
    target, prompts = Target(tiny.model(vocab_size=12).cuda(), tiny.tokenizer(), "tiny"), tiny.prompts(5, 12)
    drafter = Ngram() if name == "ngram" else tiny.drafter(name, target, noise=0.3).freeze(torch.float32)
    decoder, captured, capture = (
        Decoder(target, GREEDY, set(), drafter, DecodingSettings(**shape), 4),
        [],
        Graphs._capture,
    )
    monkeypatch.setattr(Graphs, "_capture", lambda self, eager: captured.append(eager) or capture(self, eager))
    replies = decoder.generate(prompts, 40, Chance(0, target.device))
    assert captured
    assert [reply.tokens for reply in replies] == [tiny.plain_greedy(tiny.model(vocab_size=12), p, 40) for p in prompts]
