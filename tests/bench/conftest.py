import pytest

from ascend_llm.bench import bandwidth
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture(autouse=True)
def _small_buffer(monkeypatch):
    monkeypatch.setattr(bandwidth, "LEAST_BYTES", 1 << 22)
    monkeypatch.setattr(bandwidth, "CACHE_MULTIPLE", 0)
    monkeypatch.setattr(bandwidth, "PASSES", 1)
