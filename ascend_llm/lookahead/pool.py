"""The n-grams a request has met, found by their first token."""

Tail = tuple[int, ...]  # an n-gram without its first token


class NgramPool:
    """Keeps the `capacity` most recently inserted tails of each key."""

    __slots__ = ("_capacity", "_tails")

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tails: dict[int, list[Tail]] = {}  # oldest first; so short that a scan beats hashing a tail

    def insert(self, key: int, tail: Tail) -> None:
        """Make `tail` the newest of its key, whether or not it was there."""
        tails = self._tails.get(key)
        if tails is None:
            if tail and self._capacity:
                self._tails[key] = [tail]
            return
        if tail in tails:
            tails.remove(tail)
        elif len(tails) == self._capacity:
            del tails[0]
        tails.append(tail)

    def lookup(self, key: int) -> tuple[Tail, ...]:
        """The tails of `key`, oldest first."""
        return tuple(self._tails.get(key, ()))
