"""Stands in for ascend_llm._C, and sends each kernel call to kernel_server.cpp. KERNEL_SERVER starts that."""

import atexit
import ctypes
import os
import shlex
import struct
import subprocess
from functools import partial

import numpy as np

DTYPES = [np.float32, np.float16, np.int16, np.int32, np.int64, np.bool_, np.int8]  # as in csrc/core/tensor.h

server = subprocess.Popen(
    shlex.split(os.environ["KERNEL_SERVER"]), stdin=subprocess.PIPE, stdout=subprocess.PIPE
)
atexit.register(server.communicate)


def numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


def sized(data):
    return numbers(len(data)) + data


def receive():
    header = server.stdout.read(8)
    assert header, f"the kernel server ended with {server.wait()}"
    return server.stdout.read(*struct.unpack("q", header))


def memory_of(array):
    """All the bytes that an array spans, gaps included, and the place of its first element in them."""
    if not array.size:
        return bytearray(), 0
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    offset = -sum(reach for reach in reaches if reach < 0)
    span = ctypes.c_char * (sum(map(abs, reaches)) + array.itemsize)
    return memoryview(span.from_address(array.ctypes.data - offset)).cast("B"), offset


def encode(argument):
    if isinstance(argument, np.ndarray):
        memory, offset = memory_of(argument)
        strides = [stride // argument.itemsize for stride in argument.strides]
        return numbers(
            argument.ndim, DTYPES.index(argument.dtype), *argument.shape, *strides, offset
        ) + sized(memory)
    if isinstance(argument, float):
        return struct.pack("d", argument)
    return numbers(-1 if argument is None else argument)


def call(prefix, *arguments):
    server.stdin.write(prefix + b"".join(map(encode, arguments)))
    server.stdin.flush()
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            memory_of(argument)[0][:] = receive()


class Kernels:
    def __init__(self, instruction_set, threads, one_stream=False):
        self.prefix = sized(instruction_set.encode()) + numbers(threads, one_stream)

    def __getattr__(self, kernel):
        return partial(call, self.prefix + sized(kernel.encode()))


instruction_sets = receive().decode().split().copy
