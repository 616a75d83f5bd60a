"""The base class of all that is called on arrays: array functions, graphs, primitives and regions.

A call first tries the shortcuts. If none applies, it takes the **general path**: it inspects its operands,
gets a prepared call from the call site, and runs that.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ...memory.adapters.adapter import Adapter
from ...memory.arrays import MEMORY
from ..executable import Executable
from .arguments import Arguments, Feeds, with_implicit_operands
from .prepared import PreparedCall
from .shortcut import Shortcuts
from .site import CallSite


def outs_of(out: Any) -> tuple[Any, ...]:
    """Return the arrays of an `out=`, which is None, one array, or a list or a tuple of them."""
    if out is None:
        return ()
    return tuple(out) if isinstance(out, list | tuple) else (out,)


def _claiming_outs(run: Callable[[], None], arguments: Arguments) -> Callable[[], None]:
    """Make a bound call announce each write to the library that owns the output, if that keeps track.

    PyTorch counts a tensor's versions, so that autograd can refuse a saved tensor that was overwritten.
    """
    claims = []
    for index in range(arguments.operand_count, len(arguments.values)):
        (adapter, _, _), holder = arguments.kinds[index], arguments.holders[index]
        lease = holder.lease if adapter is MEMORY else adapter.lease(holder)
        if lease is not None:
            claims.append((adapter.claim, holder))
    if not claims:
        return run

    def claim_and_run() -> None:
        for claim, holder in claims:
            claim(holder)
        run()

    return claim_and_run


class CompiledCall:
    """A compiled call takes arrays, and is compiled for each combination of types and shapes that it meets.

    A subclass says how to `build` it, and what its operands are called. A **head** is a hashable value that
    stands for the options of a call, or None if it has none. `feeds` has None for each operand that the
    caller passes, and an `ImplicitOperand` for each other. It is empty if the caller passes them all.
    """

    adapter: Adapter | None = None  # the adapter of all the arrays, if that is known beforehand

    def __init__(self, feeds: Feeds = (), site: CallSite | None = None) -> None:
        self.feeds = feeds
        self.site = site or CallSite()
        self.shortcuts = Shortcuts()

    def build(self, head: Any, arguments: Arguments, terms: list[Any], devices: list[Any]) -> Executable:
        """Plan and compile the call.

        `terms` has a descriptor or a number for each operand, and then a descriptor for each array of `out`.
        While a recipe is being recorded, their extents and strides may be `Size`s.
        """
        raise NotImplementedError

    def operand_name(self, head: Any, count: int, index: int) -> str:
        """Return what an error calls the operand at `index`, in a call that has `count` operands."""
        raise NotImplementedError

    def output_name(self, head: Any, index: int) -> str:
        """Return what an error calls the array at `index` in `out`."""
        return "out"

    def run(self, operands: Sequence[Any], outs: Sequence[Any] = ()) -> Any:
        """Run a call that has no options. Return its result, or a tuple if it has several."""
        out = outs[0] if len(outs) == 1 else (outs or None)  # as a caller would spell `out=`
        result = self.shortcuts.run(None, operands, out)
        return self.run_general_path(None, operands, outs) if result is None else result

    def run_general_path(
        self, head: Hashable, operands: Sequence[Any], outs: Sequence[Any], stream: object = None
    ) -> Any:
        """Run a call by the general path, and leave a shortcut for the next call like it."""
        arguments = self.inspect(head, operands, outs)
        return self.as_return_value(self.prepare(head, arguments)(arguments, stream))

    def bind_call(self, arguments: Arguments, stream: object = None) -> Callable[[], None]:
        """Return a function that runs a call with no options on these arguments. It allocates no result."""
        return _claiming_outs(self.prepare(None, arguments).bind(arguments, stream), arguments)

    def inspect(self, head: Hashable, operands: Sequence[Any], outs: Sequence[Any]) -> Arguments:
        """Return the arguments of a call, with its implicit operands added."""
        if len(operands) < len(self.feeds):
            operands = with_implicit_operands(operands, self.feeds)
        names = functools.partial(self.operand_name, head, len(operands))
        return Arguments(operands, outs, names, functools.partial(self.output_name, head), self.adapter)

    def prepare(self, head: Hashable, arguments: Arguments) -> PreparedCall:
        """Return the prepared call for some arguments, and leave its shortcut in `self.shortcuts`."""
        return self.prepare_for(self.shortcuts, head, head, arguments)

    def prepare_for(
        self, shortcuts: Shortcuts | None, shortcut_head: Hashable, head: Hashable, arguments: Arguments
    ) -> PreparedCall:
        """Do as `prepare` does, but leave the shortcut in a table of the caller's, or in none."""
        build = functools.partial(self.build, head, arguments)
        return self.site.prepared_call(head, arguments, build, shortcuts, shortcut_head, self.feeds)

    def with_holes(self, results: Sequence[Any]) -> list[Any]:
        """Return the results, with None at each place where the call gives no array."""
        results = list(results)
        for place in self.site.holes:
            results.insert(place, None)
        return results

    def as_return_value(self, results: Sequence[Any]) -> Any:
        """Return the results as a shortcut does: one by itself, and several as a tuple."""
        results = self.with_holes(results)
        return results[0] if len(results) == 1 else tuple(results)
