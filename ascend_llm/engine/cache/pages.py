"""Hands out the pages of the KV cache, and remembers which text the full ones hold."""

import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

# What came before a page (the entry of the page before, or for a first page the request's RoPE), and its
# tokens. Keys are compared whole, so two texts can never be mistaken for each other.
Key = tuple[Hashable, tuple[int, ...]]


class PageList(list[int]):
    """One sequence's pages, in order."""

    def __init__(self, origin: Hashable) -> None:
        # The origin, and then the prefix cache's entry for each page that it knows.
        self.lineage: list[Hashable] = [origin]
        self.drafted = 0  # places that a trained drafter has written for this sequence


class PagePool:
    """The lowest free page goes first, so host memory is touched only as far as it was ever needed.

    A full page that nobody holds stays cached until its room is wanted: when no page is free, or rather than
    touch a new one while `most_idle` are cached.
    """

    def __init__(self, count: int, page_size: int, most_idle: int | None = None) -> None:
        self.count, self.page_size = count, page_size
        self._most_idle = count if most_idle is None else most_idle
        self._entries = itertools.count()
        # Pages that may hold NaN, for the next step to clear. Some attention multiplies what it must not see
        # by zero, and NaN survives that.
        self.dirty: set[int] = set()
        self._holders: Counter[int] = Counter()
        self.reset()

    def reset(self) -> None:
        self.free = self.count
        self._returned: list[int] = []
        self._untouched = 0
        self.dirty.update(+self._holders)
        self._holders.clear()
        self._cached: dict[Key, tuple[int, int]] = {}  # -> (page, entry)
        self._keys: dict[int, Key] = {}
        self._drafted: set[int] = set()  # pages that a trained drafter has filled
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def has_room(self, pages: list[int], tokens: int, keep_free: int = 0) -> bool:
        missing = -(-tokens // self.page_size) - len(pages)
        return missing <= 0 or missing + keep_free <= self.free

    def grow(self, pages: list[int], tokens: int, keep_free: int = 0) -> bool:
        """Extends `pages` to hold `tokens`, or leaves them as they are and returns False."""
        if not self.has_room(pages, tokens, keep_free):
            return False
        while len(pages) * self.page_size < tokens:
            self._hold(pages, self._take())
            self._drafted.discard(pages[-1])
        return True

    def reuse(self, pages: PageList, tokens: Sequence[int], limit: int) -> int:
        """Fills empty `pages` with cached ones for at most `limit` tokens. Returns how many they hold."""
        while len(pages) < limit // self.page_size and (
            found := self._cached.get(self._next_key(pages, tokens))
        ):
            self._idle.pop(found[0], None)
            self._hold(pages, found[0])
            pages.lineage.append(found[1])
        return len(pages) * self.page_size

    def publish(self, pages: PageList, tokens: Sequence[int], written: int) -> None:
        """Offers the full pages among the first `written` tokens to later requests."""
        while len(pages.lineage) <= written // self.page_size:
            key, page = self._next_key(pages, tokens), pages[len(pages.lineage) - 1]
            if key not in self._cached:
                self._cached[key], self._keys[page] = (page, next(self._entries)), key
            elif (twin := self._cached[key][0]) in self._idle:  # its eviction would orphan the later pages
                self._cached[key], self._keys[page] = (page, self._cached[key][1]), self._keys.pop(twin)
                del self._idle[twin]
                heapq.heappush(self._returned, twin)
            pages.lineage.append(self._cached[key][1])

    def note_drafted(self, pages: PageList, places: int) -> None:
        self._drafted.update(pages[pages.drafted // self.page_size : places // self.page_size])
        pages.drafted = places

    def drafted_tokens(self, pages: PageList) -> int:
        """In the first pages, as far as the drafter has filled them for any sequence."""
        return self.page_size * sum(1 for _ in itertools.takewhile(self._drafted.__contains__, pages))

    def release(self, pages: PageList, keep: int = 0) -> None:
        pages.drafted = 0
        del pages.lineage[1 + keep :]
        while len(pages) > keep:  # from the end, so that a text's tail is evicted before its start
            page = pages.pop()
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            self.free += 1
            if page in self._keys:
                self._idle[page] = None
            else:
                heapq.heappush(self._returned, page)

    def discard(self, pages: PageList) -> None:
        """Releases pages whose content is not to be trusted."""
        self.dirty.update(page for page in pages if self._holders[page] == 1)
        for page in pages:
            self._forget(page)
        self.release(pages)

    def _next_key(self, pages: PageList, tokens: Sequence[int]) -> Key:
        start = (len(pages.lineage) - 1) * self.page_size
        return pages.lineage[-1], tuple(tokens[start : start + self.page_size])

    def _hold(self, pages: list[int], page: int) -> None:
        pages.append(page)
        if not self._holders[page]:
            self.free -= 1
        self._holders[page] += 1

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        if self._untouched < self.count and len(self._idle) <= self._most_idle:
            self._untouched += 1
            return self._untouched - 1
        page, _ = self._idle.popitem(last=False)
        self._forget(page)
        return page

    def _forget(self, page: int) -> None:
        if page in self._keys:
            del self._cached[self._keys.pop(page)]
