"""`ascend-llm generate --input`: results, bad rows, order and resuming."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
import weakref

import pytest

from ascend_llm import LLM, LookaheadConfig
from ascend_llm.cli.jobs import job as job_module
from ascend_llm.cli.jobs import output, scanner
from tests.cli.conftest import COMMAND

MESSAGES = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "c"},
]


class Files:
    def __init__(self, cli, model, folder):
        self.input, self.output = folder / "提示 词.jsonl", folder / "out.jsonl"
        self.arguments = [
            "generate",
            model,
            "--input",
            self.input,
            "--output",
            self.output,
            "--max-tokens",
            4,
        ]
        self._cli = cli

    def write(self, rows):
        self.input.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(self, *arguments):
        return self._cli(*self.arguments, *arguments)

    def records(self):
        return [json.loads(line) for line in self.output.read_text("utf-8").splitlines()]


@pytest.fixture
def job(cli, model, tmp_path):
    files = Files(cli, model, tmp_path)
    files.write({"prompt": f"row {index}"} for index in range(5))
    return files


def test_each_row_runs_with_its_own_parameters_and_keeps_its_place(job, expected):
    system = {"role": "system", "content": "Be brief."}
    cases = [
        ({"prompt": "slowest", "max_tokens": 30, "id": "first"}, expected("slowest", max_tokens=30)),
        ("你好", expected("你好")),
        ({"prompt": "a", "raw": True}, expected("a", raw=True)),
        ({"messages": MESSAGES, "prompt": None, "seed": None}, expected(MESSAGES)),
        ({"messages": MESSAGES, "system": "Be brief."}, expected([system, *MESSAGES])),
        (MESSAGES, expected(MESSAGES)),
        (
            {"prompt_token_ids": [1, 2], "max_new_tokens": 2.0},
            expected({"prompt_token_ids": [1, 2]}, max_tokens=2),
        ),
        (
            {"prompt": "b", "sampling_params": {"temperature": 1, "seed": 5}},
            expected("b", temperature=1, seed=5),
        ),
    ]
    job.write(row for row, _ in cases)
    code, out, err = job.run()
    records = job.records()
    assert (code, out) == (0, "")
    assert "8 rows, 0 failed" in err
    assert [(r["text"], r["token_ids"]) for r in records] == [(o.text, o.token_ids) for _, o in cases]
    assert [(r["version"], r["index"], r["line"]) for r in records] == [(1, i, i + 1) for i in range(8)]
    assert (records[0]["id"], records[1]["prompt"], records[5]["messages"]) == ("first", "你好", MESSAGES)


def test_several_completions_and_logprobs(job, expected):
    sampling = {"n": 2, "temperature": 1, "seed": 1, "logprobs": 1, "prompt_logprobs": 0}
    job.write([{"prompt": "abc", "raw": True, **sampling}])
    job.run()
    (record,), first = job.records(), expected("abc", raw=True, **sampling)
    assert record["token_ids"] == record["outputs"][0]["token_ids"] != record["outputs"][1]["token_ids"]
    assert sum(entry[0]["logprob"] for entry in record["logprobs"]) == first.cumulative_logprob
    assert [entry and entry[0]["token_id"] for entry in record["prompt_logprobs"]] == [None, 98, 99]


def test_a_rows_lookahead_reaches_its_request(job, expected, monkeypatch):
    forms = ["off", None, False, "auto", "3,3,2", [3, 3, 2], {"window": 3, "ngram": 3, "guesses": 2}]
    seen, stream = [], LLM.stream
    monkeypatch.setattr(
        LLM, "stream", lambda llm, p, params: seen.append(params.lookahead) or stream(llm, p, params)
    )
    job.write({"prompt": "a", "lookahead": form} for form in forms)
    assert job.run("--lookahead", "4,3,4").code == 0
    assert seen == [None, None, None, "auto", *[LookaheadConfig(3, 3, 2)] * 3]
    assert [record["token_ids"] for record in job.records()] == [expected("a").token_ids] * len(forms)


def test_bad_rows_are_reported_by_line_and_the_rest_go_on(job, expected):
    bad = {
        "{oops\x1b[2J": "not valid JSON",
        "7": "must be text or an object",
        '{"question": "a"}': "this one has ['question']",
        '{"prompt": "a", "messages": []}': "exactly one of",
        '{"prompt": ""}': "empty",
        '{"prompt": ["a"]}': "prompt must be text",
        '{"prompt": "\\ud800"}': "not valid Unicode",
        json.dumps({"prompt": "x" * 2000}): "leaves no room",
        '{"messages": "a"}': "non-empty list",
        '{"messages": [{"role": "user"}]}': "must be text",
        '{"prompt_token_ids": [999]}': "token id 999",
        '{"prompt": "a", "temperature": "hot"}': "temperature must be",
        '{"prompt": "a", "top_p": Infinity}': "top_p must be",
        '{"prompt": "a", "temperature": 1' + "0" * 400 + "}": "temperature must be",
        '{"prompt": "a", "stop": {"a": 1}}': "stop must be",
        '{"prompt": "a", "lookahead": [1]}': "lookahead must be",
        '{"prompt": "a", "sampling_params": {"temp": 1}}': "has no 'temp'",
        '{"prompt": "a", "output_logits": true}': "too large",
        '{"prompt": "a", "raw": "no"}': "raw must be",
        '{"prompt": "a", "raw": true, "system": "s"}': "cannot go with raw",
        '{"prompt": "a", "tools": "f"}': "tools must be",
    }
    job.input.write_text("\n\n".join(['{"prompt": "a"}', *bad, '{"prompt": "z"}']))
    code, _, err = job.run()
    first, *failed, last = job.records()
    assert (code, first["token_ids"], last["token_ids"]) == (
        1,
        expected("a").token_ids,
        expected("z").token_ids,
    )
    for index, (record, message) in enumerate(zip(failed, bad.values(), strict=True), 1):
        assert message in record["error"] and "text" not in record
        assert f"{job.input}, line {2 * index + 1}: {record['error']}" in err
    assert job.run().code == 1  # a finished job still says that rows failed


def test_unknown_keys_are_copied_with_one_warning_and_the_output_is_strict_json(job):
    job.input.write_text('{"prompt": "a\u2028\x9b", "max_token": 1, "score": 1e999}\n' * 2, "utf-8")
    err = job.run().err
    assert err.count("'max_token' has no effect") == 1 and "Did you mean 'max_tokens'?" in err
    assert [record["extra"] for record in job.records()] == [{"max_token": 1, "score": None}] * 2
    assert r'"a\u2028\u009b"' in job.output.read_text("utf-8")


def test_standard_input_and_output(cli, model, expected):
    code, out, _ = cli(
        "generate", model, "--input", "-", "--max-tokens", 4, stdin="a\r\n你\r\n".encode("utf-16")
    )
    assert (code, [json.loads(line)["text"] for line in out.splitlines()]) == (
        0,
        [expected(p).text for p in "a你"],
    )


def test_only_a_window_of_rows_is_alive_and_results_are_written_on_the_way(job, monkeypatch):
    monkeypatch.setattr(job_module, "MIN_OPEN_ROWS", 8)
    monkeypatch.setattr(job_module, "SECONDS_BETWEEN_NOTES", 0)
    alive, counts, prepare = weakref.WeakSet(), [], LLM._prepare

    def watch(*arguments):
        completions = prepare(*arguments)
        alive.add(completions[0].request)
        counts.append((len(alive), len(job.records())))
        return completions

    monkeypatch.setattr(LLM, "_prepare", watch)
    job.write(map(str, range(60)))
    assert "\n30 of 60 rows\n" in job.run().err
    assert max(count for count, _ in counts) <= 2 * 8
    assert [written for _, written in counts] == [max(0, index - 7) for index in range(60)]


def test_rows_with_many_choices_make_the_window_narrower(job, monkeypatch):
    monkeypatch.setattr(job_module, "MIN_OPEN_ROWS", 8)
    written, stream = [], LLM.stream
    monkeypatch.setattr(LLM, "stream", lambda *given: written.append(len(job.records())) or stream(*given))
    job.write([{"prompt": "a", "n": 9}] * 4)
    job.run()
    assert written == [0, 1, 2, 3]


def test_an_output_cut_anywhere_resumes_to_the_same_bytes(job):
    job.write(["你好", 7, {"prompt": "c", "temperature": 1, "seed": 1}])
    job.run()
    whole = job.output.read_bytes()
    line_end = whole.index(b"\n")
    cuts = [0, 3, whole.index("你".encode()) + 1, line_end, line_end + 1, line_end + 30, len(whole) - 1]
    for remains in [*(whole[:cut] for cut in cuts), whole[: line_end + 1] + b"\0" * 50]:
        job.output.write_bytes(remains)
        assert job.run().code == 1
        assert job.output.read_bytes() == whole


def test_a_job_killed_midway_loses_and_repeats_no_row(job, expected):
    # The first rows end at once, and the others take a hundred steps each, one at a time.
    rows = [{"prompt": str(i), "max_tokens": 2 if i < 3 else 100, "ignore_eos": True} for i in range(24)]
    job.write(rows)
    command = [*COMMAND, *map(str, job.arguments), "--max-num-seqs", "1", "--enforce-eager", "--threads", "1"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and (
            not job.output.exists() or job.output.read_bytes().count(b"\n") < 3
        ):
            time.sleep(0.005)
        process.kill()
    before = job.output.read_bytes()
    assert process.returncode == -signal.SIGKILL and 3 <= before.count(b"\n") < len(rows)
    assert job.run().code == 0
    assert job.output.read_bytes().startswith(before)
    records = job.records()
    assert [record["prompt"] for record in records] == [row["prompt"] for row in rows]
    for index in (before.count(b"\n"), len(rows) - 1):
        assert records[index]["token_ids"] == expected(**rows[index]).token_ids


def test_a_finished_job_loads_no_model_and_goes_on_with_added_rows(job, monkeypatch):
    job.run()
    job.input.write_text(job.input.read_text().replace("\n", "\r\n\r\n"), "utf-8-sig")  # saved again
    with monkeypatch.context() as patch:
        patch.setattr(job_module, "LLM", None)
        code, _, err = job.run()
    assert code == 0 and "already has 5 of 5 rows" in err
    job.write({"prompt": f"row {index}"} for index in range(7))
    assert job.run("--max-num-seqs", 2).code == 0
    assert [record["prompt"] for record in job.records()] == [f"row {index}" for index in range(7)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda job: job.write(["other"]), "line 1 of"),
        (lambda job: job.write([{"prompt": "row 0"}]), "more rows than"),
        (lambda job: job.arguments.extend(["--temperature", 0.5]), "another prompt, model or options"),
        (lambda job: job.output.write_text("my notes"), "line 1 is not a result"),
        (lambda job: job.output.write_text('{"text": "mine"}\n'), "line 1 is not a result"),
        (lambda job: job.output.write_bytes(job.output.read_bytes().partition(b"\n")[2]), "index 0"),
        (lambda job: job.output.write_text('{"version": 2, "fingerprint": ""}\n'), "format version 2"),
    ],
)
def test_another_jobs_output_is_kept_unless_overwritten(job, change, message):
    job.run()
    change(job)
    before = job.output.read_bytes()
    code, _, err = job.run()
    assert (code, job.output.read_bytes()) == (2, before)
    assert message in err and "--overwrite" in err
    assert job.run("--overwrite").code == 0
    assert len(job.records()) == job.input.read_text().count("\n")


def test_a_refused_job_changes_no_file(job, tmp_path):
    def refused(message, *arguments):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        code, _, err = job.run("--overwrite", *arguments)
        assert code == 2 and message in err
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    refused("dtype must be", "--dtype", "int3")
    job.run()
    (tmp_path / "link").symlink_to(job.input)
    (tmp_path / "blank").write_text("\ufeff \r\n")
    refused("dtype must be", "--dtype", "int3")
    refused("both the input and the output", "--output", tmp_path / "link")
    refused("there is no folder", "--output", tmp_path / "none" / "out")
    refused("is a folder", "--output", tmp_path)
    refused("No such file", "--input", tmp_path / "none")
    refused("has no prompts", "--input", tmp_path / "blank")
    refused("--encoding must be", "--encoding", "klingon")
    refused("--input-format must be", "--input-format", "xml")
    with job.output.open() as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        refused("Another job is writing")


def replace_input(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


CHANGES = {
    "shrinks": lambda path, text: path.write_text(text[: len(text) // 2]),
    "grows": lambda path, text: path.write_text(text + '"more"\n'),
    "is rewritten": lambda path, text: path.write_text(text.replace("row", "ROW")),
    "is replaced": lambda path, text: replace_input(path, text.replace("row", "ROW")),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("as_array", "open_rows"), [(False, 2), (True, 2), (False, 100)])
def test_an_input_that_changes_stops_the_job_and_spoils_no_result(
    job, monkeypatch, change, as_array, open_rows
):
    rows = [{"prompt": f"row {index}", "id": "x" * 2000} for index in range(12)]
    text = json.dumps(rows) if as_array else "".join(json.dumps(row) + "\n" for row in rows)
    job.input.write_text(text)
    os.utime(job.input, (0, 0))  # so that the change shows, however coarse the file system's clock is
    write = output.JobOutput.write
    with monkeypatch.context() as patch:
        patch.setattr(scanner, "CHUNK", 100)
        patch.setattr(job_module, "MIN_OPEN_ROWS", open_rows)
        patch.setattr(output.JobOutput, "write", lambda *a: write(*a) or CHANGES[change](job.input, text))
        code, _, err = job.run()
    assert code == 2 and "changed while the job ran" in err and "0 failed" not in err
    job.input.write_text(text)
    assert job.run().code == 0
    assert [record["prompt"] for record in job.records()] == [row["prompt"] for row in rows]


def test_an_input_that_is_only_moved_is_finished(job, monkeypatch):
    start = output.JobOutput.start
    monkeypatch.setattr(output.JobOutput, "start", lambda o: start(o) or job.input.rename(f"{job.input}.old"))
    assert (job.run().code, len(job.records())) == (0, 5)


def test_huge_rows_are_short_errors_and_the_job_resumes_past_them(job, expected):
    huge = [
        {"prompt": "x" * 25_000_000},
        {"id": 7, "prompt": "x" * 100_000},
        {"prompt": "a", "n": [0] * 50_000},
    ]
    job.write(["a", *huge, "z"])
    code, _, err = job.run()
    whole = job.output.read_bytes()
    first, *failed, last = job.records()
    assert (code, first["text"], last["text"]) == (1, expected("a").text, expected("z").text)
    assert "more than 16,777,216 characters" in failed[0]["error"] and failed[1]["id"] == 7
    assert all("error" in record for record in failed) and len(whole) + len(err) < 5000
    job.output.write_bytes(whole[:-10])
    assert (job.run().code, job.output.read_bytes()) == (1, whole)


def test_large_rows_narrow_the_window(job, monkeypatch):
    monkeypatch.setattr(job_module, "MAX_OPEN_CHARACTERS", 2500)
    written, stream = [], LLM.stream
    monkeypatch.setattr(LLM, "stream", lambda *a: written.append(len(job.records())) or stream(*a))
    job.write([{"prompt": "a", "id": "x" * 1000}] * 6)
    assert (job.run().code, written) == (0, [0, 0, 0, 1, 2, 3])


def test_long_results_resume_without_being_parsed_even_if_their_rows_are_now_too_long(job, monkeypatch):
    job.write([{"prompt": "a", "id": "x" * 3000}, {"prompt": "", "id": "x" * 3000}, "z"])
    job.run()
    whole = job.output.read_bytes()
    monkeypatch.setattr(output, "MAX_PARSED_BYTES", 500)
    job.output.write_bytes(whole[:5000])
    assert "3 rows, 1 failed" in job.run().err and job.output.read_bytes() == whole
    monkeypatch.setattr(scanner, "MAX_ROW_SIZE", 1000)
    job.output.write_bytes(whole[:-10])
    assert "3 rows, 1 failed" in job.run().err and job.output.read_bytes() == whole
    job.output.write_text("my notes" * 1000)
    assert "line 1 is not a result" in job.run().err


def test_no_depth_of_nesting_ends_the_job(job):
    depths = range(sys.getrecursionlimit() - 200, sys.getrecursionlimit() + 1)
    job.input.write_text("".join(f'{{"prompt": "", "deep": {"[" * n}{"]" * n}}}\n' for n in depths))
    assert f"{len(depths)} rows, {len(depths)} failed" in job.run().err
    assert f"already has {len(depths)} of" in job.run().err


def test_a_full_disk_is_one_message(job):
    code, _, err = job.run("--output", "/dev/full")
    assert (code, err.count("\n")) == (2, 1)
    assert "No space left" in err
