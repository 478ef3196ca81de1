import importlib
import json
import logging
import socket
import sys
import threading
from pathlib import Path

import pytest

from ascend_llm.server.lifecycle import Server
from tests.server.harness import COMPLETIONS, Remote, wait_for

NO_MODEL = "/no/such/model"  # loading it would give another error


def test_a_port_in_use_is_refused_before_the_model_loads(cli):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        code, _, err = cli("serve", NO_MODEL, "--port", port)
    assert code == 2 and f"Port {port} on 127.0.0.1 is in use" in err


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--port", 70000),
        ("--api-key", ""),
        ("--max-queue", -1),
        ("--client-timeout", 0),
        ("--chat-template-kwargs", "["),
    ],
)
def test_a_bad_option_is_refused_before_the_model_loads(cli, option, value):
    code, _, err = cli("serve", NO_MODEL, "--port", 0, option, value)
    assert code == 2 and option in err


def test_a_missing_extra_is_one_message(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    code, _, err = cli("serve", NO_MODEL)
    assert code == 2 and err.count("\n") == 1 and "pip install '.[serve]'" in err


def test_a_worker_killed_while_idle_fails_health_and_the_exit_code(cli, tiny_moe, monkeypatch):
    run = Server.run

    def run_with_a_client(server, sockets):
        thread = threading.Thread(target=run, args=(server, sockets))
        thread.start()
        try:
            port = sockets[0].getsockname()[1]
            remote, body = Remote(port, "sesame"), {"model": "a/b", "prompt": "Hi"}
            assert Remote(port).call(COMPLETIONS, body).status == 401
            assert remote.ok(COMPLETIONS, body)["model"] == remote.ok("/v1/models/a/b")["id"] == "a/b"
            remote.wait_until_idle()
            assert remote.call("/health").status == 200

            server.engine.engine.executor.workers._members[1].process.kill()
            wait_for(lambda: remote.call("/health").status == 503)
            assert remote.call(COMPLETIONS, body).status == 503
        finally:
            server.should_exit = True
            thread.join()

    monkeypatch.setattr(Server, "run", run_with_a_client)
    monkeypatch.setattr(logging.getLogger("uvicorn"), "handlers", [])
    monkeypatch.setenv("ASCEND_LLM_API_KEY", "sesame")
    options = ["--tensor-parallel-size", 2, "--lookahead", "off", "--served-model-name", "a/b"]
    code, _, log = cli("serve", tiny_moe[0], "--port", 0, *options)
    assert code == 1 and "Serving a/b at http://127.0.0.1:" in log
    assert "error: The engine has stopped" in log and "signal 9" in log and "Traceback" not in log


def test_the_soak_passes_on_a_tiny_model(tiny_moe, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    options = ["--model", tiny_moe[0], "--requests", 200, "--least-ratio", 0, "--json", tmp_path / "out.json"]
    monkeypatch.setattr(
        sys, "argv", ["benchmark_server", "--threads", "1", "--parts", "soak", *map(str, options)]
    )
    code = importlib.import_module("benchmark_server").main()
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["failed_checks"], code) == ([], 0)
    assert min(report["requests"][kind] for kind in ("good", "leaves", "bad")) > 5
