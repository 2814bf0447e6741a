import json
from collections import Counter
from itertools import groupby
from pathlib import Path

import pytest
import tiny
from typer.testing import CliRunner

from distill.cli import app
from distill.corpus.dialogue import Dialogue
from distill.corpus.reader import Prompt, read_prompts
from distill.decoding.loop import Reply
from distill.errors import DistillError
from distill.evaluation.live import take_turns
from distill.settings import TargetSettings
from distill.target.chat import Chat
from distill.target.loading import Target

SHARED = Path(__file__).parents[2] / "shared/data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data is not in ../shared/data")
# As Qwen3's: it drops the thinking before the last question, and switches it off by closing an empty thought.
THINKING = (
    "{% if tools %}<s>tools:{{ tools | tojson }}</s>\n{% endif %}"
    "{% set last = namespace(at=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.at = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role }}:"
    "{% if m.role == 'assistant' %}"
    "{% set thought = m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '') %}"
    "{% if loop.index0 > last.at and (loop.last or thought) %}<think>{{ thought }}</think>{% endif %}"
    "{{ m.content.rpartition('</think>')[2] }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}</s>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
LOOP = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}"
QUIRKS = {  # a template, and the prompt and the reply that it makes of a question Q with the answer A
    "text after the end of a turn": (LOOP + "</s>\n\n{% endfor %}{{ '<s>a:' * add_generation_prompt }}", "A</s>"),
    "a second end": (LOOP + "</s>{% endfor %}{{ '<s>a:' if add_generation_prompt else '<s>' }}", "A</s>"),
    "always prompts": (LOOP + "</s>{% endfor %}<s>a:", "A</s>"),
    "the next speaker ends a turn": (LOOP + "{% endfor %}{{ '<s>a:' * add_generation_prompt }}", "A<s>"),
    "prompts with an open thought": (LOOP + "</s>{% endfor %}{{ '<s>a:<think>' * add_generation_prompt }}", "A</s>"),
    "closes a tag before the end": (LOOP + "<s>x</s>{% endfor %}{{ '<s>a:' * add_generation_prompt }}", "A<s>x</s>"),
    "none": (None, "A</s>"),
}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]


def chat(template=THINKING, **settings):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return Chat.of(tokenizer, TargetSettings(model="tiny", **settings))


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture
def turns(tmp_path):
    """A row → for each example, each reply with all that precedes it. `writes` are the target's replies, if any."""

    def turns(row, of=None, max_length=4096, writes=None, notes=None):
        of, notes = of or chat(), Counter() if notes is None else notes
        (tmp_path / "a.jsonl").write_text(json.dumps({"messages": row} if isinstance(row, list) else row))
        dialogue = Dialogue(of, read_prompts(tmp_path / "a.jsonl")[0], max_length, notes, writes and {1})
        for text in writes or []:
            dialogue.answer(of.tokens(text))
        assert not dialogue.asking
        found = []
        for tokens, trained in dialogue.examples:
            runs = [list(run) for is_reply, run in groupby(range(len(tokens)), trained.__getitem__) if is_reply]
            parts = [(tokens[: run[0]], tokens[run[0] : run[-1] + 1]) for run in runs]
            found.append([tuple(map(of.tokenizer.decode, part)) for part in parts])
        return found

    return turns


@pytest.mark.parametrize("inline", [False, True])
def test_each_thinking_turn_is_trained_once_after_its_serving_prompt(turns, inline):
    replies = [
        assistant(f"<think>T{i}</think>A{i}") if inline else assistant(f"A{i}", thinking=f"T{i}") for i in (1, 2)
    ]
    first = "<s>user:Q1</s>\n<s>assistant:"
    second = first + "A1</s>\n<s>user:Q2</s>\n<s>assistant:"
    row = [user("Q1"), replies[0], user("Q2"), replies[1]]
    assert turns(row) == [[(first, "<think>T1</think>A1</s>")], [(second, "<think>T2</think>A2</s>")]]
    assert turns(row, chat(template_args={"enable_thinking": False})) == [
        [(first + "<think></think>", "A1</s>")],
        [(second + "<think></think>", "A2</s>")],
    ]


def test_turns_that_the_template_leaves_alone_share_an_example(turns):
    row = [assistant("Welcome"), user("Q0"), assistant("Shot", weight=0), user("Q1"), assistant("A1"), user("Q2")]
    first = "<s>s:Be brief.</s><s>a:Welcome</s><s>u:Q0</s><s>a:Shot</s><s>u:Q1</s><s>a:"
    expected = [[(first, "A1</s>"), (first + "A1</s><s>u:Q2</s><s>a:", "A2</s>")]]
    briefed = chat(tiny.TEMPLATE, system="Be brief.")
    assert turns([*row, assistant("A2")], briefed) == expected
    assert turns(row, briefed, writes=["A1</s>", "A2</s>"]) == expected


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_reply_is_its_words_and_its_end_whatever_the_template_adds(turns, quirk):
    of, reply = chat(QUIRKS[quirk][0]), QUIRKS[quirk][1]
    served = (
        "Q"
        if quirk == "none"
        else of.tokenizer.apply_chat_template([user("Q")], None, None, None, True, tokenize=False)
    )
    assert turns([user("Q"), assistant("A")], of) == [[(served, reply)]]


def test_a_thought_that_the_prompt_opens_is_not_opened_again(turns):
    of = chat(QUIRKS["prompts with an open thought"][0].replace("m.content", "m.content.split('</think>')[-1]"))
    assert turns([user("Q"), assistant("<think>T</think>A")], of) == [[("<s>u:Q</s><s>a:<think>", "T</think>A</s>")]]


def test_no_token_straddles_the_start_of_a_reply():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([":A"])
    prompt, reply = Chat(tokenizer).turn([user("Q")], assistant("A"))
    assert prompt == Chat(tokenizer).prompt([user("Q")]) and tokenizer.decode(reply) == "A</s>"


@pytest.mark.parametrize(
    "calling",
    [
        *(
            {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": a}}]} | c
            for a in ({"x": 1}, '{"x":1}')
            for c in ({}, {"content": None}, {"content": ""})
        ),
        {"from": "function_call", "value": '{"name": "add", "arguments": {"x": 1}}'},
        assistant(None, function_call={"name": "add", "arguments": '{"x": 1}'}),
        assistant([{"type": "tool_call", "value": '{"name": "add", "arguments": {"x": 1}}'}]),
        assistant([{"type": "tool_use", "id": "7", "name": "add", "input": {"x": 1}}]),
    ],
)
def test_a_tool_call_gives_the_same_tokens_however_it_is_written(turns, calling):
    row = {"messages": [user("Q"), calling, {"role": "tool", "content": "2"}, assistant("A")], "tools": TOOLS}
    first, call = f"<s>tools:{json.dumps(TOOLS)}</s>\n<s>user:Q</s>\n<s>assistant:", '<call>add{"x": 1}</call></s>'
    second = first + call + "\n<s>tool:2</s>\n<s>assistant:"
    assert turns(row) == [[(first, "<think></think>" + call)], [(second, "<think></think>A</s>")]]
    assert turns(row, writes=["No</s>", "B</s>"]) == [[(first, "No</s>")], [(second, "B</s>")]]
    plain = turns(row, chat(tiny.TEMPLATE), notes=(notes := Counter()))
    assert plain[0][0][1] == '{"name": "add", "arguments": {"x": 1}}</s>' and "tool definitions" in next(iter(notes))


def test_calls_get_ids_and_are_written_out_where_the_template_would_lose_them(turns):
    row = [user("Q"), {"from": "function_call", "value": '{"name": "add"}'}, {"from": "observation", "value": "2"}]
    ending = "</s>{% endfor %}{{ '<s>a:' * add_generation_prompt }}"
    by_id = (
        LOOP + "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.id }}{% endfor %}{{ m.tool_call_id }}" + ending
    )
    assert turns([*row, assistant("A")], chat(by_id))[0][1][0].endswith("a:add c00001000</s><s>t:2c00001000</s><s>a:")
    only_for_null = LOOP + "{{ m.tool_calls if m.content is none }}" + ending
    assert turns(row, chat(only_for_null))[0][0][1] == '{"name": "add", "arguments": {}}</s>'


def test_the_targets_own_thinking_is_dropped_from_later_prompts_as_in_serving(turns):
    channels = "{% for m in messages %}<s>{{ m.role[0] }}:{% if loop.last and m.thinking %}hm<s>{{ m.thinking }}<s>so"
    channels += "<s>{% endif %}{{ m.content }}</s>{% endfor %}{{ '<s>a:' * add_generation_prompt }}"
    found = turns({"turns": ["Q1", "Q2"]}, chat(channels), writes=["hm<s>T<s>so<s>A1</s>", "A2</s>"])
    second = "<s>u:Q1</s><s>a:A1</s><s>u:Q2</s><s>a:"
    assert found[1] == [(second, "A2</s>")]

    def write(prompts):
        return [Reply(0, prompts[0], 99, target.chat.tokens("hm<s>T<s>so<s>A1</s>"), finish_reason="stop")]

    target = Target(tiny.model(), chat(channels).tokenizer, "tiny")
    (measured,) = take_turns(write, target, [Prompt([user("Q1")], "", later_turns=("Q2",))])
    assert target.tokenizer.decode(measured[1].prompt) == second  # evaluation shows the same


def test_truncation_keeps_what_fits_and_counts_the_rest(turns):
    row, of, notes = [user("Q"), assistant("Answer")], chat(tiny.TEMPLATE), Counter()
    assert turns(row, of, 11, notes=notes) == [[("<s>u:Q</s><s>a:", "Ans")]]
    assert turns(row, of, 8, notes=notes) == []
    assert turns(row, chat("{{ raise_exception('No users.') }}"), notes=notes) == []
    assert [note.split()[1].strip(":") for note in notes] == ["cut", "dropped", "dropped"] and "No users." in [*notes][
        2
    ]


def test_plain_text_and_token_ids_pass_by_the_template(turns):
    assert turns({"text": "abcdefg"}) == [[("a", "bcdefg</s>")]]
    assert turns({"text": "abcdefg"}, writes=["X"]) == [[("abcd", "X")]]
    ids, mask = chat().tokens("abcdef"), [0, 0, 1, 1, 0, 1]
    labels = [token if kept else -100 for token, kept in zip(ids, mask, strict=True)]
    padded = {"input_ids": [0, *ids], "labels": [0, *labels], "attention_mask": [0] + [1] * 6}
    for row in ({"token_ids": ids, "trained": mask}, padded):
        assert turns(row) == [[("ab", "cd"), ("abcde", "f")]]
        assert turns(row, writes=["X", "Y"]) == [[("ab", "X"), ("abXe", "Y")]]
    with pytest.raises(DistillError, match="line 1 has token ids outside"):
        turns({"input_ids": [1, 258]})


def inspect(path, target, *options):
    result = CliRunner().invoke(app, ["inspect", str(path), "--target", str(target), *options], catch_exceptions=False)
    return [json.loads(line) for line in result.stdout.splitlines()] if "--json" in options else result.stdout


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A tokenizer, and no weights."""
    chat().tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("thinker"))
    return folder


def test_inspect_shows_the_trained_tokens_and_reads_its_own_output(tmp_path, thinker):
    (tmp_path / "a.csv").write_text("body,reply\nQ\x1b[2J,None\nLone,\n")
    options = "--columns", "{prompt: body, completion: reply}", "--template-args", "{enable_thinking: false}"
    shown = inspect(tmp_path / "a.csv", thinker, *options)
    assert "Q\\x1b[2J</s>\n<s>assistant:<think></think>[[None</s>]]" in shown and "2 examples" in shown
    answered, lone = inspect(tmp_path / "a.csv", thinker, *options, "--json")
    assert answered["trained_text"] == "None</s>" and answered["trained"][-6:] == [0, 1, 1, 1, 1, 1]
    assert len(lone["trained"]) == len(lone["token_ids"]) and not any(lone["trained"])
    (tmp_path / "ids.jsonl").write_text(json.dumps(answered))
    assert inspect(tmp_path / "ids.jsonl", thinker, "--json") == [answered]


@needs_shared
def test_the_same_chat_gives_the_same_tokens_in_every_file(target_folder):
    found = [inspect(path, target_folder, "--json") for path in (SHARED / "formats/same-chat").iterdir()]
    assert len(found) == 7 and all(examples == found[0] for examples in found)
    replies = ["Espresso.", "8", 'Rain taps the "tin" roof,\nthen it stops.', "None"]
    assert [example["trained_text"] for example in found[0]] == [reply + "</s>" for reply in replies]


@needs_shared
@pytest.mark.parametrize("name", ["sharegpt-tools.json", "typed-parts-reasoning.jsonl"])
def test_real_tool_chats_train_each_reply_once(thinker, name):
    text = (SHARED / "formats" / name).read_text(encoding="utf-8")
    said = "".join(
        x["trained_text"] for x in inspect(SHARED / "formats" / name, thinker, "--json", "--max-length=99999")
    )
    calls = text.count('"from": "function_call"') + text.count('"type": "tool_call"')
    replies = sum(map(text.count, ('"from": "gpt"', '"from": "function_call"', '"role": "assistant"')))
    assert (said.count("<call>"), said.count("</s>")) == (calls, replies) and calls > 10


def test_template_arguments_cannot_replace_the_template(capsys):
    with pytest.raises(DistillError, match="cannot set 'chat_template'"):
        chat(template_args={"chat_template": "x"})
    with pytest.raises(DistillError, match="'enable_thinking' meant"):
        chat(template_args={"enable_thinkng": False})
    chat(template_args={"reasoning_effort": "low"})  # another model's, which serving ignores too
    assert "does not use 'reasoning_effort'" in capsys.readouterr().err
