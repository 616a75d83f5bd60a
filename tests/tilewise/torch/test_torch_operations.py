"""Each translated operation, on a sample of PyTorch's own OpInfo cases."""

import functools
import warnings

import pytest
from conftest import need

torch = need("torch")
need("expecttest")
from functorch.compile import aot_function  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402

from tilewise.torch import compiler, grouping, rules  # noqa: E402
from tilewise.torch.decompositions import decompositions  # noqa: E402
from tilewise.torch.graph_cache import CachedGraph  # noqa: E402

SAMPLES = 3  # of each operation and type
ON_FLOATS = """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min copysign cos
    cosh deg2rad div erf erfc exp exp2 expm1 floor floor_divide fmax fmin fmod hypot isinf isnan lerp log
    log10 log1p log2 logaddexp logaddexp2 maximum minimum nan_to_num neg nextafter pow rad2deg reciprocal
    remainder round rsqrt sgn sigmoid sign signbit sin sinh sqrt tan tanh trunc eq ge gt le lt ne where
    masked_fill amax amin argmax argmin linalg.vector_norm log_softmax logsumexp max mean min prod softmax std
    sum var var_mean arange cat clone constant_pad_nd expand fill flip full full_like gather index_select
    permute repeat roll select select_scatter slice slice_scatter split split_with_sizes squeeze t transpose
    tril unbind unfold unsafe_split unsqueeze view __getitem__ nn.functional.batch_norm
    nn.functional.cross_entropy nn.functional.embedding nn.functional.gelu nn.functional.group_norm
    nn.functional.layer_norm nn.functional.relu nn.functional.silu nn.functional.avg_pool2d
    nn.functional.avg_pool3d cumprod cumsum index_add index_copy index_fill index_put scatter_add
    scatter_reduce
""".split()
ON_INTEGERS = """
    abs add all any bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor div
    floor_divide logical_and logical_not logical_or logical_xor mul pow prod remainder sub sum long
    cumsum
    index_add scatter_add
""".split()
WITH_GRADIENTS = """
    amax lerp nn.functional.gelu nn.functional.layer_norm nn.functional.silu softmax unfold var
    gather index_select nn.functional.embedding nn.functional.nll_loss
""".split()
CASES = [
    *((name, torch.float32, False) for name in ON_FLOATS),
    *((name, torch.int8, False) for name in ON_INTEGERS),
    *((name, torch.float64, True) for name in WITH_GRADIENTS),
]
# What OpInfo has no entry for, on a matrix of floats and one of integers.
prims = torch.ops.prims
OTHERS = {
    "__lshift__": lambda x, n: n << 2,
    "__rshift__": lambda x, n: n >> 2,
    "_unsafe_index": lambda x, n: torch.ops.aten._unsafe_index(x, [None, n[0] % 3]),
    "_unsafe_index_put": lambda x, n: torch.ops.aten._unsafe_index_put(x, [n[0] % 3], x[0], True),
    "_unsafe_view": lambda x, n: x.T.reshape(-1),
    "alias": lambda x, n: torch.ops.aten.alias(x),
    "copy": lambda x, n: torch.ops.aten.copy(x, n[0]),
    "prims.convert_element_type": lambda x, n: prims.convert_element_type(x, torch.int16),
    "scalar_tensor": lambda x, n: x + torch.scalar_tensor(2.5, device=x.device),
    "scatter": lambda x, n: x.scatter(1, n[:3, :1] % 5, x).scatter(0, n[:1] % 4, 2.5),
    "view.dtype": lambda x, n: x.view(torch.int32),
}


@functools.cache
def op_db():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


@pytest.fixture
def translated(monkeypatch):
    """Gains the name of each rule that a kernel is made from."""
    names, region_of = set(), grouping.region_of
    monkeypatch.setattr(
        grouping, "region_of", lambda s, o: names.update(x.name for x in s.steps) or region_of(s, o)
    )
    return names


def compile_aten_graph(module, inputs):
    return CachedGraph(compiler.compile_aten_graph(module))


def compare(function, tensors):
    def results(call):
        found = call(*tensors)
        wanted, ends = ([x for x in each if x.requires_grad] for each in (tensors, found))
        return found, ends and torch.autograd.grad([x.sin().sum() for x in ends], wanted, allow_unused=True)

    fast = aot_function(function, compile_aten_graph, decompositions=decompositions())
    torch.testing.assert_close(results(fast), results(function), equal_nan=True)


def as_function(op, sample):
    """Of the sample's tensors. Its results are copied, so that a view is translated too."""
    leaves, spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

    def function(*tensors):
        given = iter(tensors)
        first, args, kwargs = pytree.tree_unflatten(
            [next(given) if torch.is_tensor(x) else x for x in leaves], spec
        )
        return [x.clone() for x in pytree.tree_leaves(op.op(first, *args, **kwargs))]

    return function, list(filter(torch.is_tensor, leaves))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "dtype", "gradients"), CASES, ids=[f"{n}-{d}" for n, d, _ in CASES])
def test_opinfo_samples(name, dtype, gradients, device, translated):
    for op in (op for op in op_db() if op.name == name and dtype in op.supported_dtypes(device)):
        torch.manual_seed(0)
        samples = list(op.sample_inputs_func(op, device, dtype, gradients))  # `sample_inputs` walks the stack
        for sample in samples[:: -max(len(samples) // SAMPLES, 1)][:SAMPLES]:
            function, tensors = as_function(op, sample)
            if name != "__getitem__" or all(x.dtype is not torch.bool for x in tensors):
                compare(function, tensors)
    assert translated - {"clone"} or name == "clone"


@pytest.mark.parametrize("name", OTHERS)
def test_operations_without_samples(name, device, translated):
    x = torch.linspace(-9, 9, 20, device=device).view(4, 5)
    compare(lambda *args: [OTHERS[name](*args) * 2], [x, x.long()])
    assert translated - {"mul"}


def test_every_rule_is_sampled():
    spelled = {name.rpartition(".")[2] for name in (*ON_FLOATS, *ON_INTEGERS)} | OTHERS.keys()
    through_others = "_to_copy detach gelu_backward getitem index.Tensor prims.fma".split()
    through_others += rules.LOOKUP_GRADIENTS
    # These have files of their own.
    through_others += (
        rules.POOLS | rules.RESAMPLINGS | rules.SCANS | rules.DROPOUT | rules.ROW_PRODUCTS | rules.WRITES
    )
    assert {n for n in rules.RULES if not {n, n.partition(".")[0]} & spelled} <= set(through_others)
