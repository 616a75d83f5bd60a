"""The classes and the functions that a key may name. Reading a key reaches nothing else.

Stored keys hold these names, and the names and the defaults of the classes' fields and of the operations'
parameters, so `tests/released/keys.json` keeps them all. A name is its group's and its own, as in
"node.Slice". It does not include the module, so a definition may move. If one is renamed, list it as
"stored:present".
"""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
from collections.abc import Iterator
from typing import Any

from ..primitives.graph.indexing import RowKind
from ..primitives.scalar.functions import derivatives

# Each row has a group, a module, and the names of that module which belong to the group.
_DEFINITIONS = (
    ("node", "primitives.graph.casts", "Alias Reinterpret Truncate"),
    ("node", "primitives.graph.catalogued", "BinaryFunction UnaryFunction UnaryGradient"),
    ("node", "primitives.graph.channels", "ChannelFormula ChannelStatistic GroupReduce GroupStatistic"),
    ("node", "primitives.graph.channels", "PlaneSum"),
    ("node", "primitives.graph.checks", "AssertAll AssertMaskShape"),
    ("node", "primitives.graph.custom", "Custom"),
    ("node", "primitives.graph.foreign", "ForeignCall"),
    ("node", "primitives.graph.formulas", "Affine Formula"),
    ("node", "primitives.graph.gradient_views", "AntiDiagonals BlockBroadcast LastElement"),
    ("node", "primitives.graph.joins", "Join Overlay Pad"),
    ("node", "primitives.graph.lookups", "Iota SearchSorted Take"),
    ("node", "primitives.graph.node", "Template"),
    ("node", "primitives.graph.pointwise", "Convert Stored WeightedSum Where"),
    ("node", "primitives.graph.quantization", "Dequantize DynamicScale Quantize"),
    ("node", "primitives.graph.randomness", "Dropout StochasticConvert StochasticQuantize"),
    ("node", "primitives.graph.reductions", "Reduce Rolling Statistic"),
    ("node", "primitives.graph.scatters", "Blank Scatter"),
    ("node", "primitives.graph.spatial", "PoolNode ResampleNode SpatialGradient"),
    ("node", "primitives.graph.views", "Broadcast Repeat Reshape Roll Slice SlidingWindows TileView"),
    ("node", "primitives.graph.views", "Transpose"),
    ("option", "primitives.graph.spatial", "Filter PoolAxis"),
    ("option", "primitives.graph.views", "SliceItem"),
    ("option", "primitives.ops.gradients", "_ValueNumber"),
    ("option", "primitives.ops.results", "ResultOptions"),
    # What a `Template` resolves to.
    ("template", "primitives.ops.gradient_indices", "_iota_node block_broadcast_node"),
    ("template", "primitives.ops.gradient_movement", "_padding_node _part_node"),
    ("template", "primitives.ops.gradient_rules", "_final_node _seed_node"),
    ("template", "primitives.ops.gradient_shapes", "broadcast_node reshape_node squeeze_node sum_node"),
    ("template", "primitives.ops.spatial", "_gradient_node"),
    # The operations that have gradients of their own, each followed by its rule.
    ("operation", "numpy.subscripts", "_on_line _on_line_gradient"),
    ("operation", "primitives.ops.channel_norms", "batch_norm _batch_norm_gradients"),
    ("operation", "primitives.ops.channel_norms", "batch_norm_inference _given_gradients"),
    ("operation", "primitives.ops.channel_norms", "group_norm _group_norm_gradients"),
    ("operation", "primitives.ops.elementwise", "clip _clip_gradient"),
    ("operation", "primitives.ops.powers", "constant_power _constant_power_gradient power _power_gradient"),
    ("operation", "primitives.ops.randomness", "dropout _dropout_gradient"),
    ("operation", "primitives.ops.randomness", "stochastic_reorder _rounding_gradient"),
    ("operation", "primitives.ops.reductions", "normalize _normalize_gradient softmax _softmax_gradient"),
    ("operation", "primitives.ops.spatial", "pool _pool_gradient resample _resample_gradient"),
    # The scalar functions of formulas.
    (
        "formula",
        "primitives.scalar.functions.formulas",
        "clip_choice log_softmax norm_eps_gradient norm_gradient quick_softmax_weight reciprocal_of_total "
        "softmax_weight times_call zero_point",
    ),
    ("formula", "primitives.scalar.normalization", "layer_normalized rms_normalized short_layer_normalized"),
    (
        "channels",
        "primitives.scalar.channel_norms",
        "affine centre_at correlation_of diff_src_of diff_src_of_statistics gain_of given_diff_mean "
        "given_diff_src given_diff_var given_factor given_normalized normalized prescale_for row_gradients "
        "row_statistics second shift_of",
    ),
    # The functions that check or compute a number at each call.
    ("number", "functions.randomness", "_drop_threshold _keep_scale _signed_seed"),
    ("number", "functions.scans", "_checked_ddof _checked_min_count"),
    ("number", "graphs.symbols", "_invert"),
    ("number", "primitives.ops.reductions", "checked_eps"),
    ("number", "primitives.scalar.functions.catalogue", "check_backward"),
)
_OPERATORS = "abs add and eq floordiv ge gt le lshift lt mod mul ne neg or pos pow rshift sub truediv xor"


def _derivatives() -> Iterator[tuple[str, Any]]:
    """Yield the derivatives of the catalogue's functions, which most often have no name of their own."""
    for group, table in ("slope", derivatives.BINARY_SLOPES), ("parameter", derivatives.PARAMETER_SLOPES):
        for name, slopes in table.items():
            yield from ((f"{group}.{name}.{place}", slope) for place, slope in enumerate(slopes) if slope)
    for name, curvature in derivatives.CURVATURES.items():
        yield f"curvature.{name}", curvature
    for name, curvature in derivatives.CURVATURES_FROM_DST.items():
        yield f"curvature_from_dst.{name}", curvature


@functools.cache
def vocabulary() -> dict[str, Any]:
    """Return all that a key may name, by its name."""
    words: dict[str, Any] = {"...": ..., **dict(_derivatives())}
    words |= {f"row.{kind.name.lower()}": kind for kind in RowKind}
    words |= {f"operator.{name}": getattr(operator, f"__{name}__") for name in _OPERATORS.split()}
    for group, module_name, names in _DEFINITIONS:
        module = importlib.import_module(f"..{module_name}", __package__)
        for name in names.split():
            stored, _, present = name.partition(":")
            # A recorded call holds the operation itself, and not the wrapper that `with_gradient` returns.
            words[f"{group}.{stored.lstrip('_')}"] = inspect.unwrap(getattr(module, present or stored))
    return words


@functools.cache
def _names_by_id() -> dict[int, str]:
    return {id(value): name for name, value in vocabulary().items()}


def name_of(value: object) -> str | None:
    """Return the name of something in the vocabulary, or None for anything else."""
    return _names_by_id().get(id(value))
