import pytest

from ascend_llm import LLM, SamplingParams
from tests.tiny import write_tiny


def answer(model, **options):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with LLM(model, backend="cpu", **options) as llm:
        return llm.chat([{"role": "user", "content": "你好"}], params)[0].outputs[0].token_ids


@pytest.fixture(scope="package")
def sharded(tmp_path_factory):
    """A folder that tests must not change, and its answer."""
    folder = tmp_path_factory.mktemp("sharded")
    write_tiny(folder, save={"max_shard_size": "1MB"})
    return folder, answer(folder)
