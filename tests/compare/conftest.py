import runpy
import sys
from pathlib import Path

import pytest
import torch

from ascend_llm import cli
from ascend_llm.backends import select
from ascend_llm.compare import trace
from ascend_llm.compare.run import parallel
from ascend_llm.compare.run.tested import ModelUnderTest
from tests.compare.models import TOKENS
from tests.compare.threads import ThreadWorkers
from tests.tiny import write_tiny

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture(scope="package", autouse=True)
def _one_thread():
    """Thousands of tiny operations: more threads only wait for each other, for long on a busy host."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """A Qwen3-MoE in bfloat16, in many shards, whose attention output is a square matrix."""
    folder = tmp_path_factory.mktemp("model")
    tiny = write_tiny(
        folder, hidden_size=128, num_attention_heads=2, num_key_value_heads=1, num_experts_per_tok=3
    )
    (folder / "model.safetensors").unlink()
    tiny.bfloat16().save_pretrained(folder, max_shard_size="60KB")
    return folder


@pytest.fixture(scope="package")
def recorded(model, tmp_path_factory):
    """A bfloat16 trace of that model, which tests must not change."""
    return trace(model, tmp_path_factory.mktemp("trace"), token_ids=TOKENS, backend="reference")


@pytest.fixture
def plant(monkeypatch):
    """plant(operation, fault, layer): there, the tested backend calls fault(right_operation, *arguments)."""

    def plant(operation, fault, layer=1):
        create = select.create_backend

        def create_faulty(*arguments, **options):
            backend, loads = create(*arguments, **options), []
            load_experts = backend.load_experts

            def counting(count, experts):
                loads.extend([count] if count > 1 else [])
                return load_experts(count, experts)

            backend.load_experts = counting
            right = getattr(backend, operation)

            def faulty(*arguments):
                # A layer loads two stacks of experts, so their number says which layer this is.
                current = len(loads) // 2 - (not operation.startswith("load_"))
                return fault(right, *arguments) if current == layer else right(*arguments)

            setattr(backend, operation, faulty)
            return backend

        monkeypatch.setattr(select, "create_backend", create_faulty)

    return plant


@pytest.fixture
def in_threads(monkeypatch):
    """Ranks run as threads. in_threads(change) also calls change(backend) on rank 1."""
    monkeypatch.setattr(parallel, "start_workers", ThreadWorkers)
    open_backend = ModelUnderTest.open_backend

    def plant(change):
        def open_faulty(model, *arguments):
            backend = open_backend(model, *arguments)
            if model.stored.rank.index == 1:
                change(backend)
            return backend

        monkeypatch.setattr(ModelUnderTest, "open_backend", open_faulty)

    return plant


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command, or a script, in this process. Gives its exit code, output and errors."""

    def run(*arguments, script=None):
        monkeypatch.setattr(sys, "argv", ["ascend-llm", *map(str, arguments)])
        monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # so that it is restored
        logger = cli.logging.getLogger("ascend_llm")
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "setLevel", lambda level: None)
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(str(SCRIPTS / script), run_name="__main__") if script else cli.main()
        return ending.value.code, *capsys.readouterr()

    return run
