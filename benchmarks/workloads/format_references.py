"""Each recipe of examples/formats.py beside its reference. From one f32 matrix, both give the same bytes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from bitsandbytes import functional as bnb
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from ml_dtypes import bfloat16
from onnxruntime.capi._pybind_state import quantize_matmul_4bits
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor, utils
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from examples import formats

GROUP = 128
Kind = gguf.GGMLQuantizationType


class Pair(NamedTuple):
    """A reference that is only "PyTorch" is the format's definition, written out in eager operations."""

    package: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    arguments: tuple[Any, ...]


def stored(results: Any) -> list[bytes]:
    """The bytes of each result, row-major."""
    results = results if isinstance(results, tuple) else (results,)
    arrays = (x.contiguous().view(torch.uint8).numpy() if torch.is_tensor(x) else x for x in results)
    return [array.tobytes() for array in arrays]


def _mx(x: np.ndarray, element: str, rounding: str, reads: bool = False) -> Pair:
    own = {"f8_e4m3": torch.float8_e4m3fn, "f8_e5m2": torch.float8_e5m2, "f4_e2m1": torch.float4_e2m1fn_x2}[
        element
    ]
    mode, tensor = (
        mx_tensor.ScaleCalculationMode["FLOOR" if rounding == "down" else "RCEIL"],
        torch.from_numpy(x),
    )
    if not reads:
        write = partial(formats.write_mx, element=element, rounding=rounding)
        return Pair("torchao", write, lambda x: mx_tensor.to_mx(x, own, 32, mode)[::-1], (tensor.bfloat16(),))
    scales, codes = mx_tensor.to_mx(tensor, own, 32, mode)
    theirs = partial(mx_tensor.to_dtype, codes, scales, own, 32, torch.float32)
    arguments = codes.view(torch.uint8), scales.view(torch.uint8)
    return Pair("torchao", partial(formats.read_mx, element=element), lambda *_: theirs(), arguments)


def _nvfp4(x: np.ndarray, reads: bool = False) -> Pair:
    tensor = torch.from_numpy(x)
    scale = nvfp4_tensor.per_tensor_amax_to_scale(tensor.abs().max())
    if not reads:
        theirs = lambda x, scale: nvfp4_tensor.nvfp4_quantize(x, 16, scale)[::-1]  # noqa: E731
        return Pair("torchao", formats.write_nvfp4, theirs, (tensor.bfloat16(), scale))
    packed = nvfp4_tensor.NVFP4Tensor.to_nvfp4(tensor, per_tensor_scale=scale)
    arguments = packed.qdata.view(torch.uint8), packed.scale.view(torch.uint8), scale
    return Pair("torchao", formats.read_nvfp4, lambda *_: packed.dequantize(torch.float32), arguments)


def _swizzle(x: np.ndarray, reads: bool = False) -> Pair:
    scales = torch.from_numpy(x.view(np.uint8)[:, 2::16].copy())
    if not reads:
        return Pair("torchao", formats.swizzle, utils.to_blocked, (scales,))
    tiles = utils.to_blocked(scales).view(-(-len(scales) // 128), -1, 512)
    theirs = partial(utils.from_blocked, original_rows=128 * len(tiles), original_cols=4 * tiles.shape[1])
    return Pair("torchao", formats.unswizzle, theirs, (tiles,))


def _gpt_oss(x: np.ndarray, reads: bool = False) -> Pair:
    experts = torch.from_numpy(x).bfloat16().view(2, len(x) // 2, -1)
    write = lambda x: mx_tensor.to_mx(x, torch.float4_e2m1fn_x2, 32)[::-1]  # noqa: E731
    if not reads:
        return Pair("torchao", formats.write_gpt_oss, write, (experts,))
    codes, scales = (each.view(torch.uint8) for each in write(experts))
    ours = lambda *given: formats.read_gpt_oss(*given, layout="acb").mT  # noqa: E731
    return Pair("transformers", ours, convert_moe_packed_tensors, (codes.view(*scales.shape, 16), scales))


def _gguf(x: np.ndarray, name: str, reads: bool = False) -> Pair:
    kind = Kind[name.upper()]
    if not reads:
        return Pair("gguf", getattr(formats, f"write_{name}"), partial(gguf.quantize, qtype=kind), (x,))
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    if kind is Kind.Q4_K:  # which the package cannot write
        blocks = np.random.default_rng(0).integers(0, 256, (x.size // values, nbytes), np.uint8)
        blocks[:, :4] = x.reshape(-1, values)[:, :2].astype(np.float16).view(np.uint8)
    else:
        blocks = gguf.quantize(x, kind).reshape(-1, nbytes)
    return Pair("gguf", getattr(formats, f"read_{name}"), partial(gguf.dequantize, qtype=kind), (blocks,))


def _asymmetric(groups: torch.Tensor, avoid_zero: bool = False) -> tuple[torch.Tensor, ...]:
    low, high = groups.amin(1, True).clamp(max=0).float(), groups.amax(1, True).clamp(min=0).float()
    scales = ((high - low) / 15).half().clamp(min=2**-24)
    zeros = (-low / scales).round().clamp(0, 15)
    if avoid_zero:
        scales = torch.where(zeros == 0, (high / 14).half().clamp(min=2**-24), scales)
        zeros = zeros.clamp(min=1)
    codes = ((groups / scales.float()).round() + zeros).clamp(0, 15)
    return codes.flatten(0, 1).int(), zeros[:, 0].int(), scales[:, 0]


def _words(codes: torch.Tensor, order: tuple[int, ...] = tuple(range(8))) -> torch.Tensor:
    words = torch.zeros_like(codes[:, ::8])
    for place, column in enumerate(order):
        words |= codes[:, column::8] << 4 * place
    return words


def _write_gptq(groups: torch.Tensor) -> tuple[torch.Tensor, ...]:
    codes, zeros, scales = _asymmetric(groups, avoid_zero=True)
    return _words(codes.T).T, _words(zeros - 1), scales


def _read_gptq(qweight: Any, qzeros: Any, scales: Any, g_idx: Any) -> torch.Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    codes = (qweight[:, None] >> shifts[:, None]).to(torch.int8).flatten(0, 1) & 15
    zeros = (qzeros[..., None] >> shifts).to(torch.int8).flatten(1) + 1 & 15
    return scales[g_idx] * (codes - zeros[g_idx])


def _write_awq(groups: torch.Tensor) -> tuple[torch.Tensor, ...]:
    *both, scales = _asymmetric(groups)
    return *(_words(each, (0, 2, 4, 6, 1, 3, 5, 7)) for each in both), scales


def _read_awq(qweight: Any, qzeros: Any, scales: Any) -> torch.Tensor:
    codes, zeros = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(qweight, qzeros, 4), 4)
    return ((codes & 15).view(len(scales), GROUP, -1) - (zeros & 15)[:, None]) * scales[:, None]


def _grouped(x: np.ndarray, name: str, reads: bool = False) -> Pair:
    groups, write = torch.from_numpy(x).half().view(-1, GROUP, x.shape[1]), globals()[f"_write_{name}"]
    if not reads:
        return Pair("PyTorch", getattr(formats, f"write_{name}"), write, (groups,))
    arguments = tuple(each.contiguous() for each in write(groups))
    if name == "awq":
        return Pair("compressed-tensors", formats.read_awq, _read_awq, arguments)
    g_idx = torch.randperm(len(x), generator=torch.Generator().manual_seed(0), dtype=torch.int32) // GROUP
    return Pair("PyTorch", formats.read_gptq, _read_gptq, (*arguments, g_idx))


def _nf4(x: np.ndarray, reads: bool = False) -> Pair:
    def write(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        packed, state = bnb.quantize_nf4(x, blocksize=64)
        return packed, state.absmax

    tensor = torch.from_numpy(x).bfloat16()
    if not reads:
        return Pair("bitsandbytes", formats.write_nf4, write, (tensor,))
    packed, state = bnb.quantize_nf4(tensor, blocksize=64)
    ours = partial(formats.read_nf4, dtype=bfloat16)
    return Pair(
        "bitsandbytes", ours, lambda codes, _: bnb.dequantize_nf4(codes, state), (packed, state.absmax)
    )


def _write_nbits(blocks: np.ndarray) -> tuple[np.ndarray, ...]:
    count, size, columns = blocks.shape
    codes, zeros = (
        np.zeros((columns, count, size // 2), np.uint8),
        np.zeros((columns, -(-count // 2)), np.uint8),
    )
    scales = np.zeros((columns, count), np.float32)
    quantize_matmul_4bits(
        codes, blocks.reshape(-1, columns), scales, zeros, size, columns, count * size, False
    )
    return codes, scales, zeros


def _read_nbits(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> Callable[..., np.ndarray]:
    """ONNX Runtime reads the format only in a product, so this multiplies the identity."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    columns, count, half = codes.shape
    sizes = {"K": 2 * half * count, "N": columns, "bits": 4, "block_size": 2 * half}
    node = helper.make_node("MatMulNBits", list("abcd"), ["y"], domain="com.microsoft", **sizes)
    given = list(map(numpy_helper.from_array, (codes, scales, zeros), "bcd"))
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "ay")
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "read", *ends, given), opset_imports=sets, ir_version=10
    )
    session, identity = (
        onnxruntime.InferenceSession(model.SerializeToString()),
        np.eye(sizes["K"], dtype="f4"),
    )
    return lambda *_: session.run(None, {"a": identity})[0]


def _nbits(x: np.ndarray, reads: bool = False) -> Pair:
    blocks = x[32:].reshape(-1, 32, x.shape[1])  # an odd number of them
    if not reads:
        return Pair("onnxruntime", formats.write_nbits, _write_nbits, (blocks,))
    arguments = _write_nbits(blocks)
    return Pair("", formats.read_nbits, _read_nbits(*arguments), arguments)


_FORMATS: dict[str, Callable[..., Pair]] = {
    "MXFP8": partial(_mx, element="f8_e4m3", rounding="down"),
    "MXFP8 e5m2, rounding up": partial(_mx, element="f8_e5m2", rounding="up"),
    "MXFP4": partial(_mx, element="f4_e2m1", rounding="down"),
    "NVFP4": _nvfp4,
    "swizzled scales": _swizzle,
    "gpt-oss": _gpt_oss,
    **{name.upper(): partial(_gguf, name=name) for name in ("q8_0", "q4_0", "q4_k")},
    **{name.upper(): partial(_grouped, name=name) for name in ("gptq", "awq")},
    "NF4": _nf4,
    "MatMulNBits": _nbits,
}
# The matrix has a multiple of 128 rows, and of 32 columns.
PAIRS = {
    f"{action} {name}": partial(make, reads=action == "read")
    for name, make in _FORMATS.items()
    for action in ("write", "read")
    if (action, name) != ("write", "Q4_K")
}
