"""The doctor's child: reports how far importing torch and opening the devices get."""

from collections.abc import Iterator
from typing import Any

from ascend_llm.backends.ascend.environment import describe_error
from ascend_llm.errors import DeviceError


def serve(job: None) -> Iterator[Any]:
    """Yields after importing torch, then the number of NPUs, then one entry for each, then the versions."""
    from ascend_llm.backends.ascend import device

    yield None
    count = device.count_npus()
    yield count
    for index in range(count):
        try:
            chip = device.open_npu(index)
            free, total = device.npu_module().mem_get_info(index)
            yield {"index": index, "chip": chip, "free_bytes": free, "total_bytes": total, "error": None}
        except DeviceError as error:
            cause = describe_error(error.__cause__ or error)
            yield {"index": index, "chip": None, "free_bytes": None, "total_bytes": None, "error": cause}
    yield device.versions() if count else {}
