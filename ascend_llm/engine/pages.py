"""Hands out the pages of the KV cache."""

import heapq


class PagePool:
    """The lowest free page goes first, so host memory is touched only as far as it was ever needed."""

    def __init__(self, count: int, page_size: int) -> None:
        self.count, self.page_size = count, page_size
        self.reset()

    def reset(self) -> None:
        self._returned: list[int] = []
        self._untouched = 0

    @property
    def free(self) -> int:
        return self.count - self._untouched + len(self._returned)

    def missing(self, pages: list[int], tokens: int) -> int:
        return max(0, -(-tokens // self.page_size) - len(pages))

    def grow(self, pages: list[int], tokens: int, keep_free: int = 0) -> bool:
        """Extends `pages` to hold `tokens`, or leaves them as they are and returns False."""
        missing = self.missing(pages, tokens)
        if missing and missing + keep_free > self.free:
            return False
        for _ in range(missing):
            if self._returned:
                pages.append(heapq.heappop(self._returned))
            else:
                pages.append(self._untouched)
                self._untouched += 1
        return True

    def release(self, pages: list[int]) -> None:
        while pages:
            heapq.heappush(self._returned, pages.pop())
