"""Asks eager PyTorch whether it accepts an operation and what it gives, by running it on real tensors.

The fake tensors that a graph is traced with accept types and numbers that the real kernels refuse, and give
some results other strides or another type. No table lists those, and they differ between devices and
releases.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from ..memory.adapters import torch_internals
from ..memory.errors import Unimplemented
from .traced import SYMBOLIC_NUMBERS, hint

_SMALL_EXTENT = 2  # In a shrunken tensor, this stands for any larger extent.
# The names of some arguments in ATen's schemas.
_INDICES = {"index", "indices", "target"}  # These may hold indices.
_SHAPES = {"size", "input_sizes", "normalized_shape"}  # These shrink with the tensors.
_BELOW_AN_EXTENT = {"index", "correction"}  # These must stay below an extent, so they shrink to 0.
_EAGER_ERRORS = RuntimeError, ArithmeticError, IndexError, TypeError, ValueError
NamedArguments = dict[str, Any]  # the arguments of an operation, by their names


class TensorTraits(NamedTuple):
    """The traits of a tensor are all of it but its values. They have `shape` and `stride()`, as it does."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def stride(self) -> tuple[int, ...]:
        return self.strides


def _traits(x: torch.Tensor) -> TensorTraits:
    if x.layout is not torch.strided or x.is_nested or x.device.type not in ("cpu", "cuda"):
        raise Unimplemented("no engine reads such a tensor")
    return TensorTraits(tuple(map(hint, x.shape)), tuple(map(hint, x.stride())), x.dtype, x.device)


def _shrunk(x: TensorTraits) -> TensorTraits:
    """Return the traits of a small tensor whose dimensions have the same order, gaps and repeats.

    The shape (5, 7) with the strides (1, 8) becomes (2, 2) with (1, 3).
    """
    shape = tuple(min(extent, _SMALL_EXTENT) for extent in x.shape)
    strides = {0: 0}  # the new stride for each old one
    old_dense = new_dense = 1  # the stride that the next dimension outwards would have without a gap
    for stride, extent, new_extent in sorted(zip(x.strides, x.shape, shape, strict=True)):
        if stride:
            strides.setdefault(stride, new_dense if stride == old_dense else new_dense + 1)
            old_dense = stride * extent
            new_dense = strides[stride] * max(new_extent, 1)
    return x._replace(shape=shape, strides=tuple(strides[stride] for stride in x.strides))


def _real_argument(name: str, arg: Any, small: bool) -> Any:
    """Return a real argument in place of a traced one, shrunken if `small`.

    A tensor is filled with 1, which is a valid divisor, or with 0 if it may hold indices.
    """
    if isinstance(arg, list | tuple):
        return [_real_argument(name, item, small) for item in arg]
    if isinstance(arg, torch.Tensor):
        shape, strides, dtype, device = _shrunk(_traits(arg)) if small else _traits(arg)
        last = sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
        filled = torch.full((last + 1,), 0 if name in _INDICES else 1, dtype=dtype, device=device)
        return filled.as_strided(shape, strides)
    if isinstance(arg, torch.SymFloat | torch.SymBool):
        return arg.node.pytype(1)
    if isinstance(arg, torch.SymInt):
        arg = hint(arg)
    if small and name in _SHAPES:
        return min(arg, _SMALL_EXTENT)
    return 0 if small and name in _BELOW_AN_EXTENT else arg


def _run(op: Any, arguments: NamedArguments, small: bool) -> list[TensorTraits | None]:
    """Run an operation eagerly, outside any trace. Return the traits of each result that is a tensor."""
    with (
        torch_internals.without_dispatch_modes(),
        torch_internals.without_python_dispatcher(),
        torch.no_grad(),
        torch_internals.without_autocast(),
        warnings.catch_warnings(action="ignore"),
    ):
        results = op(**{name: _real_argument(name, arg, small) for name, arg in arguments.items()})
    return [_traits(x) if isinstance(x, torch.Tensor) else None for x in pytree.tree_leaves(results)]


def _run_small_or_whole(op: Any, arguments: NamedArguments) -> list[TensorTraits | None]:
    """Run an operation on small tensors, or else on whole ones, as an argument may repeat their sizes."""
    for small in (True, False):
        try:
            return _run(op, arguments, small)
        except Unimplemented:
            raise
        except _EAGER_ERRORS as error:
            reason, _, _ = str(error).partition("\n")
    raise Unimplemented(f"PyTorch refuses it: {reason}")


def _extremes(number: Any) -> list[Any]:
    """Return the values of a number that comes at run time which PyTorch is likeliest to refuse."""
    if isinstance(number, torch.SymBool):
        return []
    largest = 1e300 if isinstance(number, torch.SymFloat) else 1 << 62
    return [largest] if statically_known_true(number >= 0) else [largest, -largest]


def _run_time_numbers(op: Any, arguments: NamedArguments) -> list[str]:
    """Return the names of the arguments that come at run time, and are numbers to compute with."""
    if op.overloadpacket is torch.ops.aten.arange:  # Its numbers are sizes.
        return []
    parameters = torch_internals.schema_of(op).arguments
    numbers = [parameter.name for parameter in parameters if "number" in str(parameter.type)]
    return [name for name in numbers if isinstance(arguments.get(name), SYMBOLIC_NUMBERS)]


def arguments_by_name(op: Any, args: Sequence[Any], kwargs: NamedArguments) -> NamedArguments:
    """Return the arguments of a call of an ATen overload, each under its name in the schema."""
    names = [parameter.name for parameter in torch_internals.schema_of(op).arguments]
    return dict(zip(names, args, strict=False)) | kwargs


def eager_results(op: Any, arguments: NamedArguments) -> list[TensorTraits | None]:
    """Return what eager PyTorch gives for traced arguments, though perhaps with smaller extents.

    Raise `Unimplemented` if the operation must stay with PyTorch. That is so if PyTorch refuses it, or
    would refuse some value of a number that comes at run time.
    """
    tensors = [_traits(x) for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    if arguments.keys() & _INDICES and any(0 in x.shape for x in tensors):
        raise Unimplemented("it looks up in an empty tensor")  # On a GPU a bad index would end the process.
    results = _run_small_or_whole(op, arguments)
    for name in _run_time_numbers(op, arguments):
        for extreme in _extremes(arguments[name]):
            try:
                _run(op, arguments | {name: extreme}, small=True)
            except _EAGER_ERRORS:
                raise Unimplemented(f"PyTorch checks its {name}, which changes from call to call") from None
    return results
