import socket

import numpy as np
import pytest
import torch

from ascend_llm.runtime.parallel.channel import Channel


def test_arrays_and_tensors_arrive_as_they_were_sent():
    ours, theirs = map(Channel, socket.socketpair())
    mask, rows = np.tri(3, dtype=np.bool_), torch.randn(5, 3).bfloat16().T
    ours.send({"all": [mask, rows, torch.empty(0, 7), np.int32(4), "天"]})
    ours.send({"next": None})
    got = theirs.receive()["all"]
    assert np.array_equal(got[0], mask) and torch.equal(got[1], rows) and got[1].dtype == torch.bfloat16
    assert (got[2].shape, got[3:], theirs.receive()) == ((0, 7), [4, "天"], {"next": None})
    ours.connection.close()
    with pytest.raises(ConnectionError):
        theirs.receive()
