import copy

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import distill
from distill.decoding.loop import Decoder
from distill.drafters.ngram import Ngram
from distill.drafters.standalone import Standalone
from distill.errors import DistillError
from distill.evaluation.counters import Counters, gain, summarise
from distill.sampling import Sampler
from distill.settings import DecodingSettings
from distill.target.loading import Target

GREEDY = Sampler(0.0)


def near_copy(architecture, target, noise=0.01):
    """A drafter that is right often, but not always."""
    model = tiny.model(architecture, vocab_size=len(target.head))
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    return Standalone(model, target)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_ragged_refilled_batches_equal_plain_uncached_decoding(architecture):
    target, uncached, prompts = tiny.target(architecture), tiny.model(architecture), tiny.prompts(5)
    drafter = Ngram() if target.tier == "single" else near_copy(architecture, target)
    limits = [16, 5, 12, 1, 16]
    replies = Decoder(target, GREEDY, set(), drafter, batch_size=3).generate(prompts, limits, tiny.chance())
    assert [r.tokens for r in replies] == [
        tiny.plain_greedy(uncached, *job) for job in zip(prompts, limits, strict=True)
    ]
    assert target.tier == "single" or any(count for reply in replies for count in reply.accepted)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_prompts_that_start_alike_share_a_pass_and_keep_their_own_text_and_states(architecture):
    """Long enough for the cache to widen and, once the first row is done, to narrow again."""
    target, uncached, start = tiny.target(architecture), tiny.model(architecture), [3 + i * 7 % 40 for i in range(70)]
    prompts, limits = [start + prompt for prompt in tiny.prompts(3)] + [start, [5, 6], [7]], [3, 36, 5, 30, 44, 44]
    decoder = Decoder(target, GREEDY, set(), batch_size=4, keep_taps=(1,))
    for reply in decoder.generate(prompts, limits, tiny.chance()):
        text = torch.tensor([reply.prompt + reply.tokens[:-1]])
        with torch.no_grad():
            own = uncached(text, output_hidden_states=True, use_cache=False)
        assert own.logits[0, len(reply.prompt) - 1 :].argmax(-1).tolist() == reply.tokens
        assert (reply.states.taps[:, 0] - own.hidden_states[1][0]).norm() < 1e-4 * own.hidden_states[1].norm()


@pytest.mark.parametrize("name", [*tiny.FAMILIES, "ngram", "none"])
def test_every_drafter_gives_each_row_of_a_batch_what_it_gets_alone(name):
    target, uncached, prompts = tiny.target(vocab_size=12), tiny.model(vocab_size=12), tiny.prompts(7, 12)
    drafter = (
        {"ngram": Ngram(), "none": None}[name] if name in ("ngram", "none") else tiny.drafter(name, target, noise=0.3)
    )
    together = Decoder(target, GREEDY, {3}, drafter, batch_size=3).generate(prompts, 20, tiny.chance())
    alone = Decoder(target, GREEDY, {3}, drafter).generate(prompts, 20, tiny.chance())
    assert [reply.tokens for reply in together] == [tiny.plain_greedy(uncached, p, 20, {3}) for p in prompts]
    assert [reply.accepted for reply in together] == [reply.accepted for reply in alone]


def test_a_stop_token_or_the_limit_in_mid_draft_ends_the_reply():
    target, prompt = tiny.target(), tiny.prompts(2)[1]
    text, perfect = tiny.plain_greedy(tiny.model(), prompt, 4), near_copy("llama", target, noise=0)
    assert len(set(text)) == 4
    settings = DecodingSettings(draft_tokens=4)
    (stopped,) = Decoder(target, GREEDY, {text[2]}, perfect, settings).generate([prompt], 4, tiny.chance())
    assert (stopped.tokens, stopped.finish_reason, stopped.accepted) == (text[:3], "stop", [2])
    (cut,) = Decoder(target, GREEDY, set(), perfect, settings).generate([prompt], 4, tiny.chance())
    assert (cut.tokens, cut.finish_reason, cut.accepted) == (text[:4], "length", [3])


def test_penalised_greedy_output_equals_that_of_transformers():
    target, model, prompts = tiny.target(), tiny.model(), tiny.prompts(4)
    decoder = Decoder(target, Sampler(0.0, repetition_penalty=1.8), {1}, near_copy("llama", target), batch_size=2)
    for prompt, reply in zip(prompts, decoder.generate(prompts, 30, tiny.chance()), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False, repetition_penalty=1.8)
        assert prompt + reply.tokens == expected[0].tolist()


def test_drafts_may_overhang_the_last_position():
    target, prompt = tiny.target("gpt2", max_position_embeddings=16), tiny.prompts(2)[1]
    decoder = Decoder(target, GREEDY, set(), tiny.drafter("standalone", target))
    (reply,) = decoder.generate([prompt], 99, tiny.chance())
    assert reply.tokens == tiny.plain_greedy(tiny.model("gpt2", max_position_embeddings=16), prompt, 16 - len(prompt))
    with pytest.raises(DistillError, match="has 16 tokens"):
        decoder.generate([[5] * 16], 4, tiny.chance())


@pytest.mark.parametrize(("target_width", "drafter_width"), [(64, 72), (72, 64)])
def test_vocabularies_may_be_padded_differently(target_width, drafter_width):
    target, prompts = tiny.target(vocab_size=target_width), tiny.prompts(3, target_width)
    drafter = Standalone(tiny.model(vocab_size=drafter_width), target)
    replies = Decoder(target, GREEDY, set(), drafter).generate(prompts, 20, tiny.chance())
    assert [r.tokens for r in replies] == [
        tiny.plain_greedy(tiny.model(vocab_size=target_width), p, 20) for p in prompts
    ]


def test_a_cache_that_cannot_be_rewound_is_refused_but_decodes_plainly():
    target, prompt = Target(tiny.model(), tiny.tokenizer(), "tiny"), tiny.prompts(1)[0]
    target.tier = "forward"
    with pytest.raises(DistillError, match="cannot be rewound"):
        Decoder(target, GREEDY, set(), Ngram())
    (reply,) = Decoder(target, GREEDY, set()).generate([prompt], 6, tiny.chance())
    assert reply.tokens == tiny.plain_greedy(tiny.model(), prompt, 6)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 9, 3, 5, 2, 3], [4, 9, 3]),
        ([7, 1, 7, 2, 8, 7], [2, 8, 7]),
        ([4, 5, 5], [5, 5, 5]),
        ([1, 2, 3], []),
    ],
    ids=["longest match", "latest match", "cycle", "none"],
)
def test_ngram_lookup(tokens, expected):
    session, row = Ngram().session(1, 16), slice(0, 1)
    session.observe(row, torch.tensor([tokens]), None, torch.tensor([len(tokens) - 1]))
    draft = session.propose(row, 3, None, tiny.chance())
    assert draft.tokens[0, : draft.counts[0]].tolist() == expected


def test_accepted_length_pools_the_rounds():
    figures = summarise([Counters.of([4, 4], 4, 10), Counters.of([0] * 10, 4, 10)])
    assert figures["accepted_length"] == pytest.approx(20 / 12)
    assert (figures["accepted"], figures["rounds"], figures["accepted_length_ci"]) == (8, 12, [1, 5])


def test_a_gain_is_judged_prompt_by_prompt():
    before, after = (summarise([Counters(100, [20 * i + extra], 0) for i in range(8)]) for extra in (0, 5))
    assert after["accepted_length"] < before["accepted_length_ci"][1]
    assert gain(after, before) == pytest.approx([0.05] * 3)


SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
POSITIONAL = {
    "mpt": {"d_model": 32, "n_heads": 4, "n_layers": 2},
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]},
    "llama4_text": SMALL | {"num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 2, "no_rope_layers": [1, 0]},
    "phi3": SMALL | {"original_max_position_embeddings": 24, "rope_parameters": LONG},
}


@pytest.mark.parametrize("architecture", POSITIONAL)
def test_targets_whose_positions_depend_on_the_cache_or_the_pass(architecture):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        architecture, vocab_size=12, eos_token_id=1, pad_token_id=None, **POSITIONAL[architecture]
    )
    model = AutoModelForCausalLM.from_config(config).eval()
    for matrix in (x for x in model.parameters() if x.ndim > 1):
        matrix.data.normal_(0, 0.3)
    target, prompts = Target(copy.deepcopy(model), tiny.tokenizer(), "tiny"), tiny.prompts(3, 12)
    assert target.tier == ("batched" if architecture == "phi3" else "single")
    replies = Decoder(target, GREEDY, set(), Ngram(), batch_size=3).generate(prompts, 24, tiny.chance())
    assert [r.tokens for r in replies] == [
        tiny.plain_greedy(model, p, min(24, target.position_limit - len(p))) for p in prompts
    ]


@pytest.mark.parametrize(
    "prompts", ["Hello", None, [None], [["hi"]], [{"role": "user"}], [[{"role": "user"}]], ["a\udcff"], [[]]]
)
def test_what_is_no_list_of_prompts_is_refused(prompts):
    speculator = distill.Speculator("none", tiny.target(), Decoder(tiny.target(), GREEDY, set()))
    with pytest.raises(DistillError):
        speculator.generate_batch(prompts, 2)
    assert len(speculator.generate_batch(iter(["a", [{"role": "user", "content": "b"}]]), 2)) == 2
