"""A bounded cache whose useful entries survive a stream of keys that are used only once."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

QUEUE_LENGTH = 512  # the length of each of a cache's two queues, so a cache holds up to twice as many entries
MAX_WEIGHT = 1 << 18  # the greatest total weight of a cache's entries
now = itertools.count(1).__next__  # a logical clock, which never gives 0


class Entry:
    """The base of whatever a `Cache` holds."""

    used = 0  # the time of its latest hit, or 0 if it has had none
    weight = 1  # about how many operands and nodes it holds


_E = TypeVar("_E", bound=Entry)
_Queue = collections.deque[tuple[Hashable, _E, int]]  # of (key, entry, the entry's `used` when it was queued)


class Cache(Generic[_E]):
    """A cache that evicts by second chance, from two queues.

    A new entry joins the probation queue. When it reaches the front it is evicted, unless it has had a hit,
    in which case it joins the protected queue. It goes round that until a whole turn passes without a hit.
    So keys that are used once only ever push each other out.

    A hit only sets `Entry.used`, which lets a shortcut read `entries` directly and set that itself.

    There is no lock. Whatever threads, signals and forks do to a cache, at worst an entry is made again.
    """

    def __init__(self) -> None:
        self.entries: dict[Hashable, _E] = {}
        self._probation: _Queue[_E] = collections.deque()
        self._protected: _Queue[_E] = collections.deque()
        self._weight = 0

    def get(self, key: Hashable) -> _E | None:
        """Return the entry for a key and count that as a hit, or return None."""
        entry = self.entries.get(key)
        if entry is not None:
            entry.used = now()
        return entry

    def add(self, key: Hashable, entry: _E) -> _E:
        """Store an entry and return it, evicting others if the cache is full."""
        self.entries[key] = entry
        self._probation.append((key, entry, 0))
        self._weight += entry.weight
        # Entries go one at a time, as others come, so a stream of them never sets the garbage collector off.
        try:
            if len(self._probation) > QUEUE_LENGTH:
                self._evict_or_protect(self._probation)
            while len(self._protected) > QUEUE_LENGTH:
                self._evict_or_protect(self._protected)
            while self._weight > MAX_WEIGHT:
                self._evict_or_protect(self._probation if len(self._probation) > 1 else self._protected)
        except IndexError:  # Only this entry is left, or another thread has emptied the queue.
            pass
        return entry

    def _evict_or_protect(self, queue: _Queue[_E]) -> None:
        """Take the entry at the front of a queue, and evict it unless it has had a hit since it joined."""
        key, entry, used_when_queued = queue.popleft()
        if entry.used != used_when_queued:
            self._protected.append((key, entry, entry.used))
            return
        self._weight -= entry.weight
        if self.entries.get(key) is entry:
            self.entries.pop(key, None)
