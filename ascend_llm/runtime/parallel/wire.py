"""Messages between the caller and a worker: the bytes of any arrays, and then JSON. Nothing is pickled."""

import json
import socket
import struct
import sys
import threading
from typing import Any

import numpy as np

HEADER = struct.Struct("<QQ")  # the sizes of the JSON and of the arrays
ALIGNMENT = 16


class Wire:
    """Carries JSON values, numpy arrays and torch tensors, which arrive on the host."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: dict[str, Any] | bytes) -> None:
        data = message if isinstance(message, bytes) else encode(message)
        with self._sending:
            self.connection.sendall(data)

    def receive(self) -> dict[str, Any]:
        """Raises OSError if the other end has gone."""
        text_size, payload_size = HEADER.unpack(self._read(HEADER.size))
        body = memoryview(self._read(payload_size + text_size))
        text = str(body[payload_size:], "utf-8")
        if not payload_size:
            return dict(json.loads(text))
        return dict(json.loads(text, object_hook=lambda fields: _restore(fields, body)))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self.connection.recv_into(rest)):
                raise ConnectionResetError("the connection was closed")
            rest = rest[count:]
        return data


def encode(message: dict[str, Any]) -> bytes:
    parts: list[bytes] = []
    offset = 0

    def store(value: Any) -> Any:
        nonlocal offset
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            kind, dtype, data = "$array", value.dtype.str, value.tobytes()
        else:
            flat = value.detach().cpu().contiguous().view(-1)
            data = flat.view(sys.modules["torch"].uint8).numpy().tobytes() if len(flat) else b""
            kind, dtype = "$tensor", str(value.dtype).removeprefix("torch.")
        parts.extend((data, padding := bytes(ALIGNMENT - len(data) % ALIGNMENT)))
        start, offset = offset, offset + len(data) + len(padding)
        return {kind: [dtype, value.shape, start, len(data)]}

    text = json.dumps(message, default=store, separators=(",", ":")).encode()
    return b"".join([HEADER.pack(len(text), offset), *parts, text])


def _restore(fields: dict[str, Any], payload: memoryview) -> Any:
    if not (entry := fields.get("$array") or fields.get("$tensor")):
        return fields
    dtype, shape, start, size = entry
    data = np.frombuffer(payload, np.uint8, size, start)
    if "$array" in fields:
        return data.view(dtype).reshape(shape)
    import torch

    kind = getattr(torch, dtype)
    return torch.from_numpy(data).view(kind).view(shape) if size else torch.empty(shape, dtype=kind)
