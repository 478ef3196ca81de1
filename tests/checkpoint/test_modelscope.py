"""ModelScope names, through its real download client and a hub served by the test."""

import ast
import hashlib
import importlib.machinery
import json
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

import pytest

from ascend_llm import CheckpointError
from ascend_llm.checkpoint import hubs
from ascend_llm.checkpoint.source import ModelSource
from tests.checkpoint.conftest import answer
from tests.models import alibaba

NAME = "owner/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.sent, self.is_down = {"master": {}}, [], False

    def push(self, files):
        """None deletes a file."""
        date = len(self.commits)
        commit = f"{date:040x}"
        state = self.commits["master"] | {name: (data, commit, date) for name, data in files.items()}
        self.commits["master"] = self.commits[commit] = {
            name: file for name, file in state.items() if file[0]
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlsplit(self.path), None
        query = dict(parse_qsl(url.query))
        files = None if self.server.is_down else self.server.commits.get(query.get("Revision"))
        if files and url.path == f"/api/v1/models/{NAME}/repo/files":
            listing = [
                {"Path": name, "Type": "blob", "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
                | {"Revision": commit, "CommittedDate": date}
                for name, (data, commit, date) in files.items()
            ]
            body = json.dumps({"Code": 200, "Success": True, "Data": {"Files": listing}}).encode()
        elif files and query.get("FilePath") in files:
            body = files[query["FilePath"]][0]
            self.server.sent.append(query["FilePath"])
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", len(body or b""))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    server = Hub()
    server.push({path.name: path.read_bytes() for path in sharded[0].iterdir()})
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")  # or the client looks for a cloud region
    monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MODELSCOPE_API_TOKEN", raising=False)
    monkeypatch.setenv(hubs.MODELSCOPE_SWITCHES[0], "1")
    monkeypatch.setitem(sys.modules, "modelscope_hub.agent_idp", mock.Mock())  # it would need `cryptography`

    # `modelscope` itself needs much more to import, and only hands its arguments to `modelscope_hub`.
    source = ast.parse((alibaba.packages() / "modelscope/hub/snapshot_download.py").read_text())
    monkeypatch.setattr("modelscope_hub.config._default_config", None)  # it keeps the variables above
    real = next(node for node in source.body if getattr(node, "name", "") == "snapshot_download")

    def snapshot_download(model_id, **options):
        assert options.keys() <= {argument.arg for argument in real.args.args}
        print("Downloading Model to directory")
        return importlib.import_module("modelscope_hub.compat").snapshot_download(model_id, **options)

    client = types.ModuleType("modelscope")
    client.__spec__ = importlib.machinery.ModuleSpec("modelscope", None)
    client.snapshot_download = snapshot_download
    monkeypatch.setitem(sys.modules, "modelscope", client)
    yield server
    server.shutdown()
    server.server_close()


def shards_of(hub):
    return sorted(name for name in hub.commits["master"] if name.endswith(".safetensors"))


@pytest.mark.parametrize("switch", hubs.MODELSCOPE_SWITCHES)
def test_each_file_comes_once_and_a_warm_cache_needs_no_hub(hub, sharded, monkeypatch, capsys, switch):
    monkeypatch.delenv(hubs.MODELSCOPE_SWITCHES[0])
    monkeypatch.setenv(switch, "True")
    assert answer(NAME) == sharded[1]
    hub.push({"README.md": b"A new commit must not cost the weights again."})
    assert answer(NAME) == sharded[1]
    hub.is_down = True
    assert answer(NAME) == sharded[1]
    assert sorted(hub.sent) == sorted(path.name for path in sharded[0].iterdir())
    assert capsys.readouterr().out == ""


def test_a_push_during_a_download_does_not_reach_it(hub, sharded):
    source, names = ModelSource.find(NAME), shards_of(hub)
    hub.push(dict.fromkeys(names, b"newer"))
    source.fetch(names)
    assert all((source.folder / name).read_bytes() == (sharded[0] / name).read_bytes() for name in names)


def test_a_download_resumed_after_a_push_keeps_no_older_shard(hub):
    names = shards_of(hub)
    ModelSource.find(NAME).fetch(names[:1])
    hub.push(dict.fromkeys(names, b"newer"))
    source = ModelSource.find(NAME)
    source.fetch(names)
    assert {(source.folder / name).read_bytes() for name in names} == {b"newer"}


def test_a_file_that_the_last_commit_deleted_stays_deleted(hub):
    hub.push({"generation_config.json": None})
    assert not (ModelSource.find(NAME).folder / "generation_config.json").exists()


def test_an_incomplete_cache_is_reported_as_that_offline(hub):
    first, second, *_ = shards_of(hub)
    ModelSource.find(NAME).fetch([first])
    hub.is_down = True
    with pytest.raises(CheckpointError, match=f"^The cached copy of {NAME} is incomplete: .* lacks {second}"):
        answer(NAME, dtype="float32")


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setenv(hubs.MODELSCOPE_SWITCHES[0], "1")
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(CheckpointError, match="pip install modelscope"):
        answer(NAME)
