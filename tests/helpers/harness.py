"""Runs operations on raw bytes on any engine, and checks every byte that comes back."""

import contextlib
import copy
import ctypes
import mmap
import os
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import oracle

import tilewise as tw
from tilewise.memory.storage import Buffer
from tilewise.primitives.scalar.functions.catalogue import BINARY, UNARY

SCALE = float(os.environ.get("TILEWISE_TEST_SCALE", "1"))
GUARD = 256


def budget(engine, on_cpu, elsewhere=0):
    """How many cases to run. A kernel takes several times longer to compile for a device."""
    return max(round((on_cpu if engine.kind == "cpu" else elsewhere) * SCALE), 1)


def sample(engine, cases, on_cpu, elsewhere):
    """A fixed choice of cases, which grows with the scale."""
    order = np.random.default_rng(0).permutation(len(cases))
    return [cases[index] for index in order[: budget(engine, on_cpu, elsewhere)]]


@contextlib.contextmanager
def preferring(engine, suffix):
    """Give every stage to the implementation whose name has this ending, and plan every call afresh.

    With "", each stage goes to the first that accepts it, as usual.
    """
    lists = {
        "elementwise": engine.implementation_list(),
        "reduction": engine.reduction_implementation_list(),
        "scan": engine.scan_implementation_list(),
    }
    heads = {
        kind: copy.copy(next(entry for entry in entries if entry.name.endswith(suffix)))
        for kind, entries in lists.items()
    }
    for kind, head in heads.items():
        engine.register_implementation(kind, head)
    try:
        yield
    finally:
        for head in heads.values():
            engine.unregister_implementation(head)


def implementations(engine, random):
    """The endings to give `preferring` for one problem. The most general kernels take a share of them."""
    compiled = random.choice(("", "", "strided"))
    return (compiled, "reference") if engine.kind == "cpu" else (compiled,)


@dataclass(eq=False)
class Tensor:
    """A descriptor, and where the oracle says that its elements lie."""

    desc: tw.MemoryDesc
    padded: np.ndarray  # the offset of each index, those of the padding too
    spare: bool = False  # it owns the unused half of its last byte
    codes: Any = None
    skew: int = 0  # bytes from an aligned address, or from the start of `over`
    over: Any = None  # a tensor whose memory it shares

    @property
    def dtype(self):
        return str(self.desc.dtype)

    @property
    def offsets(self):
        return self.padded[(*map(slice, self.desc.shape), ...)]

    @property
    def span(self):
        """Its first byte, and the one after its last."""
        if not self.padded.size:
            return 0, 0
        bits = oracle.bits_of(self.dtype)
        return int(self.padded.min()) * bits // 8, (int(self.padded.max() + 1) * bits + 7) // 8


def dense(shape, dtype, tag=None, values=None, codes=None):
    tag = "abcdef"[: len(shape)] if tag is None else tag
    padded = oracle.dense_offsets(shape, tag)
    spare = oracle.bits_of(dtype) == 4 and padded.size % 2 == 1
    codes = codes if values is None else oracle.encode(values, dtype)
    return Tensor(tw.MemoryDesc(shape, dtype, tag), padded, spare, codes)


def upload(engine, image):
    raw = engine.create_memory(tw.MemoryDesc(image.shape, "u8"))
    tw.reorder(image, out=raw)
    return raw


def put(engine, values, dtype, tag=None):
    """A Memory of values that the type holds exactly."""
    values = np.asarray(values, float if dtype in oracle.FLOATS else object)
    return put_codes(engine, oracle.encode(values, dtype), dtype, tag)


def put_codes(engine, codes, dtype, tag=None):
    tensor = dense(codes.shape, dtype, tag)
    image = np.full(max(tensor.span[1], 1), 0xFF, np.uint8)  # NaN in the padding
    oracle.write(image, tensor.offsets, dtype, codes)
    return engine.create_memory(tensor.desc, upload(engine, image))


def get_codes(memory):
    tensor = dense(memory.shape, str(memory.dtype), memory.desc.layout)
    return oracle.read(np.frombuffer(memory.tobytes(), np.uint8), tensor.offsets, tensor.dtype)


def get(memory):
    return oracle.decode(get_codes(memory), str(memory.dtype))


def assert_all(right, context, **arrays):
    if not np.all(right):
        wrong = ~np.asarray(right)
        shown = (
            f"{name}: {np.broadcast_to(a, wrong.shape)[wrong][:6].tolist()}" for name, a in arrays.items()
        )
        head = f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[:6].tolist()}"
        raise AssertionError("\n".join([str(context), head, *shown]))


def assert_same(found, expected, context="", signed_zeros=False, **inputs):
    """Equal numbers, where NaN equals NaN."""
    expected = np.broadcast_to(expected, found.shape)
    right = found == expected
    if signed_zeros and not oracle.is_integer(found):
        right &= np.signbit(found) == np.signbit(expected)
    right |= (found != found) & (expected != expected)
    assert_all(right, context, found=found, expected=expected, **inputs)


@oracle.quietly
def allowed_error(name, exact, real, binary=False):
    bound = (BINARY[name] if binary else UNARY[name]).bound[real == "f64"]
    error = bound.ulps * oracle.ulp(exact, real) + bound.relative * abs(exact) + bound.absolute
    return np.where(np.isfinite(exact), error, 0)


@oracle.quietly
def assert_within_bound(found, name, exact, real, context="", binary=False, **inputs):
    """The result is no further from `exact` than the function's bound, or overflows if that may."""
    error = allowed_error(name, exact, real, binary) * (1 + 2**-10)  # the oracle itself rounds
    overflows = np.isinf(found) & (np.sign(found) * exact + error > oracle.FLOATS[real].largest)
    right = (abs(found - exact) <= error) | (found == exact) | overflows | np.isnan(found) & np.isnan(exact)
    assert_all(right, context, found=found, exact=exact, **inputs)


def _protect(address, access):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), access) == 0


def fenced_allocations(engine, fence):
    """Fill the CPU's new tensors and temporaries with junk, and put that end of each on a fence."""

    def allocate(nbytes, stream=None):
        inner = -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
        pages[:] = 0xF7
        first = pages.ctypes.data + mmap.PAGESIZE
        _protect(first - mmap.PAGESIZE, 0)
        _protect(first + inner, 0)
        return Buffer(first if fence == "before" else first + inner - nbytes, nbytes, pages)

    return mock.patch.object(engine, "allocate", allocate) if fence else contextlib.nullcontext()


class Arena:
    """Tensors laid out in one buffer of random bytes, which poison the output and guard each tensor.

    With `fence` "before" or "after", that end of each tensor touches a page that cannot be accessed.
    """

    def __init__(self, inputs, dst, fence=None):
        self.inputs, self.dst, self.fence = inputs, dst, fence
        assert not (fence and any(tensor.over for tensor in inputs)), "an input would lie on the fence"
        self._starts, self._fences = {}, []
        grain = mmap.PAGESIZE if fence else GUARD
        tensors = list(dict.fromkeys([dst, *inputs]))
        slack = max((tensor.span[1] + abs(tensor.skew) for tensor in tensors if tensor.over), default=0)
        end = 0
        for tensor in tensors:
            first, last = tensor.span
            if tensor.over:
                self._starts[tensor] = self._starts[tensor.over] + tensor.skew
                continue
            low = -(-(end + grain + slack + first) // grain) * grain
            end = -(-(low + last + tensor.skew + slack) // grain) * grain + grain
            self._starts[tensor] = {None: low + tensor.skew, "before": low - first, "after": end - last}[
                fence
            ]
            self._fences += [low - grain, end]
            end += grain
        self.before = np.random.default_rng(end).integers(1, 256, end, np.uint8)
        for tensor in tensors:
            assert tensor.desc.nbytes == tensor.span[1], tensor.desc
            if tensor.codes is not None:
                oracle.write(self.before[self._starts[tensor] :], tensor.offsets, tensor.dtype, tensor.codes)

    def codes(self, tensor):
        return oracle.read(self.before[self._starts[tensor] :], tensor.offsets, tensor.dtype)

    def values(self, tensor):
        return oracle.decode(self.codes(tensor), tensor.dtype)

    @contextlib.contextmanager
    def _placed(self, engine):
        if not self.fence:
            yield upload(engine, self.before)
            return
        pages = np.frombuffer(mmap.mmap(-1, self.before.size), np.uint8)
        pages[:] = self.before

        def protect(access):
            for start in self._fences:
                _protect(pages.ctypes.data + start, access)

        protect(0)
        try:
            with fenced_allocations(engine, self.fence):
                yield engine.create_memory(tw.MemoryDesc(pages.shape, "u8"), pages)
        finally:
            protect(mmap.PROT_READ | mmap.PROT_WRITE)

    def run(self, pd):
        """Do as `call` does, with a primitive."""
        return self.call(pd.engine, pd.create().execute, self.describe(pd))

    def call(self, engine, function, context):
        """The destination's codes, once its padding is known to be zero and all else untouched.

        `function` takes a Memory for each input, and one as `dst`.
        """
        dst, start = self.dst, self._starts[self.dst]
        with self._placed(engine) as raw:
            *inputs, output = (
                engine.create_memory(t.desc, raw.view((max(t.desc.nbytes, 1),), (self._starts[t],)))
                for t in (*self.inputs, dst)
            )
            function(*inputs, dst=output)
        after, expected = np.frombuffer(raw.tobytes(), np.uint8), self.before.copy()
        codes = oracle.read(after[start:], dst.offsets, dst.dtype)
        oracle.write(expected[start:], dst.padded, dst.dtype, 0)
        oracle.write(expected[start:], dst.offsets, dst.dtype, codes)
        if dst.spare:
            oracle.write(expected[start:], np.array(dst.padded.size), dst.dtype, 0)
        context = f"padding or guard bytes of {context}"
        assert_all(after == expected, context, found=after, expected=expected, before=self.before)
        return codes

    def describe(self, pd):
        return f"{pd.name}: {pd.op!r} at {[self._starts[tensor] for tensor in (*self.inputs, self.dst)]}"

    def results(self, engine, op):
        """The codes that each implementation gives, and what to say if they are wrong."""
        descs = list(engine.primitive_descs(op))
        assert descs, tw.explain(op, engine)
        return [(self.run(pd), self.describe(pd)) for pd in descs]
