"""Messages between the caller and a worker, in MessagePack. Nothing is pickled."""

import socket
import struct
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import msgpack

LENGTH = struct.Struct("<Q")
ARRAY, TENSOR = 1, 2  # MessagePack extension codes


class Channel:
    """Carries plain values, dataclasses (which arrive as dicts), numpy arrays and torch tensors."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: dict[str, Any]) -> None:
        data = msgpack.encode(message, enc_hook=encode_value)
        with self._sending:
            self.connection.sendall(LENGTH.pack(len(data)) + data)

    def receive(self) -> dict[str, Any]:
        """Raises OSError if the other end has gone."""
        (size,) = LENGTH.unpack(self._read(LENGTH.size))
        return dict(msgpack.decode(self._read(size), ext_hook=decode_array))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.connection.recv_into(rest)):
                raise ConnectionResetError("the connection was closed")
            rest = rest[count:]
        return data


def encode_value(value: Any) -> Any:
    """For the types that MessagePack lacks."""
    if isinstance(value, str):  # a subclass, such as torch's version
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return msgpack.Ext(ARRAY, msgpack.encode((value.dtype.str, value.shape, value.tobytes())))
    import torch  # a worker must be able to report that this import fails

    data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data if value.numel() else b""
    return msgpack.Ext(TENSOR, msgpack.encode((str(value.dtype).removeprefix("torch."), value.shape, data)))


_decode_fields: Callable[[memoryview], Any] = msgpack.Decoder(tuple[str, list[int], bytearray]).decode


def decode_array(code: int, payload: memoryview) -> Any:
    """Tensors arrive on the host."""
    dtype, shape, data = _decode_fields(payload)
    if code == ARRAY:
        return np.frombuffer(data, dtype).reshape(shape)
    import torch

    kind = getattr(torch, dtype)
    return torch.frombuffer(data, dtype=kind).view(shape) if data else torch.empty(shape, dtype=kind)
