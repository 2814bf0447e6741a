"""The client against stand-ins for vLLM and SGLang, shaped after their source. llama.cpp's tests use the real one."""

import json
from collections import Counter

import httpx
import pytest
import tiny
from typer.testing import CliRunner

from distill.cli import app
from distill.corpus.reader import Prompt
from distill.errors import DistillError
from distill.evaluation.endpoint import Endpoint
from distill.formats.checkpoint import save_drafter
from distill.sampling import Sampler
from distill.settings import DecodingSettings

ROUNDS = [0, 3, 1, 0, 2]  # tokens accepted in the rounds of every reply
REPLY = "so it goes on"[: 1 + len(ROUNDS) + sum(ROUNDS)]
URL = "http://127.0.0.1:9"


def question(first, *later):
    return Prompt(messages=[{"role": "user", "content": first}], place="test", later_turns=later)


class StandIn:
    def __init__(self, owner):
        self.owner, self.requests, self.replies, self.others, self.text = owner, [], 7, 0, REPLY

    def __call__(self, request):
        tokens = tiny.tokenizer().encode(REPLY)
        if request.method == "POST":
            self.requests.append(json.loads(request.content))
            self.replies += 1 + self.others
        match self.owner, request.url.path:
            case _, "/v1/models":
                return httpx.Response(200, json={"data": [{"id": "/models/tiny", "owned_by": self.owner}]})
            case "vllm", "/metrics":
                return httpx.Response(200, text=self.metrics())
            case "vllm", "/v1/completions":
                choice = {"text": self.text, "token_ids": tokens, "finish_reason": "length"}
                return httpx.Response(200, json={"choices": [choice]})
            case "sglang", "/generate":
                meta = {"spec_verify_ct": 5, "spec_num_proposed_drafts": 15, "spec_num_correct_drafts": 6}
                meta["finish_reason"] = {"type": "length", "length": len(tokens)}
                meta["spec_correct_drafts_histogram"] = [Counter(ROUNDS)[k] for k in range(4)]
                return httpx.Response(200, json={"text": self.text, "output_ids": tokens, "meta_info": meta})
        return httpx.Response(404, text="no such route")

    def metrics(self):
        """Two engines share the replies."""
        lines = []
        for engine, replies in enumerate((self.replies // 2, self.replies - self.replies // 2)):
            labels = f'engine="{engine}",model_name="/models/tiny"'
            counts = [("drafts", "", 5), ("draft_tokens", "", 15), ("accepted_tokens", "", 6)]
            counts += [("accepted_tokens_per_pos", f',position="{d}"', sum(k > d for k in ROUNDS)) for d in range(3)]
            for name, position, count in counts:
                lines.append(f"# TYPE vllm:spec_decode_num_{name}_total counter")
                lines.append(f"vllm:spec_decode_num_{name}_total{{{labels}{position}}} {2e6 + count * replies:e}")
                lines.append(f"vllm:spec_decode_num_{name}_created{{{labels}{position}}} 1.79e+09")
        return "\n".join(lines)


@pytest.fixture
def stand_in(monkeypatch):
    def start(owner):
        server = StandIn(owner)
        monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda _, request: server(request))
        return server

    return start


def measured(depth=3):
    prompts = [question("One", "Two"), question("Three")]
    return Endpoint(URL).measure(tiny.target(), prompts, Sampler(0.7, top_p=0.9), 50, 0, depth)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_figures_are_the_servers_counts_of_our_requests(stand_in, engine):
    server, figures, target = stand_in(engine), measured(), tiny.target()
    assert (figures["engine"], figures["model"], figures["notes"]) == (engine, "tiny", [])
    assert figures["by_prompt"] == [[12, 10], [6, 5]] and figures["tokens"] == 3 * len(REPLY)
    assert figures["accepted_length"] == pytest.approx(2.2)
    assert figures["acceptance_by_depth"] == pytest.approx([0.6, 0.4, 0.2])
    _warming, _first, _other, second = server.requests
    turns = [("user", "One"), ("assistant", REPLY), ("user", "Two")]
    expected = target.chat.prompt([{"role": role, "content": content} for role, content in turns])
    assert second["prompt" if engine == "vllm" else "input_ids"] == expected
    sampling = second.get("sampling_params", second)
    assert (sampling["temperature"], sampling["top_p"]) == (0.7, 0.9)
    assert sampling["top_k"] == -1 and URL not in json.dumps(figures)
    assert "3.0 tokens a round and we 5" in measured(depth=5)["notes"][0]


@pytest.mark.parametrize(
    ("engine", "family", "options", "expected"),
    [
        ("sglang", "eagle3", "", {"drafts": "argmax"}),
        ("sglang", "dspark", "", {"drafts": "sampled", "verification": "token"}),
        ("vllm", "eagle3", "", {"drafts": "sampled", "verification": "block"}),  # as the export's command asks
        ("sglang", "eagle3", "--drafts sampled", {"drafts": "sampled"}),
    ],
)
def test_we_draft_as_the_server_does(stand_in, recipe, target_folder, engine, family, options, expected):
    stand_in(engine)
    target, decoding = tiny.target(), DecodingSettings(drafts="sampled", confidence=0.5)
    save_drafter(tiny.drafter(family, target), target, Sampler(0.7), decoding, recipe.parent / "drafter")
    words = f"eval --drafter drafter --target {target_folder} --prompts eval.jsonl --max-new-tokens 12 --batch-size 1"
    CliRunner().invoke(app, f"{words} --out out --endpoint {URL} {options}", catch_exceptions=False)
    report = json.loads((recipe.parent / "out/report.json").read_text())
    assert report["endpoint"]["rounds"] and report == report | expected | {"confidence": 0}


def test_other_peoples_requests_and_another_model_are_noticed(stand_in):
    stand_in("vllm").others = 1
    with pytest.raises(DistillError, match="other requests"):
        measured()
    stand_in("sglang").text = "Quite different words"
    with pytest.raises(DistillError, match="whose tokens are not those of tiny"):
        measured()


@pytest.mark.parametrize("typed", ["127.0.0.1:9", f"{URL}/", f" {URL}/v1 "])
def test_the_address_may_be_typed_in_the_usual_ways(stand_in, typed):
    stand_in("vllm")
    assert Endpoint(typed).url == URL


def test_no_message_repeats_a_secret(stand_in, monkeypatch):
    stand_in("library")
    with pytest.raises(DistillError, match="does not answer like"):
        Endpoint(URL)
    for url, key in (("http://me:sesame@127.0.0.1:9", ""), (f"{URL}?key=sesame", ""), (URL, "open\nsesame")):
        monkeypatch.setenv("DISTILL_API_KEY", key)
        with pytest.raises(DistillError, match="DISTILL_API_KEY") as refusal:
            Endpoint(url)
        assert "sesame" not in str(refusal.value)
