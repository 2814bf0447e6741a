"""The report's figures against plain counts, formulas and a clock that the test drives."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import published
import pytest
import tiny
import torch
from test_endpoint import URL, stand_in  # noqa: F401
from typer.testing import CliRunner

import distill
from distill.cli import app
from distill.corpus.reader import Prompt
from distill.decoding import round as rounds
from distill.decoding import timing, tuning
from distill.decoding.loop import Decoder, Reply
from distill.drafters.ngram import Ngram
from distill.drafters.standalone import Standalone
from distill.evaluation import cost
from distill.evaluation.counters import Counters, summarise
from distill.evaluation.live import figures
from distill.evaluation.page import read_report, render
from distill.evaluation.report import build_report
from distill.evaluation.samples import samples
from distill.evaluation.sizes import sizes
from distill.evaluation.suites import load_suite
from distill.evaluation.verdict import verdict
from distill.sampling import Sampler
from distill.settings import DecodingSettings, EvalSettings, TargetSettings
from distill.target.loading import Target


def suite(folder, count=3, **settings):
    rows = [{"turns": [f"Question {i}"] * (1 + i % 2), "category": "ab"[i % 2]} for i in range(count)]
    (path := Path(folder, "prompts.jsonl")).write_text("\n".join(map(json.dumps, rows)))
    return EvalSettings(prompts=str(path), **{"max_new_tokens": 9} | settings)


def report_of(target, drafter, settings, **decoding):
    decoder = Decoder(target, Sampler(0), set(), drafter, DecodingSettings(**decoding))
    return build_report("drafter", decoder, target, settings, 0)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(cost, "TIMED_PROMPTS", 1)
    monkeypatch.setattr(tuning, "REPLY_TOKENS", 9)


def test_speed_follows_from_what_passes_cost(tmp_path, monkeypatch):
    """A pass of the target takes 10 s and 1 s a token; a perfect drafter takes no time."""
    target, now = Target(tiny.model(), tiny.tokenizer(), "tiny"), [0]
    drafter = Standalone(tiny.model(), target).freeze(torch.float32)

    def charge(_module, inputs):
        now[0] += 10 + inputs[0].numel()

    target.model.get_input_embeddings().register_forward_pre_hook(charge)
    for module in (timing, rounds):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    report = report_of(target, drafter, suite(tmp_path, 5, batch_size=6))
    assert (report["accepted_length"], report["plain_step_seconds"], report["round_seconds"]) == (4, 11, 14)
    batches = report["cost"]["batches"]
    assert [row["batch"] for row in batches] == [1, 2, 4, 6]
    for row in batches:
        price = (10 + 4 * row["batch"]) / (10 + row["batch"])
        assert row["break_even_accepted_length"] == pytest.approx(price)
        assert [row["speedup"], *row["speedup_ci"]] == pytest.approx([4 / price] * 3)
    assert [row["round_seconds"] for row in report["cost"]["chains"]] == [12, 13, 14, 15, 16]
    # 8 tokens follow the prefill: chains of 4 and 5 both need two rounds, in which they accept 7.
    assert [row["accepted_length"] for row in report["cost"]["chains"]] == [2, 3, 4, 4.5, 4.5]
    assert report["cost"]["best_draft_tokens"] == 4
    assert report["cost"]["break_even_batch"] is None and report["verdict"]["outcome"] == "pays"
    assert report["cost"]["drafting_share"] == 0
    tuned = report["tuned"]  # 7 drafts and the target's own token are the whole reply
    assert (tuned["shape"], tuned["accepted_length"]) == ("a chain of 7 argmax drafts", 8)
    assert tuned["speedup"] == pytest.approx(8 * 11 / 18)

    slow = Standalone(tiny.model(seed=1), target).freeze(torch.float32)  # wrong, and 2 s for each of its three passes
    slow.model.get_input_embeddings().register_forward_pre_hook(lambda *_: now.__setitem__(0, now[0] + 2))
    useless = report_of(target, slow, suite(tmp_path))
    assert useless["speedup"] == pytest.approx(useless["accepted_length"] * 11 / 20)
    assert useless["cost"]["drafting_share"] == pytest.approx(6 / 20)
    assert useless["tuned"] == {"shape": "plain decoding", "speedup": 1}
    assert "picked plain decoding" in render(useless)
    assert useless["cost"]["break_even_batch"] == 1 and useless["verdict"]["outcome"] == "nothing"


def test_bursts_of_rounds_are_timed_as_rounds(monkeypatch):
    now = [0]

    def burst(graphs, rows, longest, count):
        now[0] += 7 * count
        return [graphs.rounds.round(slice(0, rows)) for _ in range(count)]

    monkeypatch.setattr(timing.Graphs, "suit", lambda target: True)
    monkeypatch.setattr(timing.Graphs, "burst", burst)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    decoders = [Decoder(tiny.target(), Sampler(0), set(), drafter) for drafter in (None, Ngram())]
    assert [times.tolist() for times in timing.time_rounds(decoders, [tiny.prompts(2)], 3)] == [[7] * 3] * 2


def test_batches_that_might_not_fit_are_not_timed(tmp_path, monkeypatch):
    target = tiny.target()
    held = sizes(None, target)
    room = 4 * 3 * 50 * held["kv_bytes_per_token"]["target"]  # for twice two caches of three rows
    monkeypatch.setattr(cost.hardware, "memory", lambda _: held["weight_bytes"]["target"] + room)
    report = report_of(target, Ngram(), suite(tmp_path, 8))
    assert [row["batch"] for row in report["cost"]["batches"]] in ([1, 2], [1, 2, 4])
    assert report["cost"]["too_large_batch"] == 2 * report["cost"]["batches"][-1]["batch"]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_chain_length_replays_as_it_decodes(family):
    target = tiny.target(vocab_size=6)
    drafter = tiny.drafter(family, target, noise=0.3).freeze(torch.float32)
    decoder, prompts = Decoder(target, Sampler(0), set(), drafter, batch_size=8), tiny.prompts(8, 6)
    chains = cost.Bench(decoder, target, decoder.generate(prompts, 16, tiny.chance())).chains()
    assert len(chains) == min(5, drafter.max_depth)
    for length, (cut, replayed) in enumerate(chains, 1):
        replies = cut.generate(prompts, 16, tiny.chance())
        assert cut.settings.draft_tokens == length
        assert replayed["by_prompt"] == [[sum(reply.accepted), len(reply.accepted)] for reply in replies]
    assert chains[0][1]["accepted"] > 0


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sizes_are_those_of_the_weights_before_packing(family):
    target, plain = tiny.target(), tiny.model()
    drafter = tiny.drafter(family, target, vocabulary=50 if family == "eagle3" else None)
    count = sum(x.numel() for x in drafter.parameters()) + 50 * 32 * (family == "eagle3")
    layer = 2 * 2 * 8 * 4  # keys and values, heads, their width, bytes
    layers = {"eagle3": 1, "dflash": 2, "dspark": 2, "standalone": 4}[family]
    assert sizes(drafter.freeze(torch.float32), target) == {
        "parameters": {"drafter": count, "target": plain.num_parameters()},
        "weight_bytes": {"drafter": 4 * count, "target": 4 * plain.num_parameters()},
        "kv_bytes_per_token": {"drafter": layers * layer, "target": 4 * layer},
    }


def test_tied_weights_count_once_and_recurrent_layers_hold_no_keys():
    assert sizes(None, tiny.target("qwen3"))["weight_bytes"]["target"] == 4 * tiny.model("qwen3").num_parameters()
    assert sizes(Ngram(), tiny.target("qwen3_5_text"))["kv_bytes_per_token"] == {"drafter": 0, "target": 2 * 128}


@pytest.mark.parametrize("architecture", published.MTP_TARGETS)
def test_a_targets_own_mtp_layer_gets_a_whole_report(tmp_path, architecture):
    speculator = distill.load("mtp", published.write_target(tmp_path, architecture), "float32", temperature=0)
    settings = suite(tmp_path, 2, max_new_tokens=4)
    report = speculator.evaluate(**settings.model_dump())
    assert report["cost"]["chains"][2]["accepted_length"] == report["accepted_length"]
    assert 0 < report["cost"]["kv_bytes_per_token"]["drafter"] < report["cost"]["kv_bytes_per_token"]["target"]
    assert len(report["cost"]["batches"]) == (3 if speculator.target.tier == "batched" else 1)


def test_a_short_context_window_and_one_token_replies_are_timed(tmp_path):
    target = tiny.target("gpt2", max_position_embeddings=24)
    report = report_of(target, Ngram(), suite(tmp_path, 2, max_new_tokens=1), draft_tokens=16)
    assert (report["rounds"], report["accepted_length"]) == (0, 1) and report["speedup"] > 0
    json.dumps(report, allow_nan=False)


def test_rounds_are_counted_under_the_context_in_which_they_began():
    # The rounds begin with 62, 64, 68 and 69 tokens, and then with 129.
    talks = [[Reply(0, [0] * 61, 9, accepted=[1, 3, 0, 2]), Reply(0, [0] * 128, 9, accepted=[1])]]
    contexts = figures(talks, [Prompt([], "")], 3)["contexts"]
    counted = {span: (row["accepted"], row["rounds"]) for span, row in contexts.items()}
    assert counted == {"1-64": (4, 2), "65-128": (2, 2), "129-256": (1, 1)}


def test_a_sample_is_the_reply_with_characters_whole_and_each_piece_credited():
    target = tiny.target()
    tokens = target.tokenizer.encode("a€bc!")  # the euro sign takes three
    rejected = [[], target.tokenizer.encode("x"), []]
    reply = Reply(0, [5], 99, [*tokens, 1], [1, 2, 1], rejected=rejected, finish_reason="stop")
    (sample,) = samples(target, [Prompt([{"role": "user", "content": "?"}], "")], [[reply]])
    expected = [["target", "a"], ["accepted", "€b"], ["rejected", "x"], ["target", "c"], ["accepted", "!"]]
    assert sample["pieces"] == expected and not sample["cut"]


@pytest.mark.parametrize(
    ("own", "lookup", "at_eight", "outcome", "words"),
    [
        (1.5, 1.1, 1.3, "pays", "1.50x the speed of plain decoding at batch 1 (free n-gram lookup: 1.10x), and still"),
        (1.5, 1.1, 0.8, "pays", "no clear gain at batch 8"),
        (1.3, 1.4, 0.8, "no better than lookup", "buys nothing over free n-gram lookup"),
        (1.3, 1.28, 0.8, "no better than lookup", "buys nothing certain over"),
        (1.03, 0.9, 0.8, "unclear", "buys nothing that this measurement can tell from noise"),
        (0.7, 0.9, 0.5, "nothing", "buys nothing: it gives 0.70x"),
    ],
)
def test_the_verdict_claims_only_what_the_intervals_allow(own, lookup, at_eight, outcome, words):
    def speed(x):
        return {"speedup": x, "speedup_ci": [x - 0.1, x + 0.1], "break_even_accepted_length": 2}

    batches = [speed(own) | {"batch": 1}, speed(at_eight) | {"batch": 8}]
    report = speed(own) | {"drafter": "d", "precision": "float32", "hardware": "an abacus"}
    report |= {"cost": {"batches": batches}}
    report |= {"ngram": speed(lookup), "speedup_over_ngram_ci": speed(own / lookup)["speedup_ci"]}
    said = verdict(report | {"prompts": 24})
    assert "too few" in verdict(report | {"prompts": 2})["text"] and "too few" not in said["text"]
    assert said["outcome"] == outcome and words in said["text"]
    assert said["text"].startswith("In draft-distill's decoder (float32) on an abacus") and ". " not in said["text"]


def test_noise_that_hits_both_sides_cancels_and_other_noise_widens_the_interval():
    counted = summarise([Counters(10, [10], 20)] * 4)
    load = 1 + torch.rand(40, generator=torch.Generator().manual_seed(0)).double().numpy()
    assert cost.speed(counted, 1.25 * load, load)["speedup_ci"] == pytest.approx([1.6, 1.6])
    low, high = cost.speed(counted, 1.25 * load[::-1], load)["speedup_ci"]
    assert low < 1.55 and high > 1.65


def test_eval_takes_the_flags_and_shows_a_server_even_if_it_fails(tmp_path, target_folder, stand_in):  # noqa: F811
    server, runner = stand_in("vllm"), CliRunner()
    command = f"eval --drafter ngram --target {target_folder} --prompts {suite(tmp_path, 2).prompts} --endpoint {URL}"
    command += " --max-new-tokens 3 --min-p 0.1 --repetition-penalty 1.2 --no-lookup --dtype float32 --quantize int8"
    done = runner.invoke(app, [*command.split(), "--out", str(tmp_path / "a")], catch_exceptions=False)
    report = read_report(tmp_path / "a")
    assert (report["sampling"]["min_p"], report["sampling"]["repetition_penalty"]) == (0.1, 1.2)
    assert report["lookup"] is False and "int8" in report["verdict"]["text"]
    assert report["endpoint"]["accepted_length"] == 2.2 and server.requests[-1]["min_p"] == 0.1
    for shown in (done.stdout, (tmp_path / "a/report.html").read_text(encoding="utf-8")):
        assert "vllm server" in shown and "2.20" in shown and "expanded" in shown

    server.others = 5
    failed = runner.invoke(app, [*command.split(), "--out", str(tmp_path / "b")])
    assert "other requests" in str(failed.exception) and "endpoint" not in read_report(tmp_path / "b")
    refused = runner.invoke(app, [*command.split(), "--out", str(tmp_path / "a/report.json/below")])
    assert "report.json is a file" in str(refused.exception)


def test_eval_reads_a_file_with_columns_of_its_own(tmp_path, target_folder):
    (tmp_path / "a.csv").write_text("id,Body\n1,Why?\n")
    command = f"eval --drafter none --target {target_folder} --prompts {tmp_path}/a.csv --out {tmp_path} --quote"
    CliRunner().invoke(
        app, [*command.split(), "--max-new-tokens=2", "--columns={prompt: body}"], catch_exceptions=False
    )
    assert read_report(tmp_path)["samples"][0]["prompt"] == "Why?"
    with pytest.raises(distill.DistillError, match="'draft_tokens'"):
        distill.load("ngram", target_folder, draft_token=2)


@pytest.mark.parametrize("name", ["report.json", "report.html"])
def test_eval_overwrites_no_report_but_its_own(tmp_path, name):
    (tmp_path / name).write_text('{"sales": 1}')
    refused = CliRunner().invoke(app, ["eval", "--drafter", "ngram", "--out", str(tmp_path)])
    assert "not draft-distill's" in str(refused.exception) and (tmp_path / name).read_text() == '{"sales": 1}'


def test_a_report_holds_none_of_the_users_text_unless_asked(recipe, tmp_path):
    Path("eval.jsonl").write_text('{"prompt": "sesame one"}\n{"prompt": "sesame two"}')
    keys = ["target.system=Say abracadabra.", "export.to=[]", "eval.batch_size=2"]
    keys += [f"output={tmp_path}/runs/tiny", f"eval.prompts={tmp_path}/eval.jsonl"]
    keys += [f"data.source={{{tmp_path}/train.jsonl: 1}}"]
    report = distill.run(recipe, keys)
    written = "".join(path.read_text(encoding="utf-8") for path in Path("runs/tiny").glob("report.*"))
    assert "sesame" not in written and "abracadabra" not in written and "batch_tokens: 64" in written
    assert str(tmp_path.parent) not in written and report["suite"] == ".../eval.jsonl"  # the target lies there too
    bundled = {prompt.messages[0]["content"] for prompt in load_suite(EvalSettings())}
    assert len(report["samples"]) == 3 and all(s["prompt"] in bundled and s["pieces"] for s in report["samples"])

    quoting = distill.run(recipe, [*keys, "eval.quote=true"])
    assert [sample["prompt"] for sample in quoting["samples"]] == ["sesame one", "sesame two"]
    assert quoting["by_prompt"] == report["by_prompt"] and "abracadabra" not in json.dumps(quoting)


def test_replies_under_a_system_prompt_are_not_quoted_even_for_public_prompts():
    def shown(**chat):
        target = Target(tiny.model(), tiny.tokenizer(), TargetSettings(model="tiny", **chat))
        return report_of(target, None, EvalSettings(limit=1, max_new_tokens=6))

    bare, first, second = shown(), shown(system="One secret."), shown(system="Another.")
    assert bare["samples_are_measured"] and not first["samples_are_measured"]
    assert first["samples"] == second["samples"] and first["chat_digest"] != second["chat_digest"]


@pytest.mark.slow
def test_two_processes_share_the_prompts_and_get_one_report(tmp_path):
    command = [sys.executable, __file__, str(tmp_path), suite(tmp_path, 5).prompts]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first["reports"] == second["reports"]
    for limit, shared in zip((5, 1), first["reports"], strict=True):
        alone = report_of(tiny.target(), Ngram(), suite(tmp_path, 5, limit=limit))
        assert all(shared[key] == alone[key] for key in ("by_prompt", "categories", "contexts", "samples"))
    assert (first["shares"][0], second["shares"]) == (3, [2, 0])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_report_on_a_gpu(tmp_path):
    target = Target(tiny.model().cuda(), tiny.tokenizer(), "tiny")
    report = report_of(target, Standalone(tiny.model(), target).freeze(torch.float32), suite(tmp_path))
    assert report["accepted_length"] == 4 and [row["batch"] for row in report["cost"]["batches"]] == [1, 2, 4]


if __name__ == "__main__":  # one of the two processes
    from distill.evaluation import live

    folder, prompts, rank = sys.argv[1:]
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
    shares, converse = [], live.converse
    live.converse = lambda *arguments: shares.append(len(arguments[2])) or converse(*arguments)
    made = [report_of(tiny.target(), Ngram(), EvalSettings(prompts=prompts, max_new_tokens=9, limit=n)) for n in (5, 1)]
    Path(folder, f"{rank}.json").write_text(json.dumps({"reports": made, "shares": shares}))
    torch.distributed.destroy_process_group()
