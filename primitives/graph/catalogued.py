"""The nodes that apply a function from `scalar/functions/catalogue.py` to each element."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar

from ...memory.dtypes import BOOL, F32, S8, S32, S64, DataType
from ...memory.errors import InvalidArguments
from ..scalar.elements import Element, Source, boolean, floating, stored
from ..scalar.expression import Value, select
from ..scalar.functions.catalogue import BINARY, UNARY, Function
from .node import ComputeMode, ValueInfo
from .pointwise import Pointwise, broadcast_inputs
from .promotion import result_type


class CatalogueNode(Pointwise):
    """The base of the nodes that take their types and their arithmetic from the catalogue's entry `name`."""

    catalogue: ClassVar[Mapping[str, Function]]
    name: str

    @property
    def entry(self) -> Function:
        return self.catalogue[self.name]

    @property
    def label(self) -> str:
        return self.name

    @property
    def always_narrows(self) -> bool:
        return self.entry.depends_on_width or self.entry.result_type is not None

    def infer(self, inputs: Sequence[ValueInfo]) -> ValueInfo:
        if self.entry.integers_only:
            self._refuse_floats(inputs, "integers and bool")
            if self.dtype and self.dtype.is_float:
                raise InvalidArguments(f"{self.name} gives an integer or bool, not {self.dtype}")
        elif self.entry.second_is_integer:
            self._refuse_floats(inputs[1:], "an integer as its second operand")
        return super().infer(inputs)

    def _refuse_floats(self, inputs: Sequence[ValueInfo], expected: str) -> None:
        for info in inputs:
            if info.dtype.is_float or info.compute_type.is_float:
                float_type = info.dtype if info.dtype.is_float else info.compute_type
                actual = "a Python float" if info.is_scalar else float_type
                raise InvalidArguments(f"{self.name} takes {expected}, not {actual}")

    def _default_type(self, data: Sequence[ValueInfo]) -> DataType:
        if self.entry.result_type:
            return self.entry.result_type
        dtype = result_type(data)
        # A function that has no integer form gives f32 for integers.
        return dtype if dtype.is_float or self._computes_in_integers(dtype, [dtype]) else F32


def _as_element(result: Value) -> Element:
    """Wrap the result of a function's floating form, which may also be a truth value or an s32."""
    if result.type == "i1":
        return boolean(result)
    if result.type == "i32":
        return stored(result, S32)
    return floating(result)


class UnaryFunction(CatalogueNode):
    """Computes `name(x, alpha, beta)`. The inputs are x, and then those of alpha and beta that are given."""

    catalogue = UNARY

    def _computes_in_integers(self, dtype: DataType, operand_types: Sequence[DataType]) -> bool:
        """The parameters do not count here, since an integer form copes with floating ones."""
        return self.entry.integer_form is not None and not dtype.is_float and not operand_types[0].is_float

    def _float_parameters(self, mode: ComputeMode, present: Sequence[Source]) -> list[Value | float]:
        """Return each parameter that the function takes, as a float. One that is absent has its default."""
        pairs = zip(self._all_parameters(present), self.entry.defaults, strict=False)
        return [default if value is None else value.as_float(mode.float_register) for value, default in pairs]

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        entry = self.entry
        x, *parameters = inputs
        if entry.element_form is not None:
            return entry.element_form(mode.result, mode.float_register, x)
        float_result = None
        if entry.float_form is not None:
            arguments = x.as_float(mode.float_register), *self._float_parameters(mode, parameters)
            float_result = _as_element(entry.float_form(*arguments))
        if mode.in_integers and entry.integer_form is not None:
            # The integer form may fall back on the floating result. If not, that is dropped as dead code.
            taken = self._all_parameters(parameters)[: len(entry.defaults)]
            return entry.integer_form(x.as_element(), mode.result, float_result, *taken)
        assert float_result is not None
        return float_result


class UnaryGradient(UnaryFunction):
    """Multiplies a gradient by the slope of the function `name` at x, and gives NaN where x is NaN.

    The inputs are the gradient, x, and then those of alpha and beta that are given.
    """

    from_dst: bool  # whether x is the function's result, and not its argument

    @property
    def label(self) -> str:
        return f"{self.name}_backward"

    def _computes_in_integers(self, dtype: DataType, operand_types: Sequence[DataType]) -> bool:
        return False

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        gradient, x, *parameters = inputs
        slope = self.entry.slope_from_dst if self.from_dst else self.entry.slope
        assert slope is not None
        point = x.as_float(mode.float_register)
        product = gradient.as_float(mode.float_register) * slope(
            point, *self._float_parameters(mode, parameters)
        )
        return floating(select(point.is_nan(), point, product))


class BinaryFunction(CatalogueNode):
    """Computes `name(a, b)`. The two inputs broadcast."""

    catalogue = BINARY
    wrap: bool = False  # whether an integer result wraps into its dtype, rather than saturates
    _shape_and_maps = broadcast_inputs

    @property
    def always_narrows(self) -> bool:
        return self.wrap or super().always_narrows

    @property
    def wraps(self) -> bool:
        return self.wrap

    def _default_type(self, data: Sequence[ValueInfo]) -> DataType:
        dtype = super()._default_type(data)
        # A shift of bools is a number, as in NumPy.
        return S8 if dtype is BOOL and self.entry.second_is_integer else dtype

    def _computes_in_integers(self, dtype: DataType, operand_types: Sequence[DataType]) -> bool:
        if self.entry.integer_form is None:
            return False
        return super()._computes_in_integers(self.entry.result_type or dtype, operand_types)

    def lower(self, mode: ComputeMode, *inputs: Source) -> Element:
        entry = self.entry
        a, b = inputs
        if mode.in_integers and entry.integer_form is not None:
            # Integers are compared exactly even if the truth value is asked for as a float.
            integer_type = S64 if mode.result.is_float else mode.result
            return entry.integer_form(
                a.as_element(), b.as_element(), integer_type, self.wrap and integer_type is not BOOL
            )
        if entry.element_form is not None:
            return entry.element_form(mode.result, mode.float_register, a, b)
        assert entry.float_form is not None
        return _as_element(entry.float_form(a.as_float(mode.float_register), b.as_float(mode.float_register)))
