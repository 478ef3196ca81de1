import numpy as np
import pytest

from ascend_llm import _C
from tests.kernels.arrays import FORMATS


@pytest.fixture(scope="module", params=_C.instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(scope="module")
def kernels(instruction_set):
    return _C.Kernels(instruction_set, 2)


@pytest.fixture(params=FORMATS)
def dtype(request):
    """The name of the format of weights and caches."""
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
