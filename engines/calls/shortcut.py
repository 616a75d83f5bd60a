"""A family's calls, written out as one straight-line function.

On small tensors, the general path spends most of a call looping over operands and hashing their kinds. A
shortcut only compares those with one family's, and gives None for anything else: a mismatch, an overlap or an
error is left to the general path. For `tw.binary("add", a, 2.0, out=c)` on NumPy arrays it reads:

    def shortcut(operands, out):
        [v0, v1], v2 = operands, out
        if type(v0) is not class0 or type(v1) is not class1 or type(v2) is not class2: return None
        ...
        call = find((family, shape0, strides0, shape2, strides2))  # or else it is replayed
        if w0 + low0 < w2 + high2 and w2 + low2 < w0 + high0 and w0 != w2: return None
        call.launch((w2, w0, encode2(v1)), stream)
        return v2

Where the engine can outline the arrays natively, a call that has passed those checks twice is then found by
its outline alone. Only our own names enter the text.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

from ...memory.arrays import MEMORY
from ...memory.errors import Error, TracerActive, add_context
from ...primitives.graph.promotion import scalar_type
from ..backend import Backend
from ..codegen.python import FunctionSource, indented
from ..executable import VERBOSE
from .arguments import Arguments, ImplicitOperand
from .cache import KEPT, now
from .prepared import CallForm

Shortcut = Callable[[Sequence[Any], Any], Any]
General = Callable[[Any, Any, Any], Any]
_MAX_VALUES = 48
_TRIED = 6  # for one key
_REFUSALS = Error, ArithmeticError, RuntimeError, TypeError, ValueError


class Shortcuts:
    """The latest shortcuts, by the options and the type and rank of the first operand.

    `run(head, operands, out)` gives the result, or a tuple of several. With no shortcut it gives what
    `general` does for the same arguments, or else None. `caller(head)` is what an error says was called. If
    `general` meets one of PyTorch's tracers, `record` is called instead, and gives the result or None.
    """

    def __init__(
        self,
        caller: Callable[[Any], str] | None = None,
        general: General | None = None,
        record: General | None = None,
    ) -> None:
        self._entries = entries = dict[Hashable, tuple[Shortcut, ...]]()
        self._written: dict[Hashable, Shortcut | None] = {}

        def run(head: Any, operands: Sequence[Any], out: Any) -> Any:
            try:
                first = operands[0]
                key = (  # as in `note`, and written out to save a call
                    head,
                    out is None,
                    getattr(first, "dtype", 0),
                    getattr(first, "ndim", 0),
                    Backend.registrations,
                )
                known = entries.get(key, ())
            except (IndexError, *_REFUSALS):  # bad input, which the general path names
                known = ()
            try:
                for shortcut in known:
                    result = shortcut(operands, out)
                    if result is not None:
                        return result
                return general and general(head, operands, out)
            except Error as error:
                if (
                    type(error) is TracerActive
                    and record
                    and (result := record(head, operands, out)) is not None
                ):
                    return result
                if caller:
                    add_context(error, caller(head))
                raise

        self.run = run

    def written(
        self,
        site: Any,
        family: Any,
        form: CallForm,
        arguments: Arguments,
        feeds: Sequence[ImplicitOperand | None],
    ) -> Shortcut | None:
        """Return the shortcut for a family's calls on values of these classes, or None if there is none."""
        key = family, id(form), *map(type, arguments.values)
        try:
            return self._written[key]
        except KeyError:
            if len(self._written) >= KEPT:
                self._written.clear()
            return self._written.setdefault(key, _write(site, family, form, arguments, feeds))

    def note(self, head: Hashable, first: Any, allocates: bool, shortcut: Shortcut) -> None:
        key = head, allocates, getattr(first, "dtype", 0), getattr(first, "ndim", 0), Backend.registrations
        known = self._entries.get(key, ())
        if shortcut not in known:
            if len(self._entries) >= KEPT:
                self._entries.clear()
            self._entries[key] = (shortcut, *known[: _TRIED - 1])


def _write(
    site: Any, family: Any, form: CallForm, arguments: Arguments, feeds: Sequence[ImplicitOperand | None]
) -> Shortcut | None:
    values, engine = arguments.values, form.engine
    ordered = not engine.asynchronous or form.self_ordered or set(form.adapters) <= {MEMORY, None}
    plain = all(
        adapter or type(value) in (int, float, bool)
        for adapter, value in zip(form.adapters, values, strict=True)
    )
    if VERBOSE or len(values) > _MAX_VALUES or not (form.allocates and ordered and plain):
        return None
    writer = _ShortcutWriter(form, arguments, [*feeds, *[None] * (len(values) - len(feeds))], site.holes)
    source = writer.source
    source.names |= {"site": site, "find": site.calls.entries.get, "replay": site.replay, "family": family}
    before_launch = (
        writer.unpack,
        writer.numbers,
        writer.by_outline,
        writer.inspect,
        writer.find,
        writer.compare_spans,
        writer.stream,
        writer.learn,
    )
    for step in before_launch:
        source.add(*filter(None, step()))
    source.return_none_on("REFUSALS")
    source.add(*writer.launch())
    return source.define()


class _ShortcutWriter:
    """Each method gives the next lines, and adds the names that they use. `#` stands for a value's number."""

    def __init__(
        self,
        form: CallForm,
        arguments: Arguments,
        feeds: Sequence[ImplicitOperand | None],
        holes: Sequence[int],
    ) -> None:
        self.form, self.arguments, self.feeds, self.holes = form, arguments, feeds, holes
        self.count, self.outs = len(feeds), range(arguments.inputs, len(feeds))
        self.arrays = {n: adapter for n, adapter in enumerate(form.adapters) if adapter}
        self.results = range(self.count, self.count + form.results)
        self.outline = None if form.shifted else form.engine.outliner([*self.arrays.values()])
        self.source = FunctionSource("shortcut", "operands", "out")
        self.names = self.source.names
        self.names |= {"REFUSALS": _REFUSALS, "scalar_type": scalar_type, "now": now, "form": form}

    def _lines(self, n: int, text: str, names: dict[str, Any]) -> list[str]:
        self.names |= {name.replace("#", str(n)): value for name, value in names.items()}
        return [line.strip() for line in text.replace("#", str(n)).splitlines()]

    def unpack(self) -> Iterator[str]:
        passed = [n for n in range(self.arguments.inputs) if self.feeds[n] is None]
        outs = self._with_holes(self.outs, "hole#") if self.outs else []
        yield "if type(out) not in (list, tuple): return None" * (len(outs) > 1)
        yield f"[{_each('v#', passed)}] = operands"
        yield f"{', '.join(outs)} = out" * bool(outs)
        yield from (f"if hole{place} is not None: return None" for place in self.holes if outs)

    def _with_holes(self, values: Iterable[int], hole: str) -> list[str]:
        names = [f"v{n}" for n in values]
        for place in self.holes:
            names.insert(place, _each(hole, [place]))
        return names

    def numbers(self) -> Iterator[str]:
        """And the arrays that the caller does not pass."""
        for n, ((adapter, kind, _), feed) in enumerate(zip(self.arguments.kinds, self.feeds, strict=True)):
            given = type(self.arguments.values[n])
            if feed and feed.function:
                yield from self._lines(
                    n, f"v# = derive#({_each('v#', feed.operands)})", {"derive#": feed.function}
                )
            if feed and not feed.function:
                self.names[f"v{n}"] = feed.value
            elif not adapter:
                sized = " or scalar_type(v#) is not kind#" * (given is int)
                yield from self._lines(
                    n, f"if type(v#) is not class#{sized}: return None", {"class#": given, "kind#": kind}
                )

    def inspect(self) -> Iterator[str]:
        for n, adapter in self.arrays.items():
            before = adapter.inline_before * (self.form.adapters.index(adapter) == n)
            claim = adapter.inline_claim * (n in self.outs)
            text = f"if type(v#) is not class#: return None\n{before}\n{adapter.inline}\n{claim}"
            names = adapter.inline_names(self.arguments.kinds[n][1])
            yield from self._lines(n, text, names | {"class#": type(self.arguments.values[n])})

    def by_outline(self) -> Iterator[str]:
        if self.outline:
            inputs, words = sum(n not in self.outs for n in self.arrays), self._words("v#")
            yield f"if hit := known.get(seen := outline({inputs}, {_each('v#', self.arrays)})):"
            yield "    site.latest = call = hit[0]"
            yield from indented([*self._allocate(), f"if not hit[1]({words}): {self._return()}"])

    def learn(self) -> Iterator[str]:
        """A dtype is known by its address, which is sound for those that the shortcut keeps alive."""
        if self.outline:
            self.names |= {"outline": self.outline, "known": {}, "KEPT": KEPT}
            yield f"if call.used and seen and all([{_each('v#.dtype is kind#', self.arrays)}]):"
            yield "    if len(known) >= KEPT: known.clear()"
            yield "    known[seen] = (direct := engine.on_arrays(call.launch)) and (call, direct)"

    def find(self) -> Iterator[str]:
        yield f"key = family, {_each('shape#, strides#', self.arrays)}"
        yield "if (call := find(key)) is not None: call.used = now()"
        yield "elif (call := replay(key)) is None: return None"
        yield "if call.form is not form: return None"
        yield "site.latest = call"

    def compare_spans(self) -> Iterator[str]:
        after = [
            line for n, adapter in self.arrays.items() for line in self._lines(n, adapter.inline_after, {})
        ]
        if self.outs or after:
            yield from (f"{_each('(low#, high#)', range(self.count))}, = call.spans", *after)
        if self.form.shifted:
            yield from (f"w{n} -= call.shifts[{n}]" for n in self.arrays)
        for out in self.outs:
            for n in (n for n in self.arrays if n < out):
                meet = f"w{n} + low{n} < w{out} + high{out} and w{out} + low{out} < w{n} + high{n}"
                yield f"if {meet}{f' and w{n} != w{out}' * ((n, out) in self.form.in_place)}: return None"

    def stream(self) -> Iterator[str]:
        engine, adapter = self.form.engine, self.form.adapters[self.form.first]
        self.names |= {"stream": self.form.stream, "adapter": adapter, "engine": engine}
        if engine.asynchronous and adapter is MEMORY:
            yield f"stream = engine.settled_stream(({_each('buffer#', self.arrays)},))"
            yield "if stream is None: return None"
        elif engine.asynchronous:
            yield "stream = engine.stream_of(adapter)"

    def _words(self, array: str) -> str:
        words = [
            _each(array if n in self.arrays or n in self.results else "v#", [n])
            for n in range(self.results.stop)
        ]
        for n, encode in self.form.order.scalars:
            feed, self.names[f"encode{len(words)}"] = self.feeds[n], encode
            words.append(
                str(encode(feed.value)) if feed and not feed.function else f"encode{len(words)}(v{n})"
            )
        return "".join(f"{words[n]}, " for n in self.form.order.picks)

    def _allocate(self) -> list[str]:
        return [f"v{n}, w{n} = call.results[{n - self.count}]()" for n in self.results]

    def _return(self) -> str:
        return f"return {', '.join(self._with_holes((*self.outs, *self.results), 'None'))}"

    def launch(self) -> list[str]:
        lines = [*self._allocate(), f"call.launch(({self._words('w#')}), stream)", self._return()]
        if self.form.engine.asynchronous:
            self.names["reports"] = self.form.engine.reports
            lines.insert(0, "if reports.flag[0]: reports.raise_any()")
        return lines


def _each(template: str, numbers: Iterable[int]) -> str:
    return ", ".join(template.replace("#", str(n)) for n in numbers)
