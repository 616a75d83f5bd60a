"""What a `Normalization` does that depends on the name of its norm."""

from __future__ import annotations

from typing import Any

from ...memory.errors import InvalidArguments
from ..graph.axes import as_axes
from ..ops import GraphValue, ResultOptions, channel_norms, normalize
from ..ops.reductions import DEFAULT_EPS, checked_eps, checked_flag
from ..ops.results import type_option_of
from .attributes import checked_operand, checked_tensor
from .post_ops import working_type

# The fields that only some norms take, and those that each norm does.
_OPTIONAL_FIELDS = "axis", "groups", "mean", "var", "statistics"
_FIELDS_OF = {
    "layer_norm": ("axis",),
    "rms_norm": ("axis",),
    "batch_norm": ("mean", "var", "statistics"),
    "group_norm": ("groups",),
}


def checked_fields(op: Any) -> dict[str, Any]:
    """Return the validated fields of a `Normalization`, with the default of `eps` filled in."""
    if not isinstance(op.name, str) or op.name not in _FIELDS_OF:
        raise InvalidArguments(f"unknown normalization {op.name!r}; the names are {' '.join(_FIELDS_OF)}")
    fields: dict[str, Any] = {
        "src": checked_tensor(op.src, "src"),
        "axis": as_axes(op.axis),
        "groups": None if op.groups is None else channel_norms.checked_groups(op.groups),
        "statistics": checked_flag(op.statistics, "statistics"),
    }
    for field in ("eps", "weight", "bias", "mean", "var"):
        operand = getattr(op, field)
        fields[field] = None if operand is None else checked_operand(operand, field)
    default_eps = DEFAULT_EPS.get(op.name, channel_norms.DEFAULT_EPS)
    fields["eps"] = default_eps if op.eps is None else checked_eps(fields["eps"])
    for field in _OPTIONAL_FIELDS:
        if field not in _FIELDS_OF[op.name] and fields[field] != getattr(type(op), field):
            raise InvalidArguments(f"{op.name} takes no {field}")
    return fields


def add_norm(
    name: str, axis: Any, groups: Any, mean: Any, var: Any, statistics: bool, **arguments: Any
) -> Any:
    """Call the function of `ops` that a norm's name stands for, and return the normalised tensor."""
    if name == "group_norm":
        return channel_norms.group_norm(groups=groups, **arguments)
    if name != "batch_norm":
        return normalize(name, axis=axis, **arguments)
    if mean is None and var is None:
        return channel_norms.batch_norm(**arguments)[0]
    return channel_norms.batch_norm_inference(mean=mean, var=var, **arguments)


def batch_statistics(op: Any) -> list[GraphValue]:
    """Return the mean and the variance in a batch norm's own graph, whose equal nodes are used again."""
    builder = op._result.builder
    src, eps, *_ = (GraphValue(builder, node) for node in builder.flow.inputs)
    wanted = ResultOptions(working_type(op.operands, type_option_of(op.dst)))
    return channel_norms.batch_norm(src, eps=eps, wanted=wanted)[1:]
