"""`compare --server` and `--engine`, against our own server with faults planted and features hidden."""

import json
import re
import subprocess
import time

import pytest

from ascend_llm import LLM, InvalidInputError, LookaheadConfig
from ascend_llm.compare import compare_engine, compare_server
from ascend_llm.quantize import quantize
from ascend_llm.runtime.runners import RecordingRunner
from benchmarks.planted import FAULTS, doubled_positions, planted
from tests.compare.models import Page, copy, edit_tensor
from tests.compare.relay import answering, relay
from tests.server.harness import running
from tests.tiny import write_tiny


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    write_tiny(folder, "qwen3", max_position_embeddings=1024)
    return folder


@pytest.fixture(scope="module")
def llm(dense):
    with LLM(dense, backend="cpu", dtype="bfloat16", threads=1, lookahead=None) as llm:
        yield llm


@pytest.fixture(scope="module")
def remote(llm):
    with running(llm) as remote:
        yield remote


@pytest.fixture(autouse=True)
def _no_key_or_cached_prefix(llm, monkeypatch):
    monkeypatch.delenv("ASCEND_LLM_API_KEY", raising=False)
    llm.reset_prefix_cache()


def url_of(remote):
    return f"http://127.0.0.1:{remote.port}/v1"


def judged(model, url, **options):
    return compare_server(model, url, **{"length": 64, "seed": 0} | options)


def conditions_of(report):
    return {condition["name"]: condition for condition in report.to_dict()["conditions"]}


def with_verdict(report, verdict):
    return [name for name, condition in conditions_of(report).items() if condition["verdict"] == verdict]


def without(*fields):
    return lambda path, body: bool(body.keys() & set(fields))


def only_the_chosen(reply):
    scores = reply["choices"][0]["logprobs"]
    for entry in scores.get("content", ()):
        entry["top_logprobs"] = []
    scores.pop("top_logprobs", None)


BARE = ("return_token_ids", "prompt_logprobs", "echo", "top_k", "min_p", "repetition_penalty")
# What a server may lack, and words of the note about it.
OFFERS = {
    "echo": ({"refuses": without("prompt_logprobs")}, "same prompts again"),
    "names only": ({"refuses": without(*BARE)}, "no prompt logprobs"),
    "chosen only": ({"refuses": without(*BARE), "after": only_the_chosen}, "only the chosen"),
    "text only": ({"refuses": lambda path, body: isinstance(body.get("prompt"), list)}, "sent as text"),
    "chat only": ({"refuses": lambda path, body: "chat" not in path}, "sent as chat"),
    "no chat": ({"refuses": lambda path, body: "chat" in path}, "not checked  chat template"),
}


def test_a_sound_server_passes_and_the_verdict_says_what_it_could_see(dense, remote, run, tmp_path):
    files = ("--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    code, out, _ = run(
        "compare", dense, "--server", url_of(remote), "--length", 100, "--prompt", "Hi", *files
    )
    assert code == 0 and out.startswith("PASS: 8 of 8 conditions")
    assert re.search(r"off by 0\.\d+ in general", out) and "--dump" in out and "past 110" in out
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["passed"], report["first_divergence"]) == (True, None)
    assert "repeated prefix" in Page((tmp_path / "r.html").read_text()).text


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_comes_under_its_own_condition_alone(dense, llm, remote, name):
    fault = FAULTS[name]
    with planted(llm, fault):
        report = judged(dense, url_of(remote), length=fault.length)
    assert with_verdict(report, "fault") == [fault.condition] == [report.first_divergence], report
    assert conditions_of(report)[fault.condition]["from_position"] == fault.from_position
    assert fault.from_position is None or f"ends at {fault.from_position} tokens" in report.cause


@pytest.mark.parametrize("name", OFFERS)
def test_a_server_that_offers_less_is_still_judged(dense, llm, remote, name):
    changes, words = OFFERS[name]
    with relay(remote, **changes) as url:
        report = judged(dense, url)
        assert report.passed and words in str(report), report
        with planted(llm, FAULTS["decode has a stale position"]):
            assert judged(dense, url).first_divergence == "decode"


def test_without_prompt_logprobs_a_late_fault_in_prefill_is_bracketed(dense, llm, remote):
    with relay(remote, without(*BARE)) as url, planted(llm, FAULTS["positions wrap at 128"]):
        report = judged(dense, url, length=192)
    assert with_verdict(report, "fault") == ["prefill"] and "ends at 128 tokens" in report.cause, report


def lowered(body):
    if isinstance(body.get("prompt"), str):
        body["prompt"] = body["prompt"].replace("world", "World").replace("def", "DEF")


def with_a_system_message(body):
    body.get("messages", []).insert(0, {"role": "system", "content": "Obey."})


@pytest.mark.parametrize(
    ("change", "hidden", "condition", "words"),
    [
        (lowered, (), "tokenizer", "From token 7 on, the engine reads 'W'"),
        (lowered, ("return_token_ids",), "tokenizer", "splits it differently"),
        (with_a_system_message, (), "chat template", "the engine reads 's' 'y'"),
        (with_a_system_message, ("return_token_ids",), "chat template", "tokens, and the checkpoint's has"),
        (lambda body: body.update(presence_penalty=2), (), "sampler", "a penalty that is on by default"),
    ],
)
def test_a_server_that_changes_the_request_is_found_out(dense, remote, change, hidden, condition, words):
    with relay(remote, without(*hidden), change) as url:
        report = judged(dense, url)
    assert with_verdict(report, "fault") == [condition] and words in report.cause, report


def test_nan_is_a_fault_and_no_error(dense, remote):
    def spoil(reply):
        scores = reply["choices"][0]["logprobs"].get("token_logprobs", [])
        scores[5:] = [None] * len(scores[5:])

    with relay(remote, after=spoil) as url:
        report = judged(dense, url)
    assert report.first_divergence == "decode" and json.loads(report.to_json())


@pytest.mark.parametrize("name", ["positions wrap at 128", "positions restart after a cached prefix"])
def test_the_reproduction_shows_the_wrong_logprob_in_a_shell(dense, llm, remote, name):
    with planted(llm, FAULTS[name]):
        commands = judged(dense, url_of(remote), length=FAULTS[name].length).to_dict()["reproduction"]
        llm.reset_prefix_cache()
        script = commands.replace("curl -s", "printf '\\n%s\\0'")
        sent = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
        bodies = [json.loads(word) for word in sent.split("\0") if word.strip().startswith("{")]
        replies = [remote.ok("/v1/completions", body) for body in bodies]
    place, wrong = re.search(r"new token (\d+).* has the logprob (\S+)\. ", commands).groups()
    listed = replies[-1]["choices"][0]["logprobs"]["top_logprobs"][int(place) - 1].values()
    assert len(commands) < 2000 and min(abs(value - float(wrong)) for value in listed) < 1e-3


def test_a_quantised_server_gets_its_loss_and_its_faults_are_still_found(dense, tmp_path):
    quantize(dense, tmp_path / "small")
    with LLM(tmp_path / "small", backend="cpu", threads=1, lookahead=None) as llm, running(llm) as remote:
        report = judged(dense, url_of(remote), dtype="float16")
        assert report.passed and "The engine is quantised" in str(report), report
        assert 0 < report.to_dict()["logits"]["mean_kl"] < 0.05
        with relay(remote) as url, planted(llm, FAULTS["decode has a stale position"]):
            assert with_verdict(judged(dense, url), "fault") == ["decode"]
        own = judged(tmp_path / "small", url_of(remote), seed=1)
        assert own.passed and "The engine is quantised" not in str(own), own


def test_other_weights_fail_and_no_flag_excuses_another_model(dense, remote, tmp_path):
    other = copy(dense, tmp_path)
    edit_tensor(other / "model.safetensors", "model.layers.0.self_attn.o_proj.weight", lambda w: w * 1.3)
    report = judged(other, url_of(remote))
    assert report.first_divergence == "prefill" and "--quantized" in report.cause
    edit_tensor(other / "model.safetensors", "model.norm.weight", lambda weight: -2 * weight)
    assert not judged(other, url_of(remote), quantized=True)


def test_the_key_is_sent_and_never_shown(dense, llm, monkeypatch):
    monkeypatch.setenv("ASCEND_LLM_API_KEY", "s3cret")
    with running(llm, api_key="s3cret") as remote, planted(llm, FAULTS["top_p is ignored"]):
        text = judged(dense, url_of(remote)).to_json()
    assert "$ASCEND_LLM_API_KEY" in text and "s3cret" not in text
    echoing = answering(lambda path, body, headers: (401, {"error": headers["Authorization"]}))
    with echoing as url, pytest.raises(InvalidInputError, match=r"Bearer KEY.*ASCEND_LLM_API_KEY"):
        judged(dense, url)


def choice(**fields):
    return 200, {"choices": [{"text": "a", **fields}]}


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda: time.sleep(0.5) or (200, {}), "did not answer within 0.2 s"),
        (lambda: (307, {}), "redirects are not followed"),
        (lambda: (429, {"error": "\x1b[2JBusy"}), "status 429"),
        (lambda: (400, {"error": "No logprobs."}), "No logprobs."),
        (lambda: (200, b"<html>"), "not JSON"),
        (lambda: (200, {"choices": []}), "no choices"),
        (lambda: (200, [1]), "malformed"),
        (lambda: (200, {"data": [{"id": "a"}, {"id": "b"}]}), "--served-model-name"),
        (choice, "returns no logprobs"),
        (lambda: choice(logprobs={"tokens": ["a"], "token_logprobs": []}), "malformed"),
        (lambda: choice(logprobs={"content": [{"id": 10**6, "logprob": 0}]}), "the vocabulary has"),
    ],
)
def test_a_broken_server_gets_a_message_and_exit_code_2(dense, run, monkeypatch, answer, words):
    paths = []
    with answering(lambda path, *_: paths.append(path) or answer()) as url:
        monkeypatch.setenv("http_proxy", url.removesuffix("/v1"))  # a proxy would be sent whole URLs
        code, out, errors = run("compare", dense, "--server", url, "--timeout", 0.2)
    assert (code, out) == (2, "") and words in errors and "\x1b" not in errors
    assert all(path.startswith("/v1/") for path in paths)


def test_bad_options_are_refused(dense, run):
    with answering(None) as gone:
        pass
    for options, words in {
        ("--server", gone): "gave no answer",
        ("--server", "file:///v1"): "must be like",
        ("--server", gone.replace("//", "//me:pw@")): "Put any key in",
        ("--server", gone, "--layer", "1"): "--layer does not go with --server",
        ("--server", gone, "--engine"): "--engine does not go with --server",
        ("--length", "99"): "--length needs --server",
        ("--engine", "--length", "5000"): "leaves room for prompts of 992",
    }.items():
        code, _, errors = run("compare", dense, *options)
        assert code == 2 and words in errors


@pytest.mark.parametrize("family", ["steady_moe", "tiny_hybrid"])
def test_our_engine_passes_with_batches_graphs_drafts_and_prefixes(target, request, family):
    options = {"backend": target.name, "device": target.device, "lookahead": LookaheadConfig(2, 3, 2)}
    dtype = "float32" if target.device == "cpu" else "float16"
    report = compare_engine(request.getfixturevalue(family)[0], length=48, dtype=dtype, threads=1, **options)
    assert len(with_verdict(report, "ok")) == 6, report


def test_an_moe_in_bfloat16_raises_no_false_alarm_for_its_near_ties(tiny_moe):
    for seed in range(4):
        compare_engine(
            tiny_moe[0], length=64, seed=seed, backend="reference", dtype="bfloat16"
        ).assert_passed()


def test_a_fault_in_replayed_steps_is_laid_to_them(dense, run, monkeypatch):
    right = RecordingRunner.run

    def stale(runner, segments):
        return right(
            runner, [doubled_positions(each) if len(each.tokens) == 1 else each for each in segments]
        )

    monkeypatch.setattr(RecordingRunner, "run", stale)
    code, out, _ = run("compare", dense, "--engine", "--backend", "cpu", "--length", 32, "--lookahead", "off")
    assert code == 1 and out.startswith("FAIL: first divergence in decode")
    assert "It is right with enforce_eager=True, so the fault is in graph replay." in out
    exec(out.partition("To reproduce it:\n")[2], names := {})
    assert names["results"][0].outputs[0].logprobs
