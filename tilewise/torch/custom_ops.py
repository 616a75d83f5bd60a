"""The two custom operations as which PyTorch's tracers record a call of one of our functions.

`tilewise::call` returns new tensors, and `tilewise::call_into` writes to `out=`. Each names its call by a
**key**, which holds only in the process that recorded it. A schema has no list of mixed types, so operands
are **packed**: sorted into lists by type, with a string that has a letter for the kind of each. The operands
`(x, 0.5, 3, y)` become the kinds "tfit", the tensors `[x, y]`, the integers `[3]` and the floats `[0.5]`.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..memory.adapters import torch_internals
from ..memory.desc import MemoryDesc, is_strided
from ..memory.errors import Error, InvalidArguments, Unimplemented
from ..primitives.graph.node import InputSpec
from ..primitives.graph.promotion import scalar_type
from .symbols import infer_on_symbols
from .traced import hint

_SAMPLE_NUMBERS = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}  # one of each symbolic type
ResultPresence = tuple[bool, ...] | None  # which of a tuple of results are not None; None for a lone result


class CallDescription(NamedTuple):
    """A description tells what a call gives, without running it."""

    results: Callable[
        [Sequence[InputSpec]], Sequence[MemoryDesc]
    ]  # gives their descriptors from the operands'
    presence: ResultPresence
    any_shape: bool  # whether it holds for operands of other shapes


class RecordedCall:
    """A recorded call is a function `run(operands, out)`, and `describe(specs)` for its description.

    `check(specs)`, if there is one, raises an error if the call must not be recorded.
    """

    presence: ResultPresence = None  # of its latest results

    def __init__(
        self,
        run: Callable[[Any, Any], Any],
        describe: Callable[[Any], CallDescription],
        check: Callable[[Any], None] | None,
    ) -> None:
        self.run = run
        self.check = check
        self.describe = describe


_calls: dict[str, RecordedCall] = {}


def register(key: str, call: RecordedCall) -> str:
    """Make a call known to the custom operations under a key, and return the key."""
    _calls[key] = call
    return key


def _kind(operand: Any) -> str:
    """Return "t" for a tensor, "f" a float, "b" a bool, "i" an integer, and "u" one that only u64 holds."""
    if isinstance(operand, torch.Tensor):
        return "t"
    if isinstance(operand, (float, torch.SymFloat)):
        return "f"
    if isinstance(operand, (bool, torch.SymBool)):
        return "b"
    return "u" if statically_known_true(operand >= 1 << 63) else "i"


def _packed(operands: Sequence[Any]) -> tuple[str, list[Any], list[Any], list[Any] | None]:
    """Return the kinds, the tensors, the integers and the floats among some operands.

    Bools and u64s travel as signed integers. `torch.export.save` takes no list of mixed scalars, nor an empty
    list of scalars, so None stands for no floats.
    """
    kinds = ""
    tensors, integers, floats = [], [], []
    for operand in operands:
        kind = _kind(operand)
        kinds += kind
        if kind == "t":
            tensors.append(operand)
        elif kind == "f":
            floats.append(operand)
        elif kind == "b":
            integers.append(1 if operand else 0)
        else:
            integers.append(operand - (1 << 64) if kind == "u" else operand)
    return kinds, tensors, integers, floats or None


def _unpacked(kinds: str, tensors: Sequence[Any], integers: Sequence[Any], floats: Any) -> list[Any]:
    """Return the operands that `_packed` was given."""
    remaining = iter(integers)  # The kinds "i", "b" and "u" all draw from this.
    sources = {"t": iter(tensors), "f": iter(floats or ()), "i": remaining}
    if integers:
        sources |= {"b": map(bool, remaining), "u": (number + (1 << 64) for number in remaining)}
    return [next(sources[kind]) for kind in kinds]


def _look_up(key: str) -> RecordedCall:
    if key not in _calls:
        raise InvalidArguments(f"{key} was recorded in another process; trace the program again in this one")
    return _calls[key]


def _run(
    key: str, kinds: str, tensors: Any, integers: Any, floats: Any, outs: Any = None
) -> list[torch.Tensor]:
    """Run a call on real tensors, and return those of its results that are not None."""
    call = _look_up(key)
    operands = _unpacked(kinds, tensors, integers, floats)
    _check_once(call, operands)
    _refuse_gradients(key, tensors)
    returned = call.run(operands, outs)
    if isinstance(returned, tuple | list):
        call.presence = tuple(result is not None for result in returned)
        results = [result for result in returned if result is not None]
    else:
        call.presence = None
        results = [returned]
    if not all(isinstance(result, torch.Tensor) for result in results):
        raise Unimplemented("PyTorch cannot record a result that is packed or blocked")
    return results


def _specs(operands: Sequence[Any], geometry: Sequence[Sequence[int]]) -> list[InputSpec]:
    """Return the spec of each operand, with the tensors' shapes and strides taken from `geometry`."""
    specs: list[InputSpec] = []
    remaining = iter(geometry)
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            shape, strides = next(remaining), next(remaining)
            specs.append(MemoryDesc(shape, operand.dtype, strides=strides))
        else:
            specs.append(scalar_type(_SAMPLE_NUMBERS.get(type(operand), operand)))
    return specs


def _check_once(call: RecordedCall, operands: Sequence[Any]) -> None:
    """Run a call's check, unless it has passed since the call was registered."""
    if call.check is not None:
        tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
        geometry = [tuple(map(hint, sizes)) for x in tensors for sizes in (x.shape, x.stride())]
        with torch_internals.without_dispatch_modes():  # A function may have captured real tensors.
            call.check(_specs(operands, geometry))
        call.check = None


def _describe_results(key: str, operands: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return each result's shape, strides and type, which may depend on PyTorch's symbolic sizes."""
    call = _look_up(key)
    symbolic: list[tuple[Any, ...]] = []  # the shape and then the strides of each tensor
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            symbolic += tuple(operand.shape), tuple(operand.stride())
    hinted = [tuple(map(hint, sizes)) for sizes in symbolic]
    with torch_internals.without_dispatch_modes():  # A function may have captured real tensors.
        description = call.describe(_specs(operands, hinted))
    call.presence = description.presence

    def infer(geometry: Sequence[Any]) -> list[tuple[Any, ...]]:
        descs = description.results(_specs(operands, geometry))
        if not all(map(is_strided, descs)):
            raise Unimplemented("PyTorch cannot record a result that is packed or blocked")
        return [(desc.shape, desc.strides, desc.dtype.long_name) for desc in descs]

    if description.any_shape:
        return infer_on_symbols(infer, symbolic)
    return infer([tuple(map(int, sizes)) for sizes in symbolic])  # `int` makes PyTorch guard the exact sizes.


def _needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _refuse_gradients(key: str, tensors: Sequence[Any]) -> None:
    """Refuse tensors that need gradients. A graph that holds our operation may be traced again on such."""
    if _needs_gradient(tensors):
        raise InvalidArguments(f"{key}: a tensor needs a gradient, which Tilewise would not record")


@contextlib.contextmanager
def _breaking_the_graph() -> Iterator[None]:
    """Turn an error into one on which Dynamo leaves the call to run, or to raise, by itself."""
    try:
        yield
    except Error as error:
        if torch.compiler.is_compiling():
            raise Unimplemented(str(error)) from error
        raise


def _fake(key: str, kinds: str, tensors: Any, integers: Any, floats: Any) -> list[torch.Tensor]:
    """Return fake tensors like the results of a call, for a tracer."""
    operands = _unpacked(kinds, tensors, integers, floats)
    with _breaking_the_graph():
        _refuse_gradients(key, tensors)
        _check_once(_look_up(key), operands)
        described = _describe_results(key, operands)
    return [
        tensors[0].new_empty_strided(shape, strides, dtype=getattr(torch, dtype))
        for shape, strides, dtype in described
    ]


def _run_into(
    key: str, kinds: str, tensors: Any, integers: Any, floats: Any, presence: Any, outs: Any
) -> None:
    _run(key, kinds, tensors, integers, floats, _with_absent_results(outs, tuple(presence) or None))


def _fake_into(
    key: str, kinds: str, tensors: Any, integers: Any, floats: Any, presence: Any, outs: Any
) -> None:
    _refuse_gradients(key, [*tensors, *outs])
    with _breaking_the_graph():
        _check_once(_look_up(key), _unpacked(kinds, tensors, integers, floats))


def _with_absent_results(results: Sequence[Any], presence: ResultPresence) -> Any:
    """Return tensors as the function does: one by itself, or a tuple with None for each absent result."""
    if presence is None:
        return results[0]
    remaining = iter(results)
    return tuple([next(remaining) if is_present else None for is_present in presence])


# Saved programs hold these names. `reals` are the floats, and `form` is the presence of each of `out`.
_ARGUMENTS = "str key, str kinds, Tensor[] tensors, SymInt[] integers, Scalar[]? reals"
torch.library.define("tilewise::call", f"({_ARGUMENTS}) -> Tensor[]", tags=torch.Tag.needs_fixed_stride_order)
torch.library.define("tilewise::call_into", f"({_ARGUMENTS}, bool[] form, Tensor(a!)[] outs) -> ()")
torch.library.impl("tilewise::call", "default", _run)
torch.library.impl("tilewise::call_into", "default", _run_into)
torch.library.register_fake("tilewise::call", _fake)
torch.library.register_fake("tilewise::call_into", _fake_into)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _latest_presence(key: str) -> ResultPresence:
    """Return which results a call has just given. Dynamo runs this, and takes the answer as a constant."""
    return _calls[key].presence


def can_record(operands: Sequence[Any], out: Any) -> bool:
    """Return whether a call has only tensors and numbers, some tensor, and none that needs a gradient."""
    outs = out if isinstance(out, (list, tuple)) else [out]
    targets = [target for target in outs if target is not None]
    arrays = [operand for operand in operands if not isinstance(operand, (int, float, *_SAMPLE_NUMBERS))]
    if not (arrays or targets) or not all(isinstance(array, torch.Tensor) for array in (*arrays, *targets)):
        return False
    return not _needs_gradient([*arrays, *targets])


def call_as_custom_op(key: str, operands: Sequence[Any], out: Any) -> Any:
    """Do a call as a custom operation, which the tracer that is at work records, and return its result.

    Dynamo traces this function and those that it calls, and other tracers run them. They give `isinstance`
    tuples, since the Dynamo of PyTorch 2.9 cannot trace a union of types.
    """
    if out is None:
        return _with_absent_results(torch.ops.tilewise.call(key, *_packed(operands)), _latest_presence(key))
    if not isinstance(out, (list, tuple)):
        torch.ops.tilewise.call_into(key, *_packed(operands), [], [out])
        return out
    presence = [target is not None for target in out]
    targets = [target for target in out if target is not None]
    torch.ops.tilewise.call_into(key, *_packed(operands), presence, targets)
    return tuple(out)


def hide_from_dynamo(codes: Sequence[types.CodeType]) -> None:
    """Make Dynamo skip some functions, and all that they call.

    When a call of ours breaks the graph, Dynamo would otherwise go on to compile all the code that it runs.
    """
    skip = torch_internals.FrameAction.SKIP
    for code in codes:
        torch_internals.set_code_exec_strategy(code, torch_internals.FrameExecStrategy(skip, skip))
