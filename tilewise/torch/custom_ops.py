"""The custom operations as which PyTorch's tracers record a call of one of our functions.

`tilewise::call` returns new tensors, and `tilewise::call_into` writes to `out=`. `tilewise::call_python` is
the same as the first, but keeps out of CUDA graphs. Each names its call by a key (`recorded_calls.py`), and
the backward pass of a call is another call.

A schema has no list of mixed types, so operands are **packed**: sorted into lists by type, with a string that
has a letter for the kind of each. The operands `(x, 0.5, 3, y)` become the kinds "tfit", the tensors
`[x, y]`, the integers `[3]` and the floats `[0.5]`.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..memory.adapters import torch_internals
from ..memory.desc import is_strided
from ..memory.errors import Error, InvalidArguments, Unimplemented
from .recorded_calls import GradientCall, RecordedCall, ResultPresence, look_up, with_absent_results
from .symbols import SymbolTable, infer_on_symbols
from .traced import SYMBOLIC_NUMBERS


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


def _run(
    key: str, kinds: str, tensors: Any, integers: Any, floats: Any, outs: Any = None
) -> list[torch.Tensor]:
    """Run a call on real tensors, and return those of its results that are not None, and then any ticket."""
    call = look_up(key)
    returned = call.run(_unpacked(kinds, tensors, integers, floats), outs)
    returned, *ticket = returned if call.has_ticket else (returned,)
    if isinstance(returned, tuple | list):
        call.presence = tuple(result is not None for result in returned)
        results = [result for result in returned if result is not None]
    else:
        call.presence = None
        results = [returned]
    if not all(isinstance(result, torch.Tensor) for result in results):
        raise Unimplemented("PyTorch cannot record a result that is packed or blocked")
    return results + ticket


def _describe_results(call: RecordedCall, operands: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Return each result's shape, strides and type, which may depend on PyTorch's symbolic sizes."""

    def infer(table: SymbolTable) -> list[tuple[Any, ...]]:
        descs = call.describe(operands, table)
        if not all(map(is_strided, descs)):
            raise Unimplemented("PyTorch cannot record a result that is packed or blocked")
        return [(desc.shape, desc.strides, desc.dtype.long_name) for desc in descs]

    return infer_on_symbols(infer)


def needs_gradients(operands: Sequence[Any]) -> bool:
    """Return whether autograd records a call on these operands."""
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in operands)


def _refuse_gradients(tensors: Sequence[Any]) -> None:
    """Refuse tensors that need gradients. A graph that holds our operation may be run or traced on such."""
    if needs_gradients(tensors):
        raise InvalidArguments("a tensor needs a gradient, which a call that writes an array does not record")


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
    # A function may have captured real tensors.
    with _breaking_the_graph(), torch_internals.without_dispatch_modes():
        call = look_up(key)
        described = _describe_results(call, _unpacked(kinds, tensors, integers, floats))
    results = [
        tensors[0].new_empty_strided(shape, strides, dtype=getattr(torch, dtype))
        for shape, strides, dtype in described
    ]
    if call.has_ticket:
        results.append(tensors[0].new_empty((), dtype=torch.int64, device="cpu"))
    return results


def _run_into(
    key: str, kinds: str, tensors: Any, integers: Any, floats: Any, presence: Any, outs: Any
) -> None:
    _refuse_gradients([*tensors, *outs])
    _run(key, kinds, tensors, integers, floats, with_absent_results(outs, tuple(presence) or None))


def _fake_into(
    key: str, kinds: str, tensors: Any, integers: Any, floats: Any, presence: Any, outs: Any
) -> None:
    _refuse_gradients([*tensors, *outs])
    with _breaking_the_graph(), torch_internals.without_dispatch_modes():
        look_up(key).check_writing(_unpacked(kinds, tensors, integers, floats))


def _save_operands(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    """Keep what the backward pass of a call needs. PyTorch chooses the names of these parameters."""
    key, kinds, tensors, integers, floats = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, *(output[-1:] if look_up(key).has_ticket else ()))
    ctx.call = key, kinds, integers, floats


def _backward(context: Any, diff_dsts: Sequence[Any]) -> tuple[Any, ...]:
    """Return the gradient of each argument of the operation, by one more call."""
    key, kinds, integers, floats = context.call
    call, is_wanted = look_up(key), context.needs_input_grad[2]
    if call.has_ticket:
        kinds, diff_dsts = kinds + "t", diff_dsts[:-1]
    gradients: list[Any] = [None] * len(is_wanted)
    if given := [diff_dst for diff_dst in diff_dsts if diff_dst is not None]:
        positions = [position for position, kind in enumerate(kinds) if kind == "t"]
        wanted = [position for position, wants in zip(positions, is_wanted, strict=False) if wants]
        backward_key = GradientCall.key_of(key, wanted, [x is not None for x in diff_dsts])
        operation = torch.ops.tilewise.call_python if call.needs_python else torch.ops.tilewise.call
        tensors = [*context.saved_tensors, *given]
        found = iter(operation(backward_key, kinds + "t" * len(given), tensors, integers, floats))
        gradients = [next(found) if wants else None for wants in is_wanted]
    # PyTorch takes an empty list for one of tensors, which must get a list of gradients.
    return None, None, gradients, None if integers else [], None


# Saved programs hold these names. `reals` are the floats, and `form` is the presence of each of `out`.
_ARGUMENTS = "str key, str kinds, Tensor[] tensors, SymInt[] integers, Scalar[]? reals"
for _name, _tags in ("tilewise::call", ()), ("tilewise::call_python", (torch.Tag.cudagraph_unsafe,)):
    torch.library.define(
        _name, f"({_ARGUMENTS}) -> Tensor[]", tags=(torch.Tag.needs_fixed_stride_order, *_tags)
    )
    torch.library.impl(_name, "default", _run)
    torch.library.register_fake(_name, _fake)
    torch.library.register_autograd(_name, _backward, setup_context=_save_operands)
torch.library.define("tilewise::call_into", f"({_ARGUMENTS}, bool[] form, Tensor(a!)[] outs) -> ()")
torch.library.impl("tilewise::call_into", "default", _run_into)
torch.library.register_fake("tilewise::call_into", _fake_into)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _latest_presence(key: str) -> ResultPresence:
    """Return which results a call has just given. Dynamo runs this, and takes the answer as a constant."""
    return look_up(key).presence


def can_hold(operands: Sequence[Any], out: Any) -> bool:
    """Return whether a call has only tensors and numbers, some tensor, and no gradient if it has `out`."""
    outs = out if isinstance(out, (list, tuple)) else [out]
    targets = [target for target in outs if target is not None]
    arrays = [operand for operand in operands if not isinstance(operand, (int, float, *SYMBOLIC_NUMBERS))]
    if not (arrays or targets) or not all(isinstance(array, torch.Tensor) for array in (*arrays, *targets)):
        return False
    return out is None or not needs_gradients([*arrays, *targets])


def call_as_custom_op(key: str, operands: Sequence[Any], out: Any, has_ticket: bool = False) -> Any:
    """Do a call as a custom operation, which the tracer that is at work records, and return its result.

    Dynamo traces this function and those that it calls, and other tracers run them. They give `isinstance`
    tuples, since the Dynamo of PyTorch 2.9 cannot trace a union of types.
    """
    if out is None:
        operation = torch.ops.tilewise.call_python if has_ticket else torch.ops.tilewise.call
        return with_absent_results(operation(key, *_packed(operands)), _latest_presence(key))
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
