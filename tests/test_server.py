"""Generation through a real llama-server, and through a stand-in for the dialects and faults that it lacks."""

import json
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import llama
import pytest
import tiny
import torch
from test_corpus import chat, generation, stored_files

from distill.corpus import server as served
from distill.corpus.store import Corpus
from distill.errors import DistillError
from distill.sampling import Sampler
from distill.settings import TargetSettings
from distill.target.loading import load_target


@pytest.fixture(scope="module")
def gguf(target_folder, tmp_path_factory):
    return llama.target_gguf(target_folder, tmp_path_factory.mktemp("gguf") / "model.gguf")


def texts(examples):
    return [example.tokens.tolist() for example in examples]


@pytest.mark.slow
def test_a_server_writes_what_the_target_does_and_its_key_is_kept_nowhere(tmp_path, gguf, monkeypatch, capsys):
    rows, greedy = [chat(f"q{i}", "", "more") for i in range(6)], Sampler(0.0, repetition_penalty=1.3)
    local = generation(tmp_path / "local", rows, sampler=greedy).run(None)
    with llama.serving("-m", gguf, "--api-key", "sesame", slots=4) as server:
        with pytest.raises(DistillError, match="wants a key in DISTILL_API_KEY"):
            generation(tmp_path / "served", rows, sampler=greedy, server=server.url).run(None)
        monkeypatch.setenv("DISTILL_API_KEY", "sesame")
        assert texts(generation(tmp_path / "served", rows, sampler=greedy, server=server.url).run(None)) == texts(local)
        with pytest.raises(DistillError, match="does not serve tiny"):
            generation(tmp_path / "other", target=tiny.target(seed=1), server=server.url + "/v1/").run(None)
    assert not any(b"sesame" in path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert "sesame" not in capsys.readouterr().err


@pytest.mark.slow
def test_the_server_samples_as_our_sampler_does(tmp_path, gguf):
    target, sampler = tiny.target(), Sampler(2.0, top_p=0.4)  # the cut depends on the temperature coming first
    with llama.serving("-m", gguf, slots=4) as server:
        made = generation(
            tmp_path, ["a"] * 600 + ["b"], sampler=sampler, server=server.url, max_new_tokens=1, batch_size=8
        )
        prompt = target.chat.prompt([{"role": "user", "content": "a"}])
        drawn = torch.tensor([example.tokens[-1] for example in made.run(None) if example.prompt == prompt])
    p = sampler.probs(tiny.model()(torch.tensor([prompt])).logits[0, -1])
    assert set(drawn.tolist()) == set(p.nonzero()[:, 0].tolist())
    assert (drawn.bincount(minlength=len(p)) / len(drawn) - p).abs().sum() / 2 < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("returns", [True, False])
def test_a_server_killed_in_mid_run_loses_and_repeats_nothing(tmp_path, gguf, monkeypatch, returns):
    settings, complete, calls = {"batch_size": 2, "max_new_tokens": 6}, served.Server._complete, iter(range(10**6))
    with ExitStack() as first, ExitStack() as second:
        url = first.enter_context(llama.serving("-m", gguf, slots=2)).url
        generation(tmp_path / "whole", server=url, **settings).run(None)

        def restart():
            command = [llama.binary(), "-m", gguf, "--port", url.rpartition(":")[2], "--offline", "-t", "1", "-np", "2"]
            process = second.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            second.callback(process.kill)

        def killing(*arguments):
            if next(calls) == 14:  # in the second shard, with another request in flight
                first.close()
                if returns:
                    timer.start()
            return complete(*arguments)

        timer = threading.Timer(0.3, restart)
        monkeypatch.setattr(served.Server, "_complete", killing)
        monkeypatch.setattr(served, "PATIENCE", 60 if returns else 0.2)
        if not returns:
            with pytest.raises(DistillError, match=r"does not answer.*run the command again"):
                generation(tmp_path / "killed", server=url, **settings).run(None)
            assert len(stored_files(tmp_path / "killed")) == 1
            restart()
            while not llama._healthy(llama.Server(url, None)) and next(calls) < 5000:
                time.sleep(0.02)
        examples = generation(tmp_path / "killed", server=url, **settings).run(None)
        if returns:
            timer.join()
    assert len({tuple(example.prompt) for example in examples}) == len(examples) == 20
    assert stored_files(tmp_path / "killed") == stored_files(tmp_path / "whole")


@contextmanager
def stand_in(answer, name="tiny"):
    """Lists one model, and answers a completion with `answer(request)`: a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": name}]})

        def do_POST(self):
            self.send(*answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def send(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def trusted(monkeypatch):
    """For stand-ins that answer as no model would."""
    monkeypatch.setattr(served.Server, "_agreement", lambda _: 1.0)


def test_the_targets_name_does_not_vouch_for_other_weights(target_folder):
    """Also once the target is known to this machine, and starts without its layers."""
    settings, babble = TargetSettings(model=str(target_folder)), {"finish_reason": "length", "token_ids": [9] * 8}
    load_target(settings)
    target = load_target(settings, layers=False)
    assert not target.loaded
    with (
        stand_in(lambda _: (200, {"choices": [babble]}), target.name) as url,
        pytest.raises(DistillError, match="does not serve"),
    ):
        served.Server(url, target, 1)


@pytest.mark.parametrize("ids", [True, False])
def test_token_ids_or_else_text_are_taken_and_busy_servers_are_asked_again(tmp_path, trusted, ids):
    said, faults = (
        [*tiny.tokenizer().encode("Yes"), 1],
        [(429, {}), (503, {}), (200, {"choices": [{"finish_reason": "abort"}]})],
    )
    choice = {"finish_reason": "stop", "text": "?" if ids else "Yes", "token_ids": [*said, 9] if ids else None}
    with stand_in(lambda _: faults.pop() if faults else (200, {"choices": [choice]})) as url:
        examples = generation(tmp_path, server=url).run(None)
    assert [example.tokens[example.trained].tolist() for example in examples] == [said] * 20


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((400, {"error": "Bad token sesame"}), "400.*Bad token …"),
        ((200, {"choices": []}), "not answer with a completion"),
        ((200, {"choices": [{"finish_reason": "stop", "token_ids": [999]}]}), "another vocabulary"),
        ((200, {"choices": [{"finish_reason": "stop", "token_ids": [1]}], "usage": {"prompt_tokens": 2}}), "read 2"),
    ],
)
def test_a_wrong_answer_stops_generation(tmp_path, trusted, monkeypatch, answer, message):
    monkeypatch.setenv("DISTILL_API_KEY", "sesame")
    with stand_in(lambda _: answer) as url, pytest.raises(DistillError, match=message):
        generation(tmp_path, server=url).run(None)
    assert not Corpus(tmp_path / "corpus", {}).shards


@pytest.mark.parametrize(
    ("name", "passes"), [("tiny", False), ("tiny-instruct-Q4_0", False), ("a/Tiny.Q4_K_M.gguf", True)]
)
def test_only_a_quantised_copy_may_differ_as_much_as_a_fine_tune(monkeypatch, name, passes):
    monkeypatch.setattr(served.Server, "_agreement", lambda _: 0.75)
    with stand_in(None, name) as url, nullcontext() if passes else pytest.raises(DistillError, match="75%"):
        assert served.Server(url, tiny.target(), 1).model == name
