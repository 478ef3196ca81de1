import os
import subprocess
import sys

from tests.conftest import TARGETS
from tests.engine.checks import greedy
from tests.engine.test_lookahead import LOOPING
from tests.npu_sim import record
from tests.tiny import random_prompt, reference_logits


def assert_right_output(llm, model):
    """Prefill, decode and, if the LLM has lookahead, verification, on both sides of 512 cached positions."""
    results = llm.generate(
        [random_prompt(530), random_prompt(7), random_prompt(120, seed=1)], greedy(12, **LOOPING)
    )
    for result in results:
        TARGETS["npu"][0].assert_logits_close(result.outputs[0].logits, reference_logits(model, result))
    return results


def one_decode_step(llm, batch, **params):
    first, *others = (llm.stream(random_prompt(3 + i, i), greedy(9, **params)) for i in range(batch))
    for _ in range(3):
        next(first)
    with record() as seen:
        next(first)
    for stream in (first, *others):
        stream.close()
    return seen


def problem_of(backend, shapes, operator, kernel):
    from ascend_llm.backends.ascend.check.trials import Trial  # it imports torch_npu

    return Trial(backend, shapes, operator).problem(kernel)


def warnings(caplog):
    ours = (record for record in caplog.records if not record.name.startswith("transformers"))
    return [record.getMessage() for record in ours if record.levelname == "WARNING"]


def run_cli(*arguments, **settings):
    command = [sys.executable, "-m", "ascend_llm", *map(str, arguments)]
    environment = {name: value for name, value in (os.environ | settings).items() if value is not None}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
