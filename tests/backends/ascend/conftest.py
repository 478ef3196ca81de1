import pytest

from ascend_llm import LLM
from tests.steady import write_steady


@pytest.fixture(scope="package")
def moe_128(tmp_path_factory):
    """A tiny Qwen3-MoE with the real head size."""
    folder = tmp_path_factory.mktemp("moe_128")
    return folder, write_steady(folder, head_dim=128)


@pytest.fixture
def npu_llm(moe_128):
    defaults = {"dtype": "float16", "lookahead": None, "max_num_seqs": 16}
    return lambda **options: LLM(moe_128[0], **(defaults | options))


@pytest.fixture
def fresh_verdicts(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_LLM_CACHE", str(tmp_path / "verdicts"))
