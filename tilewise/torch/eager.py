"""Asks eager PyTorch what it makes of an operation, by running it once on real tensors.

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
from .sizes import hint

_SMALL = 2  # the extent that stands for any larger one
_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
# The names of the arguments that may hold indices, that hold a shape, and that must stay below an extent.
_INDICES = {"index", "indices", "target"}
_SHAPES = {"size", "input_sizes", "normalized_shape"}
_BELOW_AN_EXTENT = {"index", "correction"}
_REFUSALS = RuntimeError, ArithmeticError, IndexError, TypeError, ValueError
Named = dict[str, Any]  # the arguments of an operation, by their names


class Traits(NamedTuple):
    """All of a real tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def stride(self) -> tuple[int, ...]:
        return self.strides


def _traits(x: torch.Tensor) -> Traits:
    if x.layout is not torch.strided or x.is_nested or x.device.type not in ("cpu", "cuda"):
        raise Unimplemented("no engine reads such a tensor")
    return Traits(tuple(map(hint, x.shape)), tuple(map(hint, x.stride())), x.dtype, x.device)


def _shrunk(x: Traits) -> Traits:
    """Return a small tensor whose dimensions have the same order, gaps and repeats.

    The shape (5, 7) with the strides (1, 8) becomes (2, 2) with (1, 3).
    """
    shape = tuple(min(extent, _SMALL) for extent in x.shape)
    strides = {0: 0}  # the new stride for each old one
    old_end = new_end = 1
    for stride, extent, small in sorted(zip(x.strides, x.shape, shape, strict=True)):
        if stride:
            strides.setdefault(stride, new_end if stride == old_end else new_end + 1)
            old_end, new_end = stride * extent, strides[stride] * max(small, 1)
    return x._replace(shape=shape, strides=tuple(strides[stride] for stride in x.strides))


def _real(name: str, arg: Any, small: bool) -> Any:
    """Return a real argument for a traced one. A tensor holds 1, a valid divisor, or else the index 0."""
    if isinstance(arg, list | tuple):
        return [_real(name, item, small) for item in arg]
    if isinstance(arg, torch.Tensor):
        shape, strides, dtype, device = _shrunk(_traits(arg)) if small else _traits(arg)
        last = sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
        filled = torch.full((last + 1,), int(name not in _INDICES), dtype=dtype, device=device)
        return filled.as_strided(shape, strides)
    if isinstance(arg, torch.SymFloat | torch.SymBool):
        return arg.node.pytype(1)
    if isinstance(arg, torch.SymInt):
        arg = hint(arg)
    if small and name in _SHAPES:
        return min(arg, _SMALL)
    return 0 if small and name in _BELOW_AN_EXTENT else arg


def _run(op: Any, named: Named, small: bool) -> list[Traits | None]:
    with (
        torch_internals.without_dispatch_modes(),
        torch_internals.without_python_dispatcher(),
        torch.no_grad(),
        torch_internals.without_autocast(),
        warnings.catch_warnings(action="ignore"),
    ):
        results = op(**{name: _real(name, arg, small) for name, arg in named.items()})
    return [_traits(x) if isinstance(x, torch.Tensor) else None for x in pytree.tree_leaves(results)]


def _tried(op: Any, named: Named) -> list[Traits | None]:
    """Run it on small tensors, and if that fails on whole ones, as an argument may repeat their sizes."""
    for small in (True, False):
        try:
            return _run(op, named, small)
        except Unimplemented:
            raise
        except _REFUSALS as error:
            reason, _, _ = str(error).partition("\n")
    raise Unimplemented(f"PyTorch refuses it: {reason}")


def _extremes(number: Any) -> list[Any]:
    """Return the values of a number that comes at run time which PyTorch is likeliest to refuse."""
    if isinstance(number, torch.SymBool):
        return []
    largest = 1e300 if isinstance(number, torch.SymFloat) else 1 << 62
    return [largest] if statically_known_true(number >= 0) else [largest, -largest]


def _changing_numbers(op: Any, named: Named) -> list[str]:
    """Return the names of the arguments that come at run time, and are numbers to compute with."""
    if op.overloadpacket is torch.ops.aten.arange:  # its numbers are sizes
        return []
    numbers = [
        argument.name
        for argument in torch_internals.schema_of(op).arguments
        if "number" in str(argument.type)
    ]
    return [name for name in numbers if isinstance(named.get(name), _SYMBOLS)]


def by_name(op: Any, args: Sequence[Any], kwargs: Named) -> Named:
    return (
        dict(zip((argument.name for argument in torch_internals.schema_of(op).arguments), args, strict=False))
        | kwargs
    )


def eager_results(op: Any, named: Named) -> list[Traits | None]:
    """Return what eager PyTorch gives for traced arguments, though perhaps with smaller extents.

    It raises `Unimplemented` if the operation must stay with PyTorch. That is so if PyTorch refuses it, or
    would refuse some value of a number that comes at run time.
    """
    tensors = [_traits(x) for x in pytree.tree_leaves(named) if isinstance(x, torch.Tensor)]
    if named.keys() & _INDICES and any(0 in x.shape for x in tensors):
        raise Unimplemented("it looks up in an empty tensor")  # on a GPU a bad index would end the process
    results = _tried(op, named)
    for name in _changing_numbers(op, named):
        for extreme in _extremes(named[name]):
            try:
                _run(op, named | {name: extreme}, small=True)
            except _REFUSALS:
                raise Unimplemented(f"PyTorch checks its {name}, which changes from call to call") from None
    return results
