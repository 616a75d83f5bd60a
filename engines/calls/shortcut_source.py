"""Writes shortcuts: the calls of one family, as one straight-line Python function.

In the text, value number 0 is `v0` and its word is `w0`. The operands are numbered first, then the arrays of
`out`, and then the results that the call allocates. Only our own names enter the text. For
`tw.binary("add", a, 2.0, out=c)` on NumPy arrays it reads as follows, with comments added:

    def shortcut(operands, out):
        try:
            [v0, v1] = operands
            v2 = out
            if type(v1) is not class1: return None
            # If the arrays have a known outline, launch at once.
            if hit := known.get(seen := outline(1, v0, v2)):
                site.latest = call = hit[0]
                if not hit[1](v2, v0, encode3(v1), ): return v2
            # Inspect each array, in lines that its adapter supplies.
            if type(v0) is not class0: return None
            if v0.dtype is not kind0 and v0.dtype != kind0: return None
            shape0, strides0, w0 = v0.shape, v0.strides, DATA_POINTERS[id(v0) >> 3]
            ...  # the same for v2
            if not v2.flags.writeable: return None
            # Find the prepared call, or replay a recipe for it.
            key = family, shape0, strides0, shape2, strides2
            if (call := find(key)) is not None: call.used = now()
            elif (call := replay(key)) is None: return None
            if call.form is not form: return None
            site.latest = call
            # Leave any overlap to the general path, except that of an update in place.
            (low0, high0), (low1, high1), (low2, high2), = call.spans
            if w0 + low0 < w2 + high2 and w2 + low2 < w0 + high0 and w0 != w2: return None
            # Remember the outline.
            if call.used and seen and all([v0.dtype is kind0, v2.dtype is kind2]):
                if len(known) >= QUEUE_LENGTH: known.clear()
                known[seen] = (direct := engine.on_arrays(call.launch)) and (call, direct)
        except REFUSALS: return None
        call.launch((w2, w0, encode3(v1), ), stream)
        return v2

An **outline** is a string of bytes that one native call makes from the types, shapes and strides of all the
arrays. It is empty if an array needs a closer look, as a read-only or overlapping output does. Once a
prepared call has had a hit in the cache and has passed the checks, it is found by its outline alone. The
lines about outlines are written only where the engine has such a function (`Backend.outliner`).
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from ...memory.arrays import MEMORY
from ...memory.errors import Error
from ...primitives.graph.promotion import scalar_type
from ..codegen.python import FunctionSource, indented
from ..executable import VERBOSE
from .arguments import Arguments, Feeds
from .cache import QUEUE_LENGTH, Cache, now
from .prepared import CallForm, PreparedCall

Shortcut = Callable[[Sequence[Any], Any], Any]  # takes the operands and `out`; returns None if it declines
# What inspecting bad input may raise. A shortcut then declines, and the general path raises a proper error.
BAD_INPUT_ERRORS = Error, ArithmeticError, RuntimeError, TypeError, ValueError
_MAX_ARRAYS = 48  # A call with more among its operands and outputs gets no shortcut.


class ShortcutSite(Protocol):
    """What a shortcut uses of its `CallSite`."""

    holes: tuple[int, ...]
    calls: Cache[PreparedCall]
    latest: PreparedCall | None

    def replay(self, key: tuple[Any, ...]) -> PreparedCall | None: ...


def _can_have_shortcut(form: CallForm, values: Sequence[object]) -> bool:
    array_count = sum(adapter is not None for adapter in form.adapters)
    if VERBOSE or array_count > _MAX_ARRAYS or not form.library_allocates:
        return False
    # A shortcut never calls `submit`, so it must be able to tell that one stream orders all the arrays' use.
    only_memories = set(form.adapters) <= {MEMORY, None}
    if form.engine.asynchronous and not (form.library_ordered or only_memories):
        return False
    numbers = (value for adapter, value in zip(form.adapters, values, strict=True) if not adapter)
    return all(type(number) in (int, float, bool) for number in numbers)


def write_shortcut(
    site: ShortcutSite, family: Hashable, form: CallForm, arguments: Arguments, feeds: Feeds
) -> Shortcut | None:
    """Return a new shortcut for a family's calls on values of these classes, or None if none can serve."""
    if not _can_have_shortcut(form, arguments.values):
        return None
    writer = _ShortcutWriter(form, arguments, feeds, site.holes)
    source = writer.source
    source.names |= {"site": site, "find": site.calls.entries.get, "replay": site.replay, "family": family}
    steps_before_launch = (
        writer.unpack,
        writer.check_numbers,
        writer.launch_by_outline,
        writer.inspect_arrays,
        writer.find_call,
        writer.check_spans,
        writer.choose_stream,
        writer.remember_outline,
    )
    for step in steps_before_launch:
        source.add(*step())
    source.return_none_on("REFUSALS")
    source.add(*writer.launch())
    return source.define()


def _numbered(template: str, number: int) -> str:
    return template.replace("#", str(number))


def _for_each(template: str, numbers: Iterable[int]) -> str:
    """Return a template filled in for each number, with commas between.

    >>> _for_each("shape#, strides#", [0, 2])
    'shape0, strides0, shape2, strides2'
    """
    return ", ".join(_numbered(template, number) for number in numbers)


class _ShortcutWriter:
    """Each public method yields the next lines of a shortcut, and defines the globals that they use.

    Throughout, `n` is the number of a value, and `#` in a template stands for it.
    """

    def __init__(self, form: CallForm, arguments: Arguments, feeds: Feeds, holes: Sequence[int]) -> None:
        count = len(arguments.values)
        self._form = form
        self._arguments = arguments
        self._feeds = [*feeds, *[None] * (count - len(feeds))]  # of every value
        self._holes = holes
        self._arrays = {n: adapter for n, adapter in enumerate(form.adapters) if adapter}
        self._outs = range(arguments.operand_count, count)
        self._results = range(count, count + form.result_count)
        self._outline = None if form.has_shifts else form.engine.outliner([*self._arrays.values()])
        self.source = FunctionSource("shortcut", "operands", "out")
        self._globals = self.source.names
        self._globals |= {"REFUSALS": BAD_INPUT_ERRORS, "scalar_type": scalar_type, "now": now, "form": form}

    def _fill(self, n: int, template: str, names: dict[str, object]) -> list[str]:
        """Return the lines of a template for one value, and define the globals that are in `names`."""
        self._globals |= {_numbered(name, n): value for name, value in names.items()}
        lines = (line.strip() for line in _numbered(template, n).splitlines())
        return [line for line in lines if line]

    def _with_holes(self, values: Iterable[int], hole_template: str) -> list[str]:
        """Return the variables of some outputs, with an entry at each place where the call gives None."""
        variables = [f"v{n}" for n in values]
        for place in self._holes:
            variables.insert(place, _numbered(hole_template, place))
        return variables

    def unpack(self) -> Iterator[str]:
        """Name the operands that the caller passes, and the arrays of `out`."""
        passed = [n for n in range(self._arguments.operand_count) if self._feeds[n] is None]
        outs = self._with_holes(self._outs, "hole#") if self._outs else []
        if len(outs) > 1:
            yield "if type(out) not in (list, tuple): return None"
        yield f"[{_for_each('v#', passed)}] = operands"
        if outs:
            yield f"{', '.join(outs)} = out"
            for place in self._holes:
                yield f"if hole{place} is not None: return None"

    def check_numbers(self) -> Iterator[str]:
        """Supply the implicit operands, arrays among them, and check the type of each varying number."""
        for n, feed in enumerate(self._feeds):
            if feed and not feed.function:
                self._globals[f"v{n}"] = feed.value
                continue
            if feed:
                template = f"v# = derive#({_for_each('v#', feed.operands)})"
                yield from self._fill(n, template, {"derive#": feed.function})
            adapter, kind, _ = self._arguments.kinds[n]
            if not adapter:
                number_class = type(self._arguments.values[n])
                mismatch = "type(v#) is not class#"
                if number_class is int:  # The type of an integer depends on its value.
                    mismatch += " or scalar_type(v#) is not kind#"
                yield from self._fill(
                    n, f"if {mismatch}: return None", {"class#": number_class, "kind#": kind}
                )

    def launch_by_outline(self) -> Iterator[str]:
        """Launch and return if the outline is known. `hit` is a prepared call and its launch on arrays."""
        if self._outline:
            input_count = sum(n not in self._outs for n in self._arrays)
            yield f"if hit := known.get(seen := outline({input_count}, {_for_each('v#', self._arrays)})):"
            yield "    site.latest = call = hit[0]"
            yield from indented(self._allocate_results())
            yield f"    if not hit[1]({self._launch_words('v#')}): {self._return()}"

    def inspect_arrays(self) -> Iterator[str]:
        """Check the class and kind of each array, read its geometry and address, and claim each output."""
        for n, adapter in self._arrays.items():
            templates = ["if type(v#) is not class#: return None"]
            if self._form.adapters.index(adapter) == n:  # the first array of its library
                templates.append(adapter.inline_before)
            templates.append(adapter.inline)
            if n in self._outs:
                templates.append(adapter.inline_claim)
            _, kind, _ = self._arguments.kinds[n]
            names = adapter.inline_names(kind) | {"class#": type(self._arguments.values[n])}
            yield from self._fill(n, "\n".join(templates), names)

    def find_call(self) -> Iterator[str]:
        """Look the prepared call up by its geometry, or else replay a recipe for it."""
        yield f"key = family, {_for_each('shape#, strides#', self._arrays)}"
        yield "if (call := find(key)) is not None: call.used = now()"
        yield "elif (call := replay(key)) is None: return None"
        yield "if call.form is not form: return None"
        yield "site.latest = call"

    def check_spans(self) -> Iterator[str]:
        """Run the adapters' checks of the spans, shift the addresses, and decline if an output overlaps."""
        adapter_checks = []
        for n, adapter in self._arrays.items():
            adapter_checks += self._fill(n, adapter.inline_after, {})
        if self._outs or adapter_checks:
            yield f"{_for_each('(low#, high#)', range(len(self._feeds)))}, = call.spans"
            yield from adapter_checks
        if self._form.has_shifts:
            for n in self._arrays:
                yield f"w{n} -= call.shifts[{n}]"
        for out in self._outs:
            for n in self._arrays:
                if n < out:
                    overlap = f"w{n} + low{n} < w{out} + high{out} and w{out} + low{out} < w{n} + high{n}"
                    if (n, out) in self._form.in_place:
                        overlap += f" and w{n} != w{out}"
                    yield f"if {overlap}: return None"

    def choose_stream(self) -> Iterator[str]:
        """Set `stream` for an asynchronous engine. For any other it is a global."""
        engine = self._form.engine
        adapter = self._form.adapters[self._form.first_array]
        self._globals |= {"stream": self._form.host_stream, "adapter": adapter, "engine": engine}
        if engine.asynchronous and adapter is MEMORY:
            yield f"stream = engine.settled_stream(({_for_each('buffer#', self._arrays)},))"
            yield "if stream is None: return None"
        elif engine.asynchronous:
            yield "stream = engine.stream_of(adapter)"

    def remember_outline(self) -> Iterator[str]:
        """Store the outline of a call that has had a hit in the cache.

        An outline names a dtype by its address, which is sound only for those that the shortcut keeps alive.
        """
        if self._outline:
            self._globals |= {"outline": self._outline, "known": {}, "QUEUE_LENGTH": QUEUE_LENGTH}
            yield f"if call.used and seen and all([{_for_each('v#.dtype is kind#', self._arrays)}]):"
            yield "    if len(known) >= QUEUE_LENGTH: known.clear()"
            yield "    known[seen] = (direct := engine.on_arrays(call.launch)) and (call, direct)"

    def launch(self) -> Iterator[str]:
        """Raise any error that an earlier kernel has reported, allocate the results, launch and return."""
        if self._form.engine.asynchronous:
            self._globals["reports"] = self._form.engine.reports
            yield "if reports.flag[0]: reports.raise_any()"
        yield from self._allocate_results()
        yield f"call.launch(({self._launch_words('w#')}), stream)"
        yield self._return()

    def _launch_words(self, array_template: str) -> str:
        """Return the arguments of the launch, as `WordOrder.apply` would give them.

        An array is spelt by `array_template`. A constant number is encoded here, once.
        """
        words = []
        for n in range(self._results.stop):
            is_array = n in self._arrays or n in self._results
            words.append(_numbered(array_template if is_array else "v#", n))
        for n, encode in self._form.word_order.scalars:
            encoder_name = f"encode{len(words)}"
            self._globals[encoder_name] = encode
            feed = self._feeds[n]
            words.append(str(encode(feed.value)) if feed and not feed.function else f"{encoder_name}(v{n})")
        return "".join(f"{words[pick]}, " for pick in self._form.word_order.picks)

    def _allocate_results(self) -> list[str]:
        return [f"v{n}, w{n} = call.results[{index}]()" for index, n in enumerate(self._results)]

    def _return(self) -> str:
        return f"return {', '.join(self._with_holes((*self._outs, *self._results), 'None'))}"
