"""PyTorch, eager and compiled. One spelling serves both: without `out` and `scratch` it allocates."""

from collections.abc import Callable
from functools import partial

import torch

from ..harness.data import Array, view
from ..harness.devices import device
from ..workloads.table import GROUP, STEP, SUM_SCALES, Row, Tensor
from . import Job, Setup, pytorch_reductions

TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8_e4m3": torch.float8_e4m3fn,
    "s8": torch.int8,
    "u8": torch.uint8,
    "s4": torch.uint8,
    "s64": torch.int64,
    "f4_e2m1": torch.uint8,
    "e8m0": torch.float8_e8m0fnu,
}
aten = torch.ops.aten
ACTIVATIONS = {"relu": aten.relu, "gelu_erf": aten.gelu, "tanh": aten.tanh, "swish": aten.silu}


def typed(raw: Array, tensor: Tensor) -> torch.Tensor:
    return view(torch.as_tensor(raw), tensor, TYPES[tensor.dtype])


def stored_bytes(result: torch.Tensor) -> torch.Tensor:
    return result.as_strided((result.numel(),), (1,)).view(torch.uint8)


def first(results: Array) -> torch.Tensor:
    return results[0] if isinstance(results, tuple) else results


def spell(row: Row, out: Array = None, scratch: Array = None) -> Callable[..., torch.Tensor]:
    """`scratch` is an f32 tensor of the result's shape, for steps that cannot be done in `out`."""
    if row.op in pytorch_reductions.SPELLINGS:
        return partial(pytorch_reductions.SPELLINGS[row.op], row, out)
    dtype, (split, order) = TYPES[row.dst.dtype], row.dst.storage
    target = out.permute(order) if out is not None and row.dst.strided else out

    def store(x: Array) -> Array:
        x = x.reshape(split).permute(order)
        if target is None:
            return x.to(dtype, memory_format=torch.contiguous_format, copy=True)
        return target.copy_(x)

    def activate(name: str, x: Array) -> Array:
        if out is None:
            return ACTIVATIONS[name](x)
        # relu.out allocates, then copies.
        return torch.clamp_min(x, 0, out=out) if name == "relu" else ACTIVATIONS[name].out(x, out=out)

    def scratch_like(x: Array) -> Array:
        return None if scratch is None else scratch.view(x.shape)

    def reorder(x: Array) -> Array:
        return store(torch.round(x, out=scratch).clamp_(-128, 127) if dtype == torch.int8 else x)

    def scaled_sum(*terms: Array) -> Array:
        total = torch.mul(terms[0], SUM_SCALES[0], out=out)
        for i in range(1, len(terms)):
            total.add_(terms[i], alpha=SUM_SCALES[i])
        return total

    def quantize_channels(x: Array, scale: Array) -> Array:
        return store(torch.div(x, scale[:, None, None], out=scratch).round_().clamp_(-128, 127))

    def quantize_groups(x: Array, scale: Array) -> Array:
        x = x.view(-1, GROUP)
        steps = torch.div(x, scale.view(-1, 1), out=scratch_like(x)).round_().clamp_(-8, 7)
        pairs = steps.to(torch.int8).view(torch.uint8).view(-1, 2)
        return torch.bitwise_or(pairs[:, 0] & 15, pairs[:, 1] << 4, out=out)

    def dequantize_blocks(x: Array, scale: Array) -> Array:
        x = x.float() if scratch is None else scratch.copy_(x)
        return store(x.view(scale.shape[0], GROUP, -1, GROUP).mul_(scale[:, None, :, None]))

    def normalise(pixels: Array, mean: Array, std: Array) -> Array:
        x = pixels.flip(1)
        x = (
            x.to(torch.float32, memory_format=torch.contiguous_format)
            if scratch is None
            else scratch.copy_(x)
        )
        return store(x.sub_(mean).div_(std))

    def residual(x: Array, scale: Array, shift: Array, skip: Array) -> Array:
        x = torch.addcmul(skip, x, scale, out=scratch).add_(shift)
        return store(x.div_(STEP).round_().clamp_(0, 127))

    return {
        "reorder": reorder,
        "concat": lambda *parts: torch.cat(parts, 1, out=out),
        "sum": scaled_sum,
        "add": lambda a, b: torch.add(a, b, out=out),
        "quantize_channels": quantize_channels,
        "quantize_groups": quantize_groups,
        "dequantize_blocks": dequantize_blocks,
        "normalise": normalise,
        "swiglu": lambda a, b: activate("swish", a).mul_(b),
        "residual": residual,
    }.get(row.op, lambda x, name=row.op: activate(name, x))


def start(setup: Setup) -> str:
    torch.set_num_threads(setup.threads)
    return str(torch.__version__)


def prepare(row: Row, srcs: list[Array], dst: Array, setup: Setup) -> Job:
    operands = list(map(typed, srcs, row.srcs))

    def fetch(results: Array) -> Array:
        return (
            stored_bytes(first(results)) if setup.device == "cuda" else stored_bytes(first(results)).numpy()
        )

    if setup.peer == "torch.compile":
        if len(operands) > 100:
            raise NotImplementedError("not tried: it compiles code for every input")
        # A compiled function is at its best returning its result: the CUDA allocator recycles the memory.
        torch.compiler.reset()
        return Job(partial(torch.compile(spell(row), dynamic=False, fullgraph=True), *operands), fetch)
    if setup.allocates:
        return Job(partial(spell(row), *operands), fetch)
    if row.op in pytorch_reductions.SPELLINGS:
        return Job(partial(spell(row, typed(dst, row.dst)), *operands), fetch)
    scratch = Tensor(row.dst.shape, layout="abcd"[: len(row.dst.shape)])
    raw = device(setup.device).empty(scratch.nbytes, setup.offset)
    return Job(partial(spell(row, typed(dst, row.dst), typed(raw, scratch)), *operands))
