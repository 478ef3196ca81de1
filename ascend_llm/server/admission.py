"""Bounds the work that the server holds."""

from ascend_llm.server.errors import ApiError


class Admission:
    """A request takes one place when it arrives, then one for each choice, until its reply is sent."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.taken = capacity, 0
        self._places: dict[object, int] = {}

    def hold(self, owner: object, count: int) -> None:
        """`owner` then has `count` places in all."""
        if count > self.capacity:
            message = (
                f"This request asks for {count} choices (prompts times n), but the server holds at most "
                f"{self.capacity}. Split it, or raise --max-queue."
            )
            raise ApiError(400, message, "n")
        more = count - self._places.get(owner, 0)
        if self.taken + more > self.capacity:
            message = f"The queue is full: {self.taken} of {self.capacity} places are taken. Retry shortly."
            raise ApiError(429, message, code="queue_full")
        self._places[owner] = count
        self.taken += more

    def release(self, owner: object) -> None:
        self.taken -= self._places.pop(owner, 0)
