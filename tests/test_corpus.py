import json
import os
import random
import signal
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from processes import Group

from distill import ranks
from distill.corpus import order
from distill.corpus.batches import micro_batches, possible_anchors
from distill.corpus.generate import Generation
from distill.corpus.prompts import PromptSource
from distill.corpus.reader import read_prompts
from distill.corpus.states import OnlineStates, StoredStates, stored_bytes
from distill.corpus.store import Corpus, Example, split
from distill.decoding.loop import Decoder
from distill.errors import DistillError
from distill.files import bundled, digest
from distill.sampling import Sampler
from distill.settings import DataSettings, TargetSettings
from distill.target.loading import Target
from distill.target.model import States

TAPS = (1, 2, 3)


def generation(folder, texts=None, target=None, sampler=None, **settings):
    """`texts` are prompts, or whole rows."""
    path = folder / "prompts.jsonl"
    folder.mkdir(exist_ok=True)
    rows = [{"prompt": x} if isinstance(x, str) else x for x in texts or [f"q{'x' * i}" for i in range(20)]]
    path.write_text("\n".join(map(json.dumps, rows)))
    data = DataSettings(**{"source": str(path), "max_new_tokens": 10, "batch_size": 4} | settings)
    corpus = Path(data.corpus or folder / "corpus")
    return Generation(corpus, target or tiny.target(), PromptSource(data), sampler or Sampler(0.7), data, 0)


def stored_files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.safetensors")}


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


def test_the_suite_shares_no_phrase_with_the_seeds():
    def phrases(name):
        texts = [prompt.messages[0]["content"].lower().split() for prompt in read_prompts(bundled("data") / name)]
        return {tuple(words[i : i + 8]) for words in texts for i in range(max(1, len(words) - 7))}

    assert not phrases("suite.jsonl") & phrases("seed-prompts.jsonl")


def test_evaluation_prompts_are_not_trained_on():
    seeds = read_prompts(bundled("data") / "seed-prompts.jsonl")
    assert {p.place for p in PromptSource(DataSettings(), seeds[:5]).prompts} == {p.place for p in seeds[5:]}


def test_after_the_seeds_the_target_writes_its_own_prompts():
    target, source = tiny.target(), PromptSource(DataSettings())

    def write(prompts, limits, sampler):
        return Decoder(target, sampler, target.stop_tokens).generate(prompts, limits, tiny.chance())

    (whole, group), (last, other), (written, same) = source.take(target, 0, 1, write) + source.take(
        target, 599, 2, write
    )
    seed, new = (prompt.messages[0]["content"] for prompt in (whole, written))
    assert (whole, last) == (source.prompts[0], source.prompts[599])
    assert new != seed and new.split()[:2] == seed.split()[:2]
    assert same == group != other


def test_replies_are_the_targets_own_and_only_they_are_trained_on(tmp_path):
    examples = generation(tmp_path, sampler=Sampler(0.0)).run(None)
    assert len(examples) == 20 and not list(tmp_path.glob("corpus/states*"))
    for example in examples[:5]:
        assert tiny.tokenizer().decode(example.prompt).endswith("</s><s>a:")
        assert example.tokens[example.trained].tolist() == tiny.plain_greedy(tiny.model(), example.prompt, 10, {1})


def test_truncation_keeps_what_fits_and_counts_what_does_not(tmp_path, capsys):
    examples = generation(tmp_path, ["a", "abc", "abcd", "abcdefg"], max_length=11).run(None)  # the template adds 7
    assert sorted(len(possible_anchors(example)) for example in examples) == [1, 3]
    assert "2 prompts dropped" in capsys.readouterr().err
    with pytest.raises(DistillError, match="No prompt is shorter than 5"):
        generation(tmp_path / "short", max_length=5).run(None)
    assert len(generation(tmp_path / "short", max_length=50).run(None)) == 20  # the advice works in the same folder


def test_an_interrupted_generation_resumes_to_the_same_corpus(tmp_path, monkeypatch):
    generation(tmp_path / "whole", tokens=300).run(TAPS)
    append = Corpus.append

    def interrupted(corpus, *arguments, **counts):
        if len(corpus.shards) == 2:
            raise KeyboardInterrupt
        append(corpus, *arguments, **counts)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Corpus, "append", interrupted)
        generation(tmp_path / "resumed", tokens=300).run(TAPS)
    with (tmp_path / "resumed/corpus/shards.jsonl").open("a") as log:
        log.write('{"tokens": 7')  # a line that the kill tore
    examples = generation(tmp_path / "resumed", tokens=300).run(TAPS)
    assert 300 <= sum(int(example.trained.sum()) for example in examples) < 400
    files = list((tmp_path / "whole").rglob("*.safetensors"))
    assert len(files) > 6
    assert all(f.read_bytes() == (tmp_path / "resumed" / f.relative_to(tmp_path / "whole")).read_bytes() for f in files)
    assert len(generation(tmp_path / "resumed", tokens=50).run(TAPS)) < len(examples)


def test_a_corpus_made_differently_is_never_reused(tmp_path):
    generation(tmp_path).run(None)
    retemplated = Target(tiny.model(), tiny.tokenizer(), "tiny")
    retemplated.tokenizer.chat_template += " "
    briefed, switched = (
        Target(tiny.model(), tiny.tokenizer(), TargetSettings(model="tiny", **given))
        for given in ({"system": "Be brief."}, {"template_args": {"enable_thinking": False}})
    )
    texts = [f"q{'x' * i}" for i in range(20)]
    changes = [
        ("target weights", {"target": tiny.target(seed=1)}),
        *(("chat template", {"target": target}) for target in (retemplated, briefed, switched)),
        ("sampler", {"sampler": Sampler(0.7, top_k=5)}),
        ("prompts", {"texts": ["a", "b"]}),
        ("prompts", {"texts": [{"turns": [text, "And?"]} for text in texts]}),
        ("prompts", {"texts": [{"prompt": text, "tools": [{"name": "f"}]} for text in texts]}),
        ("prompts", {"replies": "given"}),
    ]
    for cause, change in changes:
        with pytest.raises(DistillError, match=f"made differently .{cause} was"):
            generation(tmp_path, **change)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5_text"])
def test_stored_batched_and_lone_states_agree(tmp_path, architecture, capsys):
    target = tiny.target(architecture)
    examples = generation(tmp_path, target=target).run(TAPS)
    stored, online = StoredStates(tmp_path / "corpus", target, TAPS)(examples), OnlineStates(target, TAPS)
    batched = online(examples)
    for row, example in enumerate(examples):
        alone, known = online([example])[0, :-1], (row, slice(len(example) - 1))
        for part, first in (("taps", 0), ("final", len(example.prompt) - 1)):
            expected = getattr(alone, part)
            torch.testing.assert_close(getattr(batched[known], part), expected, atol=1e-3, rtol=1e-3)
            error = (getattr(stored[known], part) - expected).norm(dim=-1) / expected.norm(dim=-1)
            assert error[first:].max() < 0.02
    on_disk = sum(path.stat().st_size for path in tmp_path.glob("corpus/states*/*"))
    assert on_disk == pytest.approx(stored_bytes(sum(map(len, examples)), examples.trained_tokens, 32, 3), rel=0.06)
    assert "Stored states will take" in capsys.readouterr().err


def test_other_taps_get_their_own_states(tmp_path):
    target, examples = tiny.target(), generation(tmp_path).run(TAPS)
    other = StoredStates(tmp_path / "corpus", target, (2,))
    other.complete(examples)
    expected = OnlineStates(target, (2,))(examples[-1:]).taps
    assert (other(examples[-1:]).taps - expected).norm() < 0.02 * expected.norm()
    untapped = StoredStates(tmp_path / "corpus", target, ())
    untapped.complete(examples)
    assert not untapped.folder.exists() and untapped(examples).taps.numel() == 0
    assert torch.equal(untapped(examples).final, StoredStates(tmp_path / "corpus", target, TAPS)(examples).final)


def test_an_outlying_channel_does_not_blur_the_others(tmp_path):
    torch.manual_seed(0)
    final = torch.randn(200, 32) * torch.tensor([1000.0] + [1.0] * 31)
    stored = StoredStates(tmp_path, tiny.target(), (1,))
    examples = [Example.of([0], [0] * 199)]
    stored.write(0, examples, [States(final[:, None], final)])
    assert (stored(examples).final[0] - final)[:, 1:].abs().max() < 0.05


def test_the_split_holds_out_whole_groups_and_their_prompts(tmp_path):
    examples = [Example.of([group, copy], [9], group) for group in range(10) for copy in range(3)]
    corpus = Corpus(tmp_path, {})
    corpus.write(0, [*examples, replace(examples[0], group=7)])
    training, validation = split(corpus.examples(1), 0.2)
    assert {example.group for example in validation} == {0, 1} and len(validation) == 6
    assert [example.prompt for example in training] == [example.prompt for example in examples[6:]]
    assert training.trained_tokens == 24


def test_micro_batches_bound_the_padded_size():
    examples = [Example.of([0], [0] * (length - 1)) for length in (5, 30, 9, 4, 10, 5)]
    assert list(micro_batches(examples, 20)) == [[1], [4, 2], [0, 5, 3]]


def test_states_of_an_abandoned_shard_are_not_taken_for_its_successors(tmp_path):
    generation(tmp_path).run(TAPS)
    (tmp_path / "corpus/corpus.json").unlink()
    generation(tmp_path, sampler=Sampler(1.5)).run(None)
    assert not list(tmp_path.glob("corpus/states*/*"))


def spans(example):
    """Each reply's start and end."""
    edges = example.trained.int().diff(prepend=torch.zeros(1), append=torch.zeros(1))
    return list(zip(edges.eq(1).nonzero()[:, 0].tolist(), edges.eq(-1).nonzero()[:, 0].tolist(), strict=True))


def test_every_turn_is_regenerated_after_the_targets_own_earlier_replies(tmp_path):
    rows, tokenizer = [chat(f"{i}?", "GIVEN", "more", "GIVEN", "last") for i in range(3)], tiny.tokenizer()
    examples = generation(tmp_path, rows, sampler=Sampler(0.0), max_new_tokens=4).run(TAPS)
    found = [(e.tokens[:start].tolist(), e.tokens[start:end].tolist()) for e in examples for start, end in spans(e)]
    expected = []
    for row in rows:
        messages = []
        for asked in row["messages"][::2]:
            prompt = tokenizer.apply_chat_template([*messages, asked], add_generation_prompt=True, return_dict=False)
            expected.append((prompt, tiny.plain_greedy(tiny.model(), prompt, 4, {1})))
            messages += [asked, {"role": "assistant", "content": tokenizer.decode(expected[-1][1], True)}]
    assert sorted(found) == sorted(expected)
    for example in examples:
        kept = StoredStates(tmp_path / "corpus", tiny.target(), TAPS)([example]).taps[0, :-1]
        assert (kept - OnlineStates(tiny.target(), TAPS)([example]).taps[0, :-1]).norm() < 0.02 * kept.norm()


def test_given_replies_are_kept_without_the_targets_layers(tmp_path, monkeypatch, capsys):
    rows = [chat("a", "one", "b", "two"), chat("c", "x" * 99), chat("d"), chat("e" * 99, "late")]
    made = generation(tmp_path, rows, replies="given", max_length=40, tokens=1000)
    monkeypatch.setattr(made.target, "states", None)
    said = {tiny.tokenizer().decode(example.tokens[example.trained]) for example in made.run(None)}
    assert said == {"one</s>two</s>", "x" * 32}
    report = capsys.readouterr().err
    assert all(f"1 {note}" in report for note in ("replies cut", "replies not given", "prompts dropped: too long"))
    with pytest.raises(DistillError, match="gives no replies"):
        generation(tmp_path / "bare", replies="given").run(None)


def test_conversations_with_one_greeting_are_split_and_evaluation_prompts_are_found_in_them(tmp_path):
    rows = [chat("Hi", "Hello", f"Sum {i}", "No") for i in range(10)]
    training, validation = split(generation(tmp_path, rows, replies="given").run(None), 0.2)
    assert (len(training), len(validation)) == (8, 2)
    briefed = {"system": "Be brief.", "prompt": " Held out"}
    generation(tmp_path / "b", [*rows, briefed, chat("Held out", "Yes", "Why?")])
    (tmp_path / "held.jsonl").write_text('{"question": "Held out"}')
    source = PromptSource(DataSettings(source=str(tmp_path / "b/prompts.jsonl")), read_prompts(tmp_path / "held.jsonl"))
    assert len(source.prompts) == 10


def share_of_a_corpus(folder, killed_at=None):
    """One process's part in generating and completing. Returns the shards that it wrote."""
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    target, wrote, write = Target(tiny.model(), tiny.tokenizer(), "tiny"), [], Corpus.write
    target.stop_tokens = set(range(1, 40))  # replies of many lengths spoil the plans

    def noting(corpus, shard, examples):
        write(corpus, shard, examples)
        wrote.append(shard)
        if shard == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    Corpus.write = noting
    own = folder.with_name(f"prompts-{ranks.rank()}")
    made = generation(own, target=target, tokens=700, batch_size=8, corpus=str(folder))
    StoredStates(folder, target, (2,)).complete(made.run(TAPS))
    return wrote


@pytest.mark.slow
def test_any_number_of_processes_writes_the_same_corpus_and_a_kill_changes_nothing(tmp_path):
    (alone,) = Group(share_of_a_corpus, tmp_path / "one").results()
    assert -signal.SIGKILL in Group(share_of_a_corpus, tmp_path / "many", 3, config="ddp", size=2).wait()
    wrote = Group(share_of_a_corpus, tmp_path / "many", config="ddp", size=4).results()
    assert stored_files(tmp_path / "many") == stored_files(tmp_path / "one")
    assert all(wrote) and sum(map(len, wrote)) > len(alone) - 2  # it kept two shards, and discarded some


@pytest.mark.parametrize("later", [[], ["Old reply", "And then?"]])
def test_a_corpus_of_format_1_opens_and_continues(tmp_path, later):
    rows = [chat(f"q{i}", *later) for i in range(20)]
    for row in rows if later else []:
        row["messages"][1]["tool_calls"] = None  # which that format kept, and hashed
    first = generation(tmp_path, rows, tokens=30)
    count, folder = len(first.run(TAPS)), tmp_path / "corpus"
    identity = first.corpus.identity | {"prompts": f"{digest([row['messages'] for row in rows]):x}"}
    shards = [
        {key: shard[key] for key in ("tokens", "prompts", "seconds")} | {"dropped": 0} for shard in first.corpus.shards
    ]
    (folder / "corpus.json").write_text(json.dumps({"format": 1, "identity": identity, "shards": shards}))
    (folder / "shards.jsonl").unlink()
    before = stored_files(folder)
    assert len(generation(tmp_path, rows, tokens=30).run(TAPS)) == count
    for _ in range(2):
        continued = generation(tmp_path, rows, tokens=200)
        assert continued.run(TAPS).trained_tokens >= 200 and continued.corpus.identity == identity
    assert before.items() < stored_files(folder).items()
    random.Random(0).shuffle(rows)
    assert [p.messages[0] for p in continued.source.prompts] == [row["messages"][0] for row in rows]
    with pytest.raises(DistillError, match="prompts was"):
        generation(tmp_path, rows[1:])


def test_sources_are_mixed_by_weight_and_a_long_one_is_sampled_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr(order, "SHUFFLED_ROWS", 100)
    for name, count in (("a", 1000), ("b", 30)):
        (tmp_path / f"{name}.csv").write_text("prompt\n" + "".join(f"{name} {i}\n" for i in range(count)))

    def read(source):
        return [prompt.messages[0]["content"].split() for prompt in PromptSource(DataSettings(source=source)).prompts]

    a, b = str(tmp_path / "a.csv"), str(tmp_path / "b.csv")
    mixed = read({a: 1, b: 3})[:40]
    assert Counter(name for name, _ in mixed) == {"a": 10, "b": 30} and len(set(map(tuple, mixed))) == 40
    assert len({int(i) // 200 for name, i in mixed if name == "a"}) == 5
    assert len(set(map(tuple, read([a, b])))) == 1030


def test_the_same_weights_under_another_config_do_not_share_a_corpus(tmp_path):
    generation(tmp_path, tokens=20).run(None)
    stretched = tiny.model(rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4})
    target = Target(stretched, tiny.tokenizer(), "tiny")
    assert target.fingerprint == tiny.target().fingerprint
    with pytest.raises(DistillError, match="target config"):
        generation(tmp_path, target=target, tokens=20)


def test_an_evaluation_prompt_is_left_out_under_any_system_prompt(tmp_path):
    def written(name, *rows):
        (tmp_path / name).write_text("\n".join(json.dumps({"prompt": text, "system": system}) for text, system in rows))
        return str(tmp_path / name)

    suite = read_prompts(written("eval.jsonl", ("a", "Be brief."), ("b", None)))
    source = written("train.jsonl", ("a", None), ("a", "Be kind."), ("b", "Be brief."), ("c", "Be brief."), ("d", None))
    assert {p.messages[-1]["content"] for p in PromptSource(DataSettings(source=source), suite).prompts} == {"c", "d"}


def test_an_evaluation_chat_is_left_out_when_the_source_gives_it_as_turns(tmp_path):
    (tmp_path / "eval.jsonl").write_text(json.dumps(chat("Hi", "Hello", "a")))
    (tmp_path / "train.jsonl").write_text("\n".join(json.dumps({"turns": [x, "a"]}) for x in ("Hi", "Ho", "Hey")))
    source = PromptSource(DataSettings(source=str(tmp_path / "train.jsonl")), read_prompts(tmp_path / "eval.jsonl"))
    assert {prompt.messages[0]["content"] for prompt in source.prompts} == {"Ho", "Hey"}
