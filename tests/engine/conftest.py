import pytest

from ascend_llm import LLM


@pytest.fixture(scope="package")
def plain(tiny_moe):
    """The cpu backend with nothing clever on, which others must equal bit for bit."""
    return LLM(
        tiny_moe[0], backend="cpu", lookahead=None, enable_prefix_caching=False, enforce_eager=True, threads=1
    )


@pytest.fixture
def cpu_llm(tiny_moe):
    return lambda **options: LLM(tiny_moe[0], backend="cpu", **({"threads": 1, "lookahead": None} | options))
