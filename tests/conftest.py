"""Tests that take `target` run on each backend of the device chosen with --device."""

import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from ascend_llm import LLM, DeviceError
from ascend_llm.backends import select

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST = ("tests/toolchain", "tests/test_real_models", "tests/engine/parallel")


@dataclass(frozen=True)
class Target:
    name: str
    device: str
    dtype: str  # the most exact one that it has
    tolerance: float  # for a tiny model's logits, which are about 1 in size

    def llm(self, model, **options):
        defaults = {"backend": self.name, "device": self.device, "dtype": self.dtype, "max_num_seqs": 8}
        defaults["max_num_batched_tokens"] = 512  # a longer trial step only slows the simulator
        return LLM(model, **(defaults | options))

    def assert_logits_close(self, ours, expected):
        assert (ours - expected).abs().max() <= self.tolerance

    def backend(self, dtype=None):
        name, device = select.resolve(self.name, self.device)
        return select.create_backend(name, device, dtype or select.DTYPES[self.dtype])


TARGETS = {
    "cpu": [Target("cpu", "cpu", "float32", 1e-4), Target("reference", "cpu", "float32", 1e-4)],
    "cuda": [Target("reference", "cuda", "float32", 1e-4)],
    # float16 rounds at 5e-4, and a tiny model's logits pass through some dozens of roundings.
    "npu": [Target("ascend", "npu", "float16", 3e-2)],
}


def pytest_addoption(parser):
    parser.addoption("--device", choices=list(TARGETS), default="cpu", help="where the backend tests run")


def pytest_sessionstart(session):
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a shell's background job starts out ignoring it
    device = session.config.getoption("device")
    try:
        select.resolve(TARGETS[device][0].name, device)
    except (ValueError, DeviceError) as error:
        pytest.exit(f"--device {device}: {error}", returncode=1)


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        targets = TARGETS[metafunc.config.getoption("device")]
        metafunc.parametrize("target", targets, ids=lambda target: target.name, scope="session")


def pytest_collection_modifyitems(config, items):
    """A device run is the tests of its backend. Those marked `npu` need that device, or the simulator."""
    device = config.getoption("device")

    def wanted(item):
        if item.get_closest_marker("simulator"):
            return device == "npu" and simulator_is_active()
        if item.get_closest_marker("npu"):
            return device == "npu"
        return device == "cpu" or "target" in item.fixturenames

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    # The longest come first, so that parallel workers end together.
    items[:] = sorted(filter(wanted, items), key=lambda item: not item.nodeid.startswith(LONGEST))


def simulator_is_active():
    from tests.npu_sim import is_active

    return is_active()


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASCEND_LLM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture
def files_vanish_when_mapped(monkeypatch, tmp_path):
    """Those of this test do, after safetensors has read their header and before torch opens them again."""
    from_file = torch.UntypedStorage.from_file

    def remove_first(name, *arguments, **options):
        if Path(name).resolve().is_relative_to(tmp_path):
            Path(name).resolve().unlink()
        return from_file(name, *arguments, **options)

    monkeypatch.setattr(torch.UntypedStorage, "from_file", remove_first)


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    """A tiny Qwen3-MoE: its folder, which tests must not change, and the transformers model."""
    from tests.tiny import write_tiny

    folder = tmp_path_factory.mktemp("tiny_moe")
    return folder, write_tiny(folder)


@pytest.fixture(scope="session")
def steady_moe(tmp_path_factory):
    """The same, for tests that also run in 16 bits."""
    from tests.steady import write_steady

    folder = tmp_path_factory.mktemp("steady_moe")
    return folder, write_steady(folder)


@pytest.fixture(scope="session")
def tiny_hybrid(tmp_path_factory):
    """A steady Qwen3.5-MoE, with attention between two gated delta layers."""
    from tests.steady import write_steady

    folder = tmp_path_factory.mktemp("tiny_hybrid")
    return folder, write_steady(folder, "qwen3_5_moe_text")
