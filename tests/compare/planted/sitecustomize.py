"""On PYTHONPATH, plants the faults that PLANTED_FAULTS names in the backend of the worker with rank 1."""

import os
import sys


def scaled(backend, operation, applies=lambda *arguments: True):
    right = getattr(backend, operation)
    setattr(backend, operation, lambda *arguments: right(*arguments) * (1.1 if applies(*arguments) else 1))


def plant(backend, stored, faults):
    hidden = stored.config.hidden_size
    if "operators" in faults:
        scaled(backend, "attention")
        scaled(backend, "finalize")
        scaled(backend, "logits")
        scaled(backend, "linear", lambda x, _: x.shape[1] != hidden)  # attention's output
        scaled(backend, "grouped_matmul", lambda x, *_: x.shape[1] != hidden)  # the experts' down
        scaled(backend, "rms_norm", lambda x, *_: x.ndim == 2)  # of the stream, which every rank has
    if "counts" in faults:
        route = backend.init_routing

        def running_sums(*arguments):
            rows, index, counts = route(*arguments)
            return rows, index, counts.cumsum(0)

        backend.init_routing = running_sums
    if "raises" in faults:

        def fail(*arguments):
            raise RuntimeError("no such kernel")

        backend.logits = fail


if "ascend_llm.engine.parallel.worker" in sys.orig_argv:
    from ascend_llm.compare.subject import Subject

    open_backend = Subject.open_backend

    def open_faulty(subject, *arguments):
        backend = open_backend(subject, *arguments)
        if subject.stored.rank.index == 1:
            plant(backend, subject.stored, os.environ["PLANTED_FAULTS"].split())
        return backend

    Subject.open_backend = open_faulty
