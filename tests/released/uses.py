"""Uses the package as a user would. The released code and today's both run this, in the fixtures' folder."""

import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import typer
from safetensors.torch import load_file, save_file

from ascend_llm import LLM, SamplingParams
from ascend_llm.cli import app

FIXTURES = Path(__file__).resolve().with_name("fixtures")
COMMAND = [sys.executable, "-m", "ascend_llm"]
EXACT = ["--backend", "cpu", "--dtype", "float32"]
TOKEN_IDS = ["--token-ids", "5,60,33"]
PROMPT = "A prompt of more than one page."
JOB = ["generate", "released/dense", "--input", "rows.jsonl", "--max-tokens", "6", "--system", "Be brief."]
JOB += ["--temperature", "0.5", "--seed", "7", "--stop", "zz", "--chat-template-kwargs", '{"a": 1}', *EXACT]


def command(*arguments):
    """Runs `ascend-llm` in this process. A failed comparison is no error here."""
    typer.main.get_command(app).main(list(map(str, arguments)), standalone_mode=False)


def report_of(scratch, *arguments):
    command(*arguments, "--json", scratch / "report.json")
    return json.loads((scratch / "report.json").read_text())


def outputs(model):
    """The logits of a prompt, and a seeded sample that follows it."""
    with LLM(model, backend="cpu", dtype="float32") as llm:
        params = SamplingParams(temperature=0.9, top_p=0.9, seed=3, max_tokens=12, ignore_eos=True)
        (result,) = llm.generate(PROMPT, params)
        (logits,) = llm.forward([result.prompt_token_ids])
    return {"logits": logits.clone(), "sample": torch.tensor(result.outputs[0].token_ids)}


def failed_comparison(scratch):
    """Layer 1 of the MoE model, with its experts' outputs 25% too large, against the true one's trace."""
    altered = shutil.copytree("moe", scratch / "altered")
    tensors = load_file("moe/model.safetensors")
    for name in tensors:
        if name.startswith("model.layers.1.") and "down_proj" in name:
            tensors[name] = tensors[name] * 1.25
    save_file(tensors, altered / "model.safetensors")
    report = report_of(scratch, "compare", altered, "--reference", "moe-trace", "--layer", 1, *EXACT)
    return report | {"model": "altered"}


def loss_comparison(scratch):
    return report_of(scratch, "compare", "moe-w8a8", "--float", "moe", *TOKEN_IDS, *EXACT)


def doctor(scratch):
    return report_of(scratch, "doctor")


def plan(scratch):
    return report_of(scratch, "plan", "moe")


def bench(scratch):
    sizes = ["--prompt-length", 8, "--output-length", 3, "--rounds", 1, "--threads", 1]
    return report_of(scratch, "bench", "moe", "--profile", "--backend", "cpu", *sizes)


def quantize(out):
    command("quantize", "moe", "--out", out, "--calibration", "calibration.txt", "--threads", 1)


def run_job(scratch, output):
    """A row's fingerprint would hold a folder's whole path, so the model gets a hub name instead."""
    entry, commit = scratch / "hub/models--released--dense", "0" * 40
    shutil.copytree("dense", entry / "snapshots" / commit)
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text(commit)
    environment = os.environ | {"HF_HUB_CACHE": str(scratch / "hub"), "HF_HUB_OFFLINE": "1"}
    return subprocess.run(
        [*COMMAND, *JOB, "--output", output], env=environment, capture_output=True, text=True
    )


@contextlib.contextmanager
def server():
    """Gives a function that makes one request, and returns the status and the parsed answer."""
    arguments = [*COMMAND, "serve", "dense", "--port", "0", "--no-log-requests", "--api-key", "key", *EXACT]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stderr if "http://127.0.0.1:" in line)
            port = int(re.search(r"127\.0\.0\.1:(\d+)", address)[1])
            yield lambda route, body=None: _request(port, route, body)
        finally:
            process.terminate()


def _request(port, route, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        headers = {"Authorization": "Bearer key", "Content-Type": "application/json"}
        connection.request(*route.split(), None if body is None else json.dumps(body), headers)
        response = connection.getresponse()
        text, kind = response.read().decode(), response.headers["content-type"]
    if "event-stream" in kind:
        return response.status, [
            json.loads(event) for event in re.findall(r"^data: (\{.*)", text, re.MULTILINE)
        ]
    return response.status, json.loads(text) if text and "json" in kind else text


def metric_types(text):
    return dict(re.findall(r"^# TYPE (ascend_llm_\w+) (\w+)", text, re.MULTILINE))
