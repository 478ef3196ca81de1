"""Hub names, through the real Hugging Face client and a hub served by the test."""

import hashlib
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from ascend_llm import CheckpointError
from ascend_llm.checkpoint import hubs
from tests.checkpoint.conftest import answer
from tests.quantized import write_quantized

NAME, COMMIT = "owner/tiny", "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.removeprefix(f"/{NAME}/resolve/{COMMIT}/")
        if path.startswith(f"/api/models/{NAME}/tree/"):
            listing = [
                {"type": "file", "path": n, "size": len(data), "oid": "0"} for n, data in files.items()
            ]
            body = json.dumps(listing).encode()
        elif path.startswith(f"/api/models/{NAME}"):
            siblings = [{"rfilename": n, "size": len(data)} for n, data in files.items()]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = files.get(name)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", len(body or b""))
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if body and self.command == "GET":
            self.server.sent += [name] if name in files else []
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {path.name: path.read_bytes() for path in sharded[0].iterdir()}
    server.files |= {
        "pytorch_model.bin": b"pickle",
        "modeling.py": b"code",
        "onnx/model.safetensors": b"other",
    }
    server.sent = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    for switch in hubs.MODELSCOPE_SWITCHES:
        monkeypatch.delenv(switch, raising=False)
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def test_only_needed_files_are_fetched_and_a_warm_cache_needs_no_network(hub, sharded):
    assert answer(NAME) == answer(NAME) == sharded[1]
    assert sorted(hub.sent) == sorted(path.name for path in sharded[0].iterdir())
    stop(hub)
    assert answer(NAME) == sharded[1]


@pytest.mark.parametrize(
    ("description", "weights"),
    [
        ("quant_model_description_w8a8.json", "quant_model_weight_w8a8.safetensors"),
        ("quant_model_description.json", "quant_model_weight_w8a8_dynamic.safetensors"),
        ("quant_model_description.json", "quant_model_weights.safetensors"),
    ],
)
def test_an_export_is_found_by_any_of_its_names_beside_a_stale_index(hub, tmp_path, description, weights):
    write_quantized(folder := tmp_path / "export", family="llama")
    (folder / "quant_model_description.json").rename(folder / description)
    (folder / "quant_model_weights.safetensors").rename(folder / weights)
    hub.files |= {path.name: path.read_bytes() for path in folder.iterdir()}
    assert answer(NAME) == answer(folder)
    assert [name for name in hub.sent if name.endswith(".safetensors")] == [weights]
    stop(hub)
    assert answer(NAME) == answer(folder)


def test_one_bar_counts_the_bytes_of_all_shards(hub, monkeypatch, caplog):
    bars, make_bar = [], hubs.progress_bar
    monkeypatch.setattr(hubs, "progress_bar", lambda *a, **k: bars.append(make_bar(*a, **k)) or bars[-1])
    with caplog.at_level(logging.INFO, "ascend_llm"):
        answer(NAME, dtype="float32")  # "auto" first fetches one shard, to read its dtype
    size = sum(len(data) for name, data in hub.files.items() if name.startswith("model-"))
    assert [(task.completed, task.total) for bar in bars for task in bar.tasks] == [(size, size)]
    assert f"Downloading {size / 1e6:.1f} MB of {NAME}." in caplog.messages


@pytest.mark.parametrize("change", [{"model_type": "mamba"}, {"num_hidden_layers": 1}])
def test_a_model_that_cannot_run_costs_no_weights(hub, change):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    with pytest.raises(CheckpointError, match=r"mamba|does not use"):
        answer(NAME)
    assert not [name for name in hub.sent if name.endswith(".safetensors")]


def test_a_repository_of_pickles_is_refused(hub):
    hub.files = {name: data for name, data in hub.files.items() if not name.startswith("model")}
    with pytest.raises(CheckpointError, match=f"{NAME} has no model.safetensors.*pickled"):
        answer(NAME)
    assert "pytorch_model.bin" not in hub.sent


def test_an_unknown_name_and_a_cold_cache_offline_each_get_one_message(hub):
    with pytest.raises(CheckpointError, match=r"owner/typo is not a folder here.*404.*Check the name"):
        answer("owner/typo")
    stop(hub)
    with pytest.raises(CheckpointError, match="HF_ENDPOINT names a mirror"):
        answer(NAME)


@pytest.mark.parametrize(
    ("lost", "lacking"), [("model-0*", r"model-00001-of-\d+.safetensors"), ("tokenizer.json", ".*tokenizer")]
)
def test_an_incomplete_cache_is_reported_as_that_offline(hub, tmp_path, lost, lacking):
    answer(NAME)
    min(tmp_path.glob(f"hub/*/snapshots/*/{lost}")).unlink()
    stop(hub)
    with pytest.raises(
        CheckpointError, match=f"^The cached copy of {NAME} is incomplete: .* lacks {lacking}"
    ):
        answer(NAME)
