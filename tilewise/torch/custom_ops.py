"""The two custom operations as which PyTorch's tracers record a call of ours.

An operation names its call by a key, which holds only in the process that recorded it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..memory.adapters import torch_internals
from ..memory.desc import MemoryDesc, is_strided
from ..memory.errors import Error, InvalidArguments, Unimplemented
from ..primitives.graph.node import Spec
from ..primitives.graph.promotion import scalar_type
from .sizes import hint
from .symbols import on_symbols

_NUMBERS = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
ResultPresence = tuple[bool, ...] | None  # which of a tuple of results are not None; None for a lone result


class Description(NamedTuple):
    results: Callable[[Sequence[Spec]], Sequence[MemoryDesc]]
    form: ResultPresence
    any_shape: bool  # whether it holds for operands of other shapes


class RecordedCall:
    """A function of operands and `out`, and how to tell what it gives without running it."""

    form: ResultPresence = None  # of its latest results

    def __init__(self, run: Callable[[Any, Any], Any], describe: Callable[[Any], Description]) -> None:
        self.run, self.describe = run, describe


_calls: dict[str, RecordedCall] = {}


def register(key: str, call: RecordedCall) -> str:
    _calls[key] = call
    return key


def _kind(operand: Any) -> str:
    """Return the letter of a tensor, a real, a bool, an integer, or one that only u64 holds."""
    if isinstance(operand, torch.Tensor):
        return "t"
    if isinstance(operand, (float, torch.SymFloat)):
        return "f"
    if isinstance(operand, (bool, torch.SymBool)):
        return "b"
    return "u" if statically_known_true(operand >= 1 << 63) else "i"


def _packed(operands: Sequence[Any]) -> tuple[str, list[Any], list[Any], list[Any] | None]:
    """Sort the operands by type, as `torch.export.save` takes no list of mixed scalars, nor an empty one."""
    kinds, tensors, integers, reals = "", [], [], []
    for operand in operands:
        kind = _kind(operand)
        kinds += kind
        if kind == "t":
            tensors.append(operand)
        elif kind == "f":
            reals.append(operand)
        elif kind == "b":
            integers.append(1 if operand else 0)
        else:
            integers.append(operand - (1 << 64) if kind == "u" else operand)
    return kinds, tensors, integers, reals or None


def _unpacked(kinds: str, tensors: Sequence[Any], integers: Sequence[Any], reals: Any) -> list[Any]:
    remaining = iter(integers)
    sources = {"t": iter(tensors), "f": iter(reals or ()), "i": remaining}
    if integers:
        sources |= {"b": map(bool, remaining), "u": (number + (1 << 64) for number in remaining)}
    return [next(sources[kind]) for kind in kinds]


def _call(key: str) -> RecordedCall:
    if key not in _calls:
        raise InvalidArguments(f"{key} was recorded in another process; trace the program again in this one")
    return _calls[key]


def _run(
    key: str, kinds: str, tensors: Any, integers: Any, reals: Any, outs: Any = None
) -> list[torch.Tensor]:
    call = _call(key)
    found = call.run(_unpacked(kinds, tensors, integers, reals), outs)  # it refuses what needs a gradient
    call.form = tuple(each is not None for each in found) if isinstance(found, tuple | list) else None
    results = [found] if call.form is None else [each for each in found if each is not None]
    if not all(isinstance(each, torch.Tensor) for each in results):
        raise Unimplemented("PyTorch cannot record a result that is packed or blocked")
    return results


def _described(key: str, operands: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return each result's shape, strides and type, which may depend on PyTorch's symbolic sizes."""
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    call, symbolic = _call(key), [tuple(sizes) for each in tensors for sizes in (each.shape, each.stride())]

    def specs(geometry: Sequence[Any]) -> list[Spec]:
        parts = zip(tensors, geometry[::2], geometry[1::2], strict=True)
        descs = (MemoryDesc(shape, each.dtype, strides=strides) for each, shape, strides in parts)
        return [
            next(descs) if isinstance(each, torch.Tensor) else scalar_type(_NUMBERS.get(type(each), each))
            for each in operands
        ]

    def results(geometry: Sequence[Any]) -> list[tuple[Any, ...]]:
        descs = description.results(specs(geometry))
        if not all(map(is_strided, descs)):
            raise Unimplemented("PyTorch cannot record a result that is packed or blocked")
        return [(desc.shape, desc.strides, desc.dtype.long_name) for desc in descs]

    traced = [tuple(map(hint, sizes)) for sizes in symbolic]
    with torch_internals.without_dispatch_modes():  # a function may have captured real tensors
        description = call.describe(specs(traced))
    call.form = description.form
    if description.any_shape:
        return on_symbols(results, symbolic)
    return results([tuple(map(int, sizes)) for sizes in symbolic])


def _needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _refuse_gradients(key: str, tensors: Sequence[Any]) -> None:
    """A graph that holds our operation may be traced again, on tensors that now need gradients."""
    if _needs_gradient(tensors):
        raise InvalidArguments(f"{key}: a tensor needs a gradient, which Tilewise would not record")


def _fake(key: str, kinds: str, tensors: Any, integers: Any, reals: Any) -> list[torch.Tensor]:
    try:
        _refuse_gradients(key, tensors)
        described = _described(key, _unpacked(kinds, tensors, integers, reals))
    except Error as error:
        if torch.compiler.is_compiling():  # Dynamo then leaves the call to run, or to raise, by itself
            raise Unimplemented(str(error)) from error
        raise
    return [tensors[0].new_empty_strided(*sizes, dtype=getattr(torch, name)) for *sizes, name in described]


def _run_into(key: str, kinds: str, tensors: Any, integers: Any, reals: Any, form: Any, outs: Any) -> None:
    _run(key, kinds, tensors, integers, reals, _formed(outs, tuple(form) or None))


def _fake_into(key: str, kinds: str, tensors: Any, integers: Any, reals: Any, form: Any, outs: Any) -> None:
    _refuse_gradients(key, [*tensors, *outs])


def _formed(results: Sequence[Any], form: ResultPresence) -> Any:
    remaining = iter(results)
    return results[0] if form is None else tuple([next(remaining) if there else None for there in form])


_ARGUMENTS = "str key, str kinds, Tensor[] tensors, SymInt[] integers, Scalar[]? reals"
torch.library.define("tilewise::call", f"({_ARGUMENTS}) -> Tensor[]", tags=torch.Tag.needs_fixed_stride_order)
torch.library.define("tilewise::call_into", f"({_ARGUMENTS}, bool[] form, Tensor(a!)[] outs) -> ()")
torch.library.impl("tilewise::call", "default", _run)
torch.library.impl("tilewise::call_into", "default", _run_into)
torch.library.register_fake("tilewise::call", _fake)
torch.library.register_fake("tilewise::call_into", _fake_into)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _form(key: str) -> ResultPresence:
    return _calls[key].form


def can_record(operands: Sequence[Any], out: Any) -> bool:
    outs = [each for each in (out if isinstance(out, (list, tuple)) else [out]) if each is not None]
    tensors = [each for each in operands if not isinstance(each, (int, float, *_NUMBERS))]
    if not tensors or not all(isinstance(each, torch.Tensor) for each in (*tensors, *outs)):
        return False
    return not _needs_gradient([*tensors, *outs])


def recorded(key: str, operands: Sequence[Any], out: Any) -> Any:
    """Dynamo traces this, and other tracers run it. That of PyTorch 2.9 cannot trace a union of types."""
    if out is None:
        return _formed(torch.ops.tilewise.call(key, *_packed(operands)), _form(key))
    several = isinstance(out, (list, tuple))
    form = [each is not None for each in out] if several else []
    outs = [each for each in out if each is not None] if several else [out]
    torch.ops.tilewise.call_into(key, *_packed(operands), form, outs)
    return tuple(out) if several else out


def hide_from_dynamo(codes: Sequence[Any]) -> None:
    """When a call breaks the graph, Dynamo would otherwise go on to compile all the code that it runs."""
    for code in codes:
        torch_internals.set_code_exec_strategy(
            code,
            torch_internals.FrameExecStrategy(
                torch_internals.FrameAction.SKIP, torch_internals.FrameAction.SKIP
            ),
        )
