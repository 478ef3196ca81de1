"""Bounds what open requests hold together: places in the queue, and memory."""

from ascend_llm.server.errors import ApiError

SMALL_REQUEST_BYTES = 1 << 20


class Admission:
    """Large requests are let in up to `max_bytes`. A third as much again is kept for small requests and for
    the output of those that run, so that a few large ones cannot shut the others out."""

    def __init__(self, capacity: int, max_bytes: int) -> None:
        self.capacity, self.taken = capacity, 0
        self.max_bytes, self.held_bytes = max_bytes, 0
        self.max_bytes_with_reserve = max_bytes + max_bytes // 3

    def check_choices(self, count: int) -> None:
        if count > self.capacity:
            message = (
                f"This request asks for {count} choices (prompts times n), but the server holds at most "
                f"{self.capacity}. Split it, or raise --max-queue."
            )
            raise ApiError(400, message, "n")


class Ticket:
    """What one request holds until its reply is sent. Each call gives its new total, and may raise 429."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._places = self._input_bytes = self._output_bytes = 0

    def hold_places(self, count: int) -> None:
        """One when the request arrives, and then one for each choice."""
        admission, more = self._admission, count - self._places
        if admission.taken + more > admission.capacity:
            taken = f"{admission.taken} of {admission.capacity} places are taken"
            raise ApiError(429, f"The queue is full: {taken}. Retry shortly.", code="queue_full")
        admission.taken += more
        self._places = count

    def hold_input(self, size: int) -> None:
        """The bytes of the body as it arrives, and then those of the prompts."""
        admission, more = self._admission, size - self._input_bytes
        limit = admission.max_bytes if size > SMALL_REQUEST_BYTES else admission.max_bytes_with_reserve
        if admission.held_bytes + more > limit:
            raise _out_of_memory()
        admission.held_bytes += more
        self._input_bytes = size

    def hold_output(self, size: int) -> None:
        """Output counts as it is made, because most answers end long before their max_tokens."""
        admission = self._admission
        admission.held_bytes += size - self._output_bytes
        self._output_bytes = size
        if size > SMALL_REQUEST_BYTES and admission.held_bytes > admission.max_bytes_with_reserve:
            raise _out_of_memory()

    def release(self) -> None:
        self._admission.taken -= self._places
        self._admission.held_bytes -= self._input_bytes + self._output_bytes
        self._places = self._input_bytes = self._output_bytes = 0


def _out_of_memory() -> ApiError:
    message = "Open requests hold all the memory that they may (--max-queue-bytes). Retry shortly."
    return ApiError(429, message, code="queue_full")
