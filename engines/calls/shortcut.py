"""The table of shortcuts, which every call tries first.

On small tensors, the general path spends most of a call looping over operands and hashing their kinds. A
**shortcut** is a generated function that only compares them with those of one family, and then launches. It
returns None for anything else: a mismatch, an overlap or an error is left to the general path.
`shortcut_source.py` writes shortcuts, and shows one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ...memory.errors import Error, add_context
from ..backend import Backend
from .arguments import Arguments, Feeds
from .cache import QUEUE_LENGTH
from .prepared import CallForm
from .shortcut_source import BAD_INPUT_ERRORS, Shortcut, ShortcutSite, write_shortcut

Fallback = Callable[[Any, Any, Any], Any]  # takes a head, the operands and `out`, as `Shortcuts.run` does
_MAX_PER_KEY = 6  # the shortcuts that one call may try in turn


class Shortcuts:
    """A table of the latest shortcuts, keyed by a call's options and its first operand's type and rank.

    `run(head, operands, out)` tries those that have the call's key, and returns the result, or a tuple of
    several. If none applies, it returns what `general` does, or None if there is no `general`.

    Args:
        caller: gives, from a head, the name of the function that errors say was called.
        general: runs a call that no shortcut serves.
        recorders: by the error that tells that a call must be recorded, in one of PyTorch's tracers or in its
            autograd. Each records the call there and returns the result, or returns None if it cannot.
    """

    def __init__(
        self,
        caller: Callable[[Any], str] | None = None,
        general: Fallback | None = None,
        recorders: Mapping[type[Error], Fallback] = {},
    ) -> None:
        self._by_call_key = by_call_key = dict[Hashable, tuple[Shortcut, ...]]()
        self._by_family: dict[Hashable, Shortcut | None] = {}

        def run(head: Any, operands: Sequence[Any], out: Any) -> Any:
            try:
                first = operands[0]
                key = (  # as in `register`, and written out here to save a call
                    head,
                    out is None,
                    getattr(first, "dtype", 0),
                    getattr(first, "ndim", 0),
                    Backend.registrations,
                )
                candidates = by_call_key.get(key, ())
            except (IndexError, *BAD_INPUT_ERRORS):  # The general path will say what is wrong.
                candidates = ()
            try:
                for shortcut in candidates:
                    result = shortcut(operands, out)
                    if result is not None:
                        return result
                return general(head, operands, out) if general else None
            except Error as error:
                if recorder := recorders.get(type(error)):
                    result = recorder(head, operands, out)
                    if result is not None:
                        return result
                if caller:
                    add_context(error, caller(head))
                raise

        self.run = run

    def find_or_write(
        self, site: ShortcutSite, family: Hashable, form: CallForm, arguments: Arguments, feeds: Feeds
    ) -> Shortcut | None:
        """Return the shortcut for a family's calls on values of these classes, or None if there is none."""
        key = site, family, id(form), *map(type, arguments.values)
        try:
            return self._by_family[key]
        except KeyError:
            if len(self._by_family) >= QUEUE_LENGTH:
                self._by_family.clear()
            return self._by_family.setdefault(key, write_shortcut(site, family, form, arguments, feeds))

    def register(self, head: Hashable, first: object, out_is_none: bool, shortcut: Shortcut) -> None:
        """Make `run` try a shortcut for calls that have these options, and a first operand like `first`."""
        key = head, out_is_none, getattr(first, "dtype", 0), getattr(first, "ndim", 0), Backend.registrations
        candidates = self._by_call_key.get(key, ())
        if shortcut not in candidates:
            if len(self._by_call_key) >= QUEUE_LENGTH:
                self._by_call_key.clear()
            self._by_call_key[key] = (shortcut, *candidates[: _MAX_PER_KEY - 1])
