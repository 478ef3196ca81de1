import threading
import time

import pytest

from ascend_llm import LLM
from tests.cli.conftest import cli  # noqa: F401  a fixture
from tests.server.harness import before_each_step, client_of, running


@pytest.fixture(scope="session")
def llm(tiny_moe):
    with LLM(tiny_moe[0], backend="cpu", threads=1, max_num_seqs=4, lookahead=None) as llm:
        yield llm


@pytest.fixture(scope="session")
def library(tiny_moe):
    """The same model with no server, for the right answers."""
    with LLM(tiny_moe[0], backend="cpu", threads=1, lookahead=None) as llm:
        yield llm


@pytest.fixture(scope="module")
def remote(llm):
    with running(llm) as remote:
        yield remote


@pytest.fixture(scope="module")
def client(remote):
    with client_of(remote) as client:
        yield client


@pytest.fixture
def gate(monkeypatch, llm):
    """Steps wait until it is set, and then go slowly enough for a test to act between them."""
    opened = threading.Event()
    before_each_step(monkeypatch, llm, lambda _: opened.wait(60) and time.sleep(0.01))
    yield opened
    opened.set()
