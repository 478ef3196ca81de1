import pytest

from ascend_llm import SamplingParams
from tests.server.harness import COMPLETIONS, running


@pytest.mark.parametrize("model", ["steady_moe", "tiny_hybrid"])
def test_the_engines_thread_drives_a_model_that_another_thread_loaded(target, model, request):
    options = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
    with target.llm(request.getfixturevalue(model)[0], lookahead=None, self_check="off") as llm:
        (result,) = llm.generate("Hi", SamplingParams(**options, logprobs=0))
        with running(llm) as remote:
            assert remote.call("/health").status == 200
            (choice,) = remote.ok(COMPLETIONS, {"prompt": "Hi", "logprobs": 0, **options})["choices"]
    assert choice["text"] == result.outputs[0].text
    difference = sum(choice["logprobs"]["token_logprobs"]) - result.outputs[0].cumulative_logprob
    assert abs(difference) <= target.tolerance
