"""On PYTHONPATH, plants wrong counts and an operator that raises in the worker with rank 1."""

import sys


def plant(backend):
    route = backend.init_routing

    def running_sums(*arguments):
        rows, index, counts = route(*arguments)
        return rows, index, counts.cumsum(0)

    def fail(*arguments):
        raise RuntimeError("no such kernel")

    backend.init_routing, backend.logits = running_sums, fail


if "ascend_llm.runtime.parallel.worker" in sys.orig_argv:
    from ascend_llm.compare.run.tested import ModelUnderTest

    open_backend = ModelUnderTest.open_backend

    def open_faulty(model, *arguments):
        backend = open_backend(model, *arguments)
        if model.stored.rank.index == 1:
            plant(backend)
        return backend

    ModelUnderTest.open_backend = open_faulty
