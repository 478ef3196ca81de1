import pytest

from ascend_llm.quantize.calibration_text import BUILT_IN
from tests.cli.conftest import cli  # noqa: F401
from tests.tiny import write_tiny


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """Five sequences of bytes, which is what the tiny tokenizers make tokens of."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(BUILT_IN.read_text("utf-8")[:1300], "utf-8")
    return path


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """A tiny Qwen2, which tests must not change."""
    folder = tmp_path_factory.mktemp("dense")
    write_tiny(folder, "qwen2")
    return folder
