import io
import logging
import sys
from typing import NamedTuple

import pytest

from ascend_llm import LLM, SamplingParams
from ascend_llm.cli import main

COMMAND = [sys.executable, "-m", "ascend_llm"]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `ascend-llm` in this process."""
    logger = logging.getLogger("ascend_llm")
    level = logger.level

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["ascend-llm", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        monkeypatch.setattr(logger, "handlers", [])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code, *capsys.readouterr())

    yield run
    logger.setLevel(level)


@pytest.fixture(scope="session")
def model(tiny_moe):
    return tiny_moe[0]


@pytest.fixture(scope="session")
def expected(model):
    """The library's output for a text, as the user's message unless `raw`, or for messages or token ids."""
    llm = LLM(model, lookahead=None, enable_prefix_caching=False)

    def output(prompt, *, raw=False, **sampling):
        if isinstance(prompt, str) and not raw:
            prompt = [{"role": "user", "content": prompt}]
        prompt = llm.chat_prompt(prompt) if isinstance(prompt, list) else prompt
        return llm.generate(prompt, SamplingParams(**{"temperature": 0, "max_tokens": 4} | sampling))[
            0
        ].outputs[0]

    return output
