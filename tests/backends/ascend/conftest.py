import contextlib
import functools
import importlib
import json
from types import SimpleNamespace

import pytest
import torch

from ascend_llm import LLM
from ascend_llm.backends.ascend.check import self_check
from tests.npu_sim import is_active
from tests.steady import write_steady


@pytest.fixture(scope="package")
def moe_128(tmp_path_factory):
    """A tiny Qwen3-MoE with the real head size."""
    folder = tmp_path_factory.mktemp("moe_128")
    return folder, write_steady(folder, head_dim=128)


@pytest.fixture
def npu_llm(moe_128):
    defaults = {"dtype": "float16", "lookahead": None, "max_num_seqs": 16, "max_num_batched_tokens": 512}
    return lambda **options: LLM(moe_128[0], **(defaults | options))


@pytest.fixture(autouse=True)
def _trials_in_this_process(request, monkeypatch):
    """A child takes seconds to start, and simulated trials need one only if they end or hang it."""

    def child(module, job):
        replies = importlib.import_module(module).serve(json.loads(json.dumps(job)))
        return contextlib.nullcontext(SimpleNamespace(receive=lambda timeout: next(replies)))

    if is_active() and "real_child" not in request.fixturenames:
        monkeypatch.setattr(self_check, "Child", child)
        request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))


@pytest.fixture
def real_child():
    """Keeps the self-check in a process of its own."""


@pytest.fixture
def fresh_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_LLM_CACHE", str(tmp_path / "verdicts"))
