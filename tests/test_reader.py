import bz2
import gzip
import json
import lzma
import random
import subprocess
import sys
import tracemalloc
from collections import Counter

import pyarrow.parquet
import pytest

from distill.corpus import rows
from distill.corpus.prompts import PromptSource
from distill.corpus.reader import read_prompts, stream
from distill.errors import DistillError
from distill.settings import DataSettings

PAIRS = [("Héllo; you, there", "007"), ('Two\n"lines"', "None")]
CHATS = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in PAIRS]
SHAPES = {
    "messages": lambda m: {"messages": m, "prompt": None},
    "sharegpt": lambda m: {"conversations": [{"from": f, "value": x["content"]} for f, x in zip(("human", "gpt"), m)]},  # noqa: B905
    "conversations": lambda m: {"Conversations ": [{"Role": x["role"].title(), "content": x["content"]} for x in m]},
    "parts": lambda m: {"messages": [x | {"content": [{"type": "text", "text": x["content"]}]} for x in m]},
    "packed": lambda m: {"messages": json.dumps(m)},
    "alpaca": lambda m: {"instruction": m[0]["content"], "input": "", "output": m[1]["content"]},
    "completion": lambda m: {"prompt": m[0]["content"], "completion": m[1]["content"]},
    "completion messages": lambda m: {"prompt": m[:1], "completion": m[1:]},
    "packed completion": lambda m: {"prompt": json.dumps(m[:1]), "completion": json.dumps(m[1:])},
    "with an id": lambda m: {"conversation": "c-001", "prompt": m[0]["content"], "response": m[1]["content"]},
    "with a count": lambda m: {"messages": 4, "question": m[0]["content"], "answer": m[1]["content"]},
    "from pandas": lambda m: {"instruction": m[0]["content"], "input": float("nan"), "output": m[1]["content"]},
    "question": lambda m: {"question": m[0]["content"], "answer": m[1]["content"]},
}
LINES = "".join(json.dumps({"messages": chat}, ensure_ascii=False) + "\n" for chat in CHATS)
TABLE = 'prompt,completion\n"Héllo; you, there",007\n"Two\n""lines""",None\n'
SAVED = {
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n  \r\n"),
    "notepad.jsonl.txt": LINES,
    "indented.json.txt": "\n" + json.dumps([{"messages": chat} for chat in CHATS], indent=2),
    "joined.csv": TABLE.replace("007\n", "007\n\ufeffprompt,completion\n"),
    "no-suffix": LINES.strip(),
    "array.JSON": json.dumps([{"messages": chat} for chat in CHATS], indent=2),
    "plain.csv": TABLE,
    "fenced.csv": f"```csv\n{TABLE}```\n",
    "excel.csv": "\ufeff" + TABLE.replace("\n", "\r\n") + ",\r\n",
    "titled.csv": 'sep=;\nOur prompt, exported\n\nPrompt ;id;COMPLETION;\n"Héllo; you, there";1; 007;\n;;;\n'
    '"Two\n""lines""";2;None;\n',
    "tabs.tsv": 'prompt\tcompletion\nHéllo; you, there\t007\n"Two\n""lines"""\tNone',
    "tabs.txt": 'prompt\tcompletion\nHéllo; you, there\t007\n"Two\n""lines"""\tNone',
}


def read(path, text=None, **options):
    if text is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return [prompt.conversation for prompt in stream(path, **options)]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_conversations(tmp_path, shape):
    shaped = list(map(SHAPES[shape], CHATS))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(shaped), tmp_path / "a.parquet")
    assert read(tmp_path / "a.jsonl", "\n".join(map(json.dumps, shaped))) == read(tmp_path / "a.parquet") == CHATS


@pytest.mark.parametrize("name", SAVED)
def test_the_same_conversations_however_they_are_saved(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == CHATS


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_files_are_read_and_a_cut_one_is_refused(tmp_path, suffix):
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    packed = packers.get(suffix, lambda raw: pyarrow.compress(raw, "zstd", asbytes=True))(TABLE.encode())
    assert read(tmp_path / f"a.csv.{suffix}", packed) == CHATS
    with pytest.raises(DistillError, match="Cannot read"):
        read(tmp_path / f"a.csv.{suffix}", packed[:-9])


def test_json_is_read_alike_wherever_its_chunks_end(tmp_path, monkeypatch):
    given = [{"prompt": f"é\U0001f600 {'x' * i}", "n": [-1.5e10, True, None]} for i in range(12)]
    for chunk in range(1, 30):
        monkeypatch.setattr(rows, "CHUNK", chunk)
        (tmp_path / "a.json").write_text(json.dumps(given, indent=1))
        found = list(rows.file_rows(tmp_path / "a.json", ()))
        assert [row for _, row in found] == given and found[-1][0].endswith(f"line {2 + 8 * 11}")


def test_folders_and_globs(tmp_path, capsys):
    first, second = LINES.splitlines()
    files = {"a/train-0.jsonl": first, "b.json": second, "test.jsonl": '{"prompt": "held out"}'}
    for name, text in (files | {"README.txt": "x", ".cache/c.json": "x", "notes.md": "x"}).items():
        (tmp_path / "set [1]" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set [1]" / name).write_text(text, encoding="utf-8")
    assert read(tmp_path / "set [1]", notes=Counter()) == CHATS and "test.jsonl" in capsys.readouterr().err
    assert [prompt.messages[0]["content"] for prompt in read_prompts(tmp_path / "set [1]")] == ["held out"]
    assert read(tmp_path / "**/train-*") == CHATS[:1]
    for missing in (tmp_path / "*.csv", "nowhere/a.jsonl"):
        with pytest.raises(DistillError, match="no prompt file"):
            read_prompts(missing)


def test_hub_names_and_saved_folders_go_through_datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "hub").mkdir()
    for split, line in zip(("train", "test"), LINES.splitlines(), strict=True):
        (tmp_path / f"hub/{split}.jsonl").write_text(line, encoding="utf-8")
    load, cache = datasets.load_dataset, str(tmp_path / "cache")
    folders = {"owner/chats": str(tmp_path / "hub")}  # a hub's repository is such a folder
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *a, **k: load(folders[name], *a, cache_dir=cache, **k))
    assert read("owner/chats", notes=Counter()) == read("owner/chats:default:train") == CHATS[:1]
    assert read("owner/chats") == read("owner/chats:test", notes=Counter()) == CHATS[1:]
    with pytest.raises(DistillError, match=r"no split 'dev'.*train"):
        read("owner/chats:dev")
    datasets.Dataset.from_list([{"messages": chat} for chat in CHATS]).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == CHATS


def test_columns_are_mapped(tmp_path):
    table = TABLE.replace("prompt,completion", "Ticket body,Resolution")
    with pytest.raises(DistillError, match=r"no header.*Ticket body.*data.columns"):
        read(tmp_path / "a.csv", table)
    assert read(tmp_path / "a.csv", columns={"prompt": ["ticket body"], "completion": ["Resolution"]}) == CHATS
    with pytest.raises(DistillError, match="'prompt'"):
        read(tmp_path / "a.csv", columns={"promt": ["a"]})


@pytest.mark.parametrize("notes", [None, Counter()], ids=["evaluation", "training"])
def test_the_lines_of_a_text_file_are_prompts_unless_they_are_mapped_to_text(tmp_path, notes):
    path, asked = tmp_path / "a.txt", {"role": "user", "content": "Why?"}
    assert read(path, "Why?\n\n", notes=notes)[0][0] == asked
    assert read(path, columns={"prompt": ["text"]}, notes=notes)[0][0] == asked
    assert read(path, columns={"text": ["text"]}, notes=notes)[0][0] == {"role": "raw", "content": "Why?"}


def test_a_table_inside_a_cell_is_not_the_header_and_a_count_of_turns_is_no_prompt(tmp_path):
    inner = "Mend this:\nquestion,answer,category\na,b,c"
    found = read(tmp_path / "a.csv", f'id,prompt\n1,First\n2,"{inner}"\n')
    assert [chat[0]["content"] for chat in found] == ["First", inner]
    assert read(tmp_path / "a.jsonl", '{"turns": 3, "text": "Words"}')[0][0]["content"] == "Words"


def test_one_column_keeps_its_commas_and_alpaca_its_input_and_history(tmp_path):
    assert read(tmp_path / "a.csv", "prompt\nYes, no; maybe\n")[0][0]["content"] == "Yes, no; maybe"
    row = {"system": "S", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": 5}
    said = [(m["role"][0], m["content"]) for m in read(tmp_path / "a.jsonl", json.dumps(row))[0]]
    assert said == [("s", "S"), ("u", "a"), ("a", "b"), ("u", "c\n\nd"), ("a", "5")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"\n{"prompt": "b"}', "is not JSON"),
        ('{"prompt": "a', "is not JSON"),
        ('{"a": ' + "[" * 50_000, "nested too deeply"),
        ('{"prompt": "a", "b": %s}' % ("[" * 100 + "]" * 100), "limit is 100 levels"),
        ('{"prompt": %s}' % ("1" * 5000), "number is too long"),
        ('"text"', "where a JSON object belongs"),
        ('{"input": "a"}', r"it has \['input'\]"),
        ('{"prompt": " "}', "no user message"),
        ('{"prompt": {"a": 1}}', "not text"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ('{"prompt": "caf\udce9"}', "not UTF-8"),
        ('{"messages": [{"role": "usr", "content": "a"}]}', "'user'"),
        ('{"input_ids": [1, 2], "labels": [1]}', "for each token"),
        ('{"prompt": "%s"}' % ("a" * 60_000), "longer than the limit"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_broken_line_is_named(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(rows, "ROW_LIMIT", 55_000)
    monkeypatch.setattr(rows, "CHUNK", 1000)
    with pytest.raises(DistillError, match=f"a.jsonl, line 3 .*{cause}"):
        read(tmp_path / "a.jsonl", ('{"prompt": "fine"}\n\n' + line).encode(errors="surrogateescape"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", TABLE + "Yes, or no?,Yes\n", "line 5 has more cells"),
        ("a.csv", TABLE + "Two\nlines,Yes\n", "line 5 has fewer cells"),
        ("a.csv", TABLE + '"Open,a\nb,c\n', "line 5 is not CSV"),
        ("a.csv", TABLE.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", "prompt,Prompt\na,b", "twice"),
        ("a.csv", "prompt\n\"[{'role': 'user', 'content': 'a'}]\"", "line 2 holds messages as Python prints them"),
        ("a.csv", "prompt\n", "holds no prompts"),
        ("a.json", '[{"prompt": "a"},', "cut short"),
        ("a.parquet", "text", "Cannot read"),
        ("a.xlsx", "PK", "CSV UTF-8"),
    ],
    ids=lambda value: ascii(value[-12:]),
)
def test_a_broken_file_is_refused(tmp_path, name, text, message):
    with pytest.raises(DistillError, match=message):
        read(tmp_path / name, text)


def test_training_counts_the_rows_that_it_cannot_use(tmp_path):
    picture = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]}
    given = [picture, {"conversations": []}, {"prompt": None, "completion": "a"}, {"prompt": "fine"}]
    assert len(read(tmp_path / "a.jsonl", "\n".join(map(json.dumps, given)), notes=(notes := Counter()))) == 1
    assert sorted(notes.values()) == [1, 2] and "picture" in min(notes, key=notes.get)


def test_no_row_ends_in_a_traceback(tmp_path):
    rng = random.Random(0)
    keys = "messages prompt turns input_ids text input output history tools labels role content type value name"
    keys = [*keys.split(), "tool_calls", "function", "arguments", "system", "reasoning"]
    words = [None, 1, True, "", "[", '["a"]', "user", "assistant", "tool_call", "function_call", "text", "tool_result"]

    def value(depth):
        kind = rng.randrange(4 if depth else 1)
        if kind == 1:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        if kind == 2:
            return [{"role": rng.choice(words[6:10]), "content": value(depth - 1), rng.choice(keys): value(depth - 1)}]
        return {key: value(depth - 1) for key in rng.sample(keys, 3)} if kind else rng.choice(words)

    accepted = 0
    for _ in range(1500):
        row = {rng.choice(keys[:5]): value(3), rng.choice(keys): value(2)}
        try:
            accepted += len(read(tmp_path / "a.jsonl", json.dumps(row)))
        except DistillError as error:
            assert "a.jsonl, line 1" in str(error)
    assert accepted > 50


def test_memory_does_not_grow_with_the_source(tmp_path):
    peaks = []
    for count in (100, 1000):
        (tmp_path / "a.json").write_text(json.dumps([{"prompt": f"{i} {'x' * 4000}"} for i in range(count)]))
        tracemalloc.start()
        assert len(PromptSource(DataSettings(source=str(tmp_path / "a.json"))).prompts) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000  # the source grew by 3,600,000 bytes


def test_plain_files_need_no_heavy_import():
    script = "import sys; from distill.corpus.reader import *; from distill.files import bundled\n"
    script += "read_prompts(bundled('data') / 'suite.jsonl'); assert not {'datasets', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
