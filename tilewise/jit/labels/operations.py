"""Does Python's operations on labelled objects for the builder: attributes, items, operators and calls."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any, ClassVar

import numpy as np

from ..python.attributes import MISSING, UserObject, class_attribute
from ..regions import layouts, objects
from ..regions.labelled import Labelled
from ..regions.prologue import PythonTerm
from ..regions.tracer import Tracer
from ..regions.trees import leaves, map_leaves
from ..regions.values import Method, Number, Opaque, Traced, TracedArray, class_of, decline
from . import rules
from .chunks import LazyValue
from .labelling import Labelling, guard_equal, labelling_of
from .libraries import is_labelled_class, library_of
from .stand_ins import (
    ComputedNumber,
    Field,
    LabelledValue,
    Member,
    RollingWindows,
    Structure,
    Window,
    is_plain_type,
    member_of,
)

Arguments = tuple[Sequence[Traced], dict[str, Traced]]
Axes = dict[Hashable, tuple[int, UserObject]]  # for each dimension, its extent and its index or None

_METADATA = ("attrs", "dims", "dtype", "name", "ndim", "shape", "size")
_ROLLING_REDUCTIONS = ("sum", "mean", "var", "std", "min", "max")
_ON_BARE_ARRAYS = (np.where, np.select)  # which convert a labelled operand to an array


def call_method(name: str, owner: UserObject, /, *args: object, **kwargs: object) -> UserObject:
    return getattr(owner, name)(*args, **kwargs)


def _is_library_ufunc(callee: UserObject) -> bool:
    """Return whether a callee is an elementwise ufunc of NumPy's or SciPy's, with one result."""
    if type(callee) is not np.ufunc or callee.signature or callee.nout != 1:
        return False
    modules = (np, sys.modules.get("scipy.special"))
    return any(getattr(module, callee.__name__, None) is callee for module in modules)


def _name_of_method(callee: types.MethodType) -> str | None:
    """Return the name under which the class of a method's object has the method."""
    name = getattr(callee.__func__, "__name__", "")
    return name if class_attribute(type(callee.__self__), name) is callee.__func__ else None


class LabelledLibrary:
    """A labelled library is the adapter of xarray, pandas or Dask.

    A subclass gives the tables of rules, and the methods on real objects. Those run in the prologue or the
    epilogue. The other methods trace.
    """

    name: str
    member_class: type  # of the columns or variables of its containers
    methods: ClassVar[Mapping[str, rules.FieldRule]] = {}
    functions: ClassVar[Mapping[int, rules.FieldRule]] = {}  # by the id of the callee, beside the ufuncs
    array_attributes: tuple[str, ...] = ()  # that give the array of a field
    rolling_ddof = 0

    def options(self) -> Hashable:
        """Return the settings of the library on which a result may depend."""
        return None

    def fields(self, value: UserObject) -> dict[Hashable, Field]:
        """Return the fields of a real object, without loading or converting their arrays."""
        raise NotImplementedError

    def array(self, value: UserObject, key: Hashable) -> UserObject:
        """Return the array of a field, if the object has a `structure`."""
        return self.fields(value)[key].data

    def structure(self, value: UserObject) -> Structure | None:
        """Return the structure of a real object, or None if no kernel can read its fields."""
        raise NotImplementedError

    def merged_axes(self, axes: Axes | None, value: UserObject) -> Axes | None:
        """Return some axes and those of a real object, or None if the library would have to align them."""
        return {}

    def has_member(self, owner: UserObject, key: str, is_attribute: bool) -> bool:
        """Return whether an item or an attribute of a real object is just one of its members."""
        return False

    def miniature(self, kind: type, structure: Structure) -> UserObject:
        """Return a miniature that has no labels."""
        raise NotImplementedError

    def class_for(self, miniature: UserObject) -> type:
        """Return the class of the object that a miniature is of."""
        return type(miniature)

    def labels_key(self, operands: Sequence[UserObject]) -> Hashable:
        """Return all that `labelled_miniatures` takes from some operands, or raise `UnknownLabels`."""
        return None

    def labelled_miniatures(
        self, structures: Sequence[tuple[type, Structure]], operands: Sequence[UserObject]
    ) -> list[UserObject]:
        """Return a miniature of each operand, with its labels."""
        return [self.miniature(kind, structure) for kind, structure in structures]

    def template(self, result: UserObject, miniatures: Sequence[UserObject], members: Set[int]) -> object:
        """Return a miniature result's labels in terms of the operands', of which some are `members`."""
        return None

    def assemble(self, labels: tuple[Any, Sequence[UserObject]], *arrays: UserObject) -> UserObject:
        """Return a result. `labels` are its template and the real operands."""
        raise NotImplementedError

    def window(self, value: LabelledValue, /, *args: Traced, **kwargs: Traced) -> tuple[Window, Arguments]:
        """Return the window of a call of `rolling`, and the arguments of a like call for a miniature."""
        decline(".rolling() has no rule")

    def shrunk(self, name: str, args: Sequence[Traced], kwargs: dict[str, Traced]) -> Arguments:
        """Return the arguments of a method with any count among them made to fit a miniature."""
        return args, kwargs

    def operate(self, tracer: Tracer, python: Callable[..., Any], operands: Sequence[Traced]) -> Traced:
        """Return the result of an operator, or of a ufunc, that has a labelled operand."""
        if python is operator.matmul:
            decline("a product of labelled operands has no rule")
        return self.apply(tracer, python, rules.elementwise(python), operands, {})

    def real_term(self, tracer: Tracer, value: Traced) -> PythonTerm | None:
        """Return the term of a real object or of a member, and None for a result."""
        if type(value) is Member:
            return tracer.prologue.derive(member_of, value.owner, value.key)
        return value.term if type(value) is Opaque else None

    def operand(self, tracer: Tracer, value: Traced) -> Traced:
        """Return an argument as `apply` takes it: a `LabelledValue`, or what the rules of NumPy take."""
        if isinstance(value, Labelled) or is_labelled_class(class_of(value)):
            library = value.library if isinstance(value, Labelled) else library_of(class_of(value))
            if library is not self:
                decline("its operands are of two libraries")
            labelling, term = labelling_of(tracer, self), self.real_term(tracer, value)
            return value if term is None else labelling.operand(term)
        value = objects.resolve_opaque(tracer, value)
        for leaf in leaves(value):
            if callable(leaf) and leaf not in (bool, int, float) and not issubclass(leaf, np.generic):
                decline("the library would call an operand")
        return value

    def item(self, tracer: Tracer, owner: Traced, key: Traced, is_attribute: bool = False) -> Traced:
        """Return a column or a variable by its name."""
        if class_of(key) is not str:
            decline(f"{self.name} takes this item")
        term = self.real_term(tracer, owner)
        name = key.term if type(key) is Opaque else key
        if term is not None:
            if not tracer.prologue.guard(self.has_member, term, name, is_attribute):
                decline(f"{self.name} takes this {'attribute' if is_attribute else 'item'}")
            return Member(self, term, name)
        name = objects.resolve_opaque(tracer, key)
        if type(owner) is not LabelledValue or name not in owner.fields:
            decline(f"{self.name} takes this {'attribute' if is_attribute else 'item'}")
        miniature = tracer.labelling.record(operator.getitem, [owner.miniature, name], {})
        variable = LabelledValue(self, miniature, {None: owner.fields[name]})
        variable.obstacle = "a variable shares its attributes with a Dataset that is not yet stored"
        return variable

    def attribute(self, tracer: Tracer, owner: Traced, name: str) -> Traced:
        """Return `owner.name`."""
        if type(owner) is ComputedNumber:
            decline("Python needs a value that a kernel computes")
        member = class_attribute(class_of(owner), name)
        if type(member) is types.FunctionType:
            return Method(owner, name)
        if member is MISSING:
            return self.item(tracer, owner, name, is_attribute=True)
        term = self.real_term(tracer, owner)
        if name in self.array_attributes:
            return self.bare_array(tracer, owner, name)
        if name not in _METADATA or term is None or (name == "attrs" and type(owner) is Member):
            decline(f".{name} has no rule")
        return tracer.stand_in_for(tracer.prologue.derive(getattr, term, name))

    def bare_array(self, tracer: Tracer, owner: Traced, name: str = "") -> Traced:
        """Return an object's only array, as its attribute `name` gives it, or else as NumPy reads it."""
        term = self.real_term(tracer, owner)
        if term is None:
            fields = owner.fields if type(owner) is LabelledValue else {}
            if None not in fields or type(fields[None].data) is not TracedArray:
                decline(f"{self.name} must give its array")
            return fields[None].data
        structure = guard_equal(tracer.prologue, self.structure, term)
        if structure is None or structure[0].key is not None or structure[0].is_lazy:
            decline(f"{self.name} must give its array")
        if name:
            return tracer.stand_in_for(tracer.prologue.derive_fresh(getattr, term, name))
        return tracer.stand_in_for(tracer.prologue.derive(self.array, term, None))

    def has_rule(self, callee: UserObject) -> bool:
        is_bare = any(callee is function for function in _ON_BARE_ARRAYS)
        return is_bare or id(callee) in self.functions or _is_library_ufunc(callee)

    def call(
        self, tracer: Tracer, function: Any, args: Sequence[Traced], kwargs: dict[str, Traced]
    ) -> Traced:
        """Return the result of a function that `has_rule`, and that has a labelled argument."""
        if id(function) in self.functions:
            return self.apply(tracer, function, self.functions[id(function)], args, kwargs)
        if function in _ON_BARE_ARRAYS:

            def bare(leaf: Traced) -> Traced:
                if not is_labelled_class(class_of(leaf)):
                    return objects.resolve_opaque(tracer, leaf)
                return library_of(class_of(leaf)).bare_array(tracer, leaf)

            return tracer.call(function, *map_leaves(bare, args), **map_leaves(bare, kwargs))
        if kwargs or len(args) != function.nin:
            decline("a ufunc on labelled operands has options")
        return self.operate(tracer, function, args)

    def call_bound(
        self, tracer: Tracer, callee: PythonTerm, args: Sequence[Traced], kwargs: dict[str, Traced]
    ) -> Traced:
        """Return the result of a method that Python has looked up in a step before the region."""
        name = tracer.prologue.guard(_name_of_method, callee)
        owner = tracer.stand_in_for(tracer.prologue.derive(getattr, callee, "__self__"))
        return self.call_method(tracer, Method(owner, name or "this method"), args, kwargs)

    def call_method(
        self, tracer: Tracer, method: Method, args: Sequence[Traced], kwargs: dict[str, Traced]
    ) -> Traced:
        """Return the result of a method of a labelled object, or of its windows."""
        owner, name = method
        function = functools.partial(call_method, name)
        if type(owner) is RollingWindows:
            if name not in _ROLLING_REDUCTIONS or args or kwargs:
                decline(f"this .{name}() of windows has no rule")
            rule = functools.partial(rules.rolling, name=name, window=owner.window, ddof=self.rolling_ddof)
            miniature = tracer.labelling.record(function, [owner.miniature], {})
            return self.result(tracer.labelling, miniature, rule, [owner.source], {})
        if name == "rolling":
            source = self.operand(tracer, owner)
            args, kwargs = tracer.pinned(objects.resolve_opaque(tracer, (args, kwargs)))
            window, (args, kwargs) = self.window(source, *args, **kwargs)
            miniature = tracer.labelling.record(function, [source.miniature, *args], kwargs)
            return RollingWindows(source, miniature, window)
        if name not in self.methods:
            decline(f".{name}() has no rule")
        return self.apply(tracer, function, self.methods[name], [owner, *args], kwargs, name)

    def apply(
        self,
        tracer: Tracer,
        function: Callable[..., Any],
        rule: rules.FieldRule,
        args: Sequence[Traced],
        kwargs: dict[str, Traced],
        method_name: str = "",
    ) -> Traced:
        """Let the library make a call on miniatures, and return the result whose fields a rule computes."""
        try:
            inspect.signature(rule).bind(None, *args, **kwargs)
        except TypeError:
            decline("it has no rule with these arguments")
        args = [self.operand(tracer, arg) for arg in args]
        kwargs = {name: self.operand(tracer, arg) for name, arg in kwargs.items()}
        if not any(type(arg) is LabelledValue for arg in (*args, *kwargs.values())):
            decline("Python needs a value that a kernel computes")
        small = self.shrunk(method_name, *map_leaves(_in_miniature, (args, kwargs)))
        miniature = tracer.labelling.record(function, *small)
        return self.result(tracer.labelling, miniature, rule, args, kwargs)

    def result(
        self,
        labelling: Labelling,
        miniature: PythonTerm,
        rule: rules.FieldRule,
        args: Sequence[Traced],
        kwargs: dict[str, Traced],
    ) -> Traced:
        """Return the stand-in of a result that the library has given in miniature."""
        assert labelling.axes is not None
        if not is_labelled_class(self.class_for(miniature.value)):
            decline(f"{self.name} gives no labelled result")
        examples = self.fields(miniature.value)
        operands = [arg for arg in (*args, *kwargs.values()) if type(arg) is LabelledValue]
        if any(None not in x.fields and x.fields.keys() != examples.keys() for x in operands):
            decline("its operands have different variables")
        fields = {}
        for key, (dims, example) in examples.items():
            if type(example) is not np.ndarray or not is_plain_type(example.dtype):
                decline(f"no kernel gives {example.dtype}")
            self.check_is_new(example, operands)
            target = rules.FieldTarget(labelling.tracer, labelling.axes, dims, example.dtype, example.shape)
            field_args, field_kwargs = map_leaves(functools.partial(_field_of, key), (args, kwargs))
            data = rule(target, *field_args, **field_kwargs)
            fields[key] = Field(dims, _as_new_array(data, example, [*field_args, *field_kwargs.values()]))
        return LabelledValue(self, miniature, fields)

    def check_is_new(self, example: UserObject, operands: Sequence[LabelledValue]) -> None:
        """Decline a call for which the library gives a view of an operand, as its miniature shows."""
        fields = (field for x in operands for field in self.fields(x.miniature.value).values())
        if not example.flags.writeable or any(np.may_share_memory(example, data) for _, data in fields):
            decline(f"{self.name} gives a view")


def _in_miniature(value: Traced) -> UserObject:
    """Return what stands for an argument in a call on miniatures."""
    if type(value) is LabelledValue:
        return value.miniature
    if type(value) is ComputedNumber:
        return value.python_class(1)
    if type(value) is not TracedArray:
        return value.term.value if type(value) is Number else value
    layout = value.layout
    if layout is None or not is_plain_type(value.dtype):
        decline("no rule takes this array beside a labelled one")
    ranks = zip(layout, value.coarse_shape, strict=True)
    example = layouts.miniature(tuple(layouts.UNIT if n == 1 else rank for rank, n in ranks), value.dtype)
    example[...] = 1
    return example[()] if value.is_scalar else example


def _field_of(key: Hashable, value: Traced) -> Traced:
    """Return an argument as a rule takes it for one field of the result."""
    if type(value) is LabelledValue:
        return value.fields[None if None in value.fields else key]
    return value


def _as_new_array(data: Traced, example: UserObject, args: Sequence[Traced]) -> Traced:
    """Return the result of a rule as an array of its own, in the type and layout that the library gives."""
    if type(data) is Number:  # NumPy has made a scalar in the prologue.
        data = data.tracer.call_in_prologue(np.asarray, [data], {})
    if (data.dtype, data.ndim) != (example.dtype, example.ndim):
        decline("the library gives another type than NumPy")
    arrays = [arg.data if type(arg) is Field else arg for arg in args]
    if type(data) is LazyValue:
        if not data.ndim or any(data is array for array in arrays):
            decline("Dask has nothing to fuse")
        return data
    if data.is_real and not any(type(x) is TracedArray and x.storage is data.storage for x in arrays):
        return data
    data = data.detached()
    data.storage.layout = layouts.layout_of(example)
    return data
