import json
from dataclasses import replace

import pytest
import tiny
import torch

from distill.corpus import reader
from distill.corpus.batches import micro_batches, possible_anchors
from distill.corpus.generate import Generation
from distill.corpus.prompts import PromptSource
from distill.corpus.reader import read_prompts
from distill.corpus.states import OnlineStates, StoredStates, stored_bytes
from distill.corpus.store import Corpus, Example, split
from distill.errors import DistillError
from distill.files import bundled
from distill.sampling import Sampler
from distill.settings import DataSettings
from distill.target.loading import Target
from distill.target.model import States

TAPS = (1, 2, 3)
HELLO = [{"role": "user", "content": "Héllo"}]


def generation(folder, texts=None, target=None, sampler=None, **settings):
    path = folder / "prompts.jsonl"
    folder.mkdir(exist_ok=True)
    path.write_text("\n".join(json.dumps({"prompt": text}) for text in texts or [f"q{'x' * i}" for i in range(20)]))
    data = DataSettings(**{"max_new_tokens": 10, "batch_size": 4} | settings)
    source = PromptSource(DataSettings(source=str(path)))
    return Generation(folder / "corpus", target or tiny.target(), source, sampler or Sampler(0.7), data, 0)


@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "Héllo"}',
        '\ufeff{"prompt": "H\\u00e9llo"}\r\n\r\n  \r\n',
        '{"Prompt ": "Héllo", "messages": null}',
        '{"turns": ["Héllo"]}',
        '{"messages": [{"Role": "User", "content": [{"type": "text", "text": "Héllo"}]}]}',
        '{"messages": [{"role": "user", "content": "Héllo"}, {"role": "assistant", "content": null}]}',
    ],
)
def test_the_same_prompt_however_it_is_saved(tmp_path, text):
    (tmp_path / "a.jsonl").write_bytes(text.encode())
    assert [prompt.messages for prompt in read_prompts(tmp_path / "a.jsonl")] == [HELLO]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"', "is not JSON"),
        ("[" * 50_000, "nested too deeply"),
        ('"text"', "where a JSON object belongs"),
        ('{"input": "a"}', "it has input"),
        ('{"prompt": " "}', "no user message"),
        ('{"prompt": 7}', "not text"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('{"messages": [{"role": "usr", "content": "a"}]}', "'user'"),
        ('{"prompt": "%s"}' % ("a" * 60_000), "longer than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_line_is_named(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(reader, "LINE_LIMIT", 55_000)
    (tmp_path / "a.jsonl").write_text('{"prompt": "fine"}\n\n' + line)
    with pytest.raises(DistillError, match=f"a.jsonl, line 3 .*{cause}"):
        read_prompts(tmp_path / "a.jsonl")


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
    whole, last, written = (
        source.take(target, start, 2, 4, tiny.chance())[i] for start, i in ((0, 0), (599, 0), (599, 1))
    )
    seed, new = (target.tokenizer.decode(request.tokens) for request in (whole, written))
    assert seed == f"<s>u:{source.prompts[0].messages[0]['content']}</s><s>a:"
    assert new != seed and new.split()[:2] == seed.split()[:2] and new.endswith("</s><s>a:")
    assert written.group == whole.group != last.group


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
    changes = {
        "target weights": {"target": tiny.target(seed=1)},
        "chat template": {"target": retemplated},
        "sampler": {"sampler": Sampler(0.7, top_k=5)},
        "prompts": {"texts": ["a", "b"]},
    }
    for cause, change in changes.items():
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
        for part in ("taps", "final"):
            expected = getattr(alone, part)
            torch.testing.assert_close(getattr(batched[known], part), expected, atol=1e-3, rtol=1e-3)
            assert ((getattr(stored[known], part) - expected).norm(dim=-1) < 0.02 * expected.norm(dim=-1)).all()
    on_disk = sum(path.stat().st_size for path in tmp_path.glob("corpus/states*/*"))
    assert on_disk == pytest.approx(stored_bytes(sum(map(len, examples)), 32, 3), rel=0.06)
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
    stored.write(0, [States(final[:, None], final)])
    assert (stored([Example.of([0] * 100, [0] * 100)]).final[0] - final)[:, 1:].abs().max() < 0.05


def test_the_split_holds_out_whole_groups_and_their_prompts():
    examples = [Example.of([group, copy], [9], group) for group in range(10) for copy in range(3)]
    twin = replace(examples[0], group=7)
    training, validation = split([*examples, twin], 0.2)
    assert {example.group for example in validation} == {0, 1} and len(validation) == 6
    assert len(training) == 24 and all(example is not twin for example in training)


def test_micro_batches_bound_the_padded_size():
    examples = [Example.of([0], [0] * (length - 1)) for length in (5, 30, 9, 4, 10, 5)]
    assert list(micro_batches(examples, 20)) == [[1], [4, 2], [0, 5, 3]]


def test_states_of_an_abandoned_shard_are_not_taken_for_its_successors(tmp_path):
    generation(tmp_path).run(TAPS)
    (tmp_path / "corpus/corpus.json").unlink()
    generation(tmp_path, sampler=Sampler(1.5)).run(None)
    assert not list(tmp_path.glob("corpus/states*/*"))
