"""The call of a fused function itself, which is what `torch.compile` records.

Such a call reads what the function captures every time, so its graph may change between a forward pass and
its backward pass. Only tensors go from one to the other. So a call that needs gradients also returns a
**ticket**: a tensor with the number under which its graph and its captured values are kept. They are dropped
with the ticket's memory, which autograd frees as it does any other saved tensor.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..engines.calls.arguments import with_implicit_operands
from ..engines.calls.compiled import outs_of
from ..graphs.autograd import detached, needs_gradient, private_copy
from ..graphs.keys import local, write_key
from ..graphs.trace import OuterTracer, Trace
from ..memory.adapters import torch_internals
from ..memory.errors import GradientNeeded, InvalidArguments, Unimplemented
from ..primitives.graph.node import InputSpec
from .recorded_calls import GraphRun, RecordedCall
from .symbols import SymbolTable, infer_on_symbols

_CHANGED_CAPTURES = (
    "the captured tensors that need gradients are not those with which it was compiled; "
    "call torch.compiler.reset(), or pass them as arguments"
)


class CallableForm(Protocol):
    """A fused function with all of a call but its leaves, as `fuse/recording.py` gives it."""

    name: str

    def run(self, leaves: Sequence[Any], out: Any) -> Any: ...

    def run_a_trace(self, leaves: Sequence[Any], run: Callable[[Any], Any]) -> Any: ...

    def trace(self, specs: Sequence[InputSpec], outer: OuterTracer) -> tuple[Trace, bool]: ...

    def module_tensor(self, name: str) -> Any: ...

    def modules(self) -> Iterable[Any]: ...


def refuse_writes(writes_an_argument: object) -> None:
    """Refuse a fused function that writes an argument, since the tracer would not know of the write."""
    if writes_an_argument:
        raise Unimplemented("PyTorch cannot record a fused function that writes an argument")


def _version(tensor: torch.Tensor) -> int:
    return torch_internals.tensor_version.__get__(tensor)


class _KeptRun(NamedTuple):
    """What a ticket stands for. The run lacks the call's operands, since autograd saves those."""

    run: GraphRun
    versions: dict[int, int]  # of the captured tensors, by their places


_kept_runs: dict[int, _KeptRun] = {}
_ticket_numbers = itertools.count()


def _new_ticket(run: GraphRun) -> torch.Tensor:
    inputs, versions = list(run.inputs), {}
    for place, value in enumerate(inputs):
        if place in run.places:
            inputs[place] = None
        elif isinstance(value, torch.Tensor) and not value.is_inference():
            versions[place] = _version(value)
        else:  # Nothing would show a later write to any other array.
            inputs[place] = private_copy(value)
    number = next(_ticket_numbers)
    _kept_runs[number] = _KeptRun(run._replace(inputs=inputs), versions)
    ticket = torch.tensor(number, device="cpu")
    weakref.finalize(ticket.untyped_storage(), _kept_runs.pop, number)
    return ticket


@contextlib.contextmanager
def _replacing(modules: Iterable[Any], replacements: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Replace some parameters and buffers, given by their ids, as `torch.func.functional_call` does."""
    tables = [vars(module)[kind] for module in modules for kind in ("_parameters", "_buffers")]
    originals = [(table, name, x) for table in tables for name, x in table.items() if id(x) in replacements]
    for table, name, original in originals:
        table[name] = replacements[id(original)]
    try:
        yield
    finally:
        for table, name, original in originals:
            table[name] = original


class PythonCall(RecordedCall):
    """A call of a fused function. Its operands are its leaves, and then some tensors of its module.

    The function finds those by itself. They are operands so that PyTorch knows to ask for their gradients,
    and so that the function sees what the compiled code has put in their places or written to them.
    `module_tensors` says whether each needs a gradient, by its name.
    """

    def __init__(
        self, form: CallableForm, module_tensors: Mapping[str, bool], gradients_are_on: bool, has_ticket: bool
    ) -> None:
        self.form = form
        self._module_tensors = module_tensors
        self._gradients_are_on = gradients_are_on  # where the user's code makes the call
        self.has_ticket = self.needs_python = has_ticket

    def new_key(self) -> str:
        """Return a key that no other call has, as PyTorch's caches cannot see what the function captures."""
        description = f"the fused function {self.form.name}, as torch.compile calls it"
        return write_key({"call": "python", "function": local(self, description)})

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the leaves among the operands, and the module's tensors."""
        count = len(operands) - len(self._module_tensors)
        return operands[:count], operands[count:]

    def module_tensors(self) -> list[Any]:
        """Return the tensors that the module has now."""
        return list(map(self.form.module_tensor, self._module_tensors))

    def _with_module_tensors(self, tensors: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
        """Make the module hold these tensors for a while. Most often it does already."""
        replacements = {}
        for own, given, wants in zip(
            self.module_tensors(), tensors, self._module_tensors.values(), strict=True
        ):
            if given is not own or (self._gradients_are_on and own.requires_grad != wants):
                replacements[id(own)] = given.detach().requires_grad_(wants)
        return _replacing(self.form.modules(), replacements) if replacements else contextlib.nullcontext()

    @contextlib.contextmanager
    def _in_callers_mode(self) -> Iterator[None]:
        """Let the function see which tensors need gradients, though a custom operation is below autograd."""
        autograd = torch.DispatchKey.AutogradFunctionality
        with (
            torch.set_grad_enabled(self._gradients_are_on),
            torch_internals.set_key_excluded(autograd, False),
        ):
            yield

    def _have_their_gradients(self, captured: Sequence[Any]) -> bool:
        """Return whether the captured tensors that need gradients are just those among the operands."""
        found = {id(x) for x in captured if needs_gradient(x)}
        return not self._gradients_are_on or found == {
            id(x) for x in self.module_tensors() if x.requires_grad
        }

    def trace(self, operands: Sequence[Any], table: SymbolTable) -> tuple[Trace, bool]:
        leaves, _ = self.split(operands)
        with self._in_callers_mode(), self._with_module_tensors(self.module_tensors()):
            trace, is_single = self.form.trace(list(map(table.spec_of, leaves)), table)
            refuse_writes(trace.written_inputs)
            if not self._have_their_gradients([feed.value for feed in trace.feeds.values() if feed]):
                raise Unimplemented(
                    f"{self.form.name} captures a tensor that needs a gradient, and is not a parameter of "
                    "the module whose method it is; pass the tensor as an argument"
                )
        return trace, is_single

    def check_writing(self, operands: Sequence[Any]) -> None:
        infer_on_symbols(lambda table: bool(self.trace(operands, table)))

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        if not self._module_tensors:
            return self._run_on_leaves(operands, out)
        leaves, tensors = self.split(operands)
        with self._with_module_tensors(tensors):
            return self._run_on_leaves(leaves, out)

    def _run_on_leaves(self, leaves: Sequence[Any], out: Any) -> Any:
        if not self._gradients_are_on:
            return self.form.run(leaves, out)
        leaves = detached(leaves)
        with self._in_callers_mode():
            if self.has_ticket:
                return self.form.run_a_trace(leaves, lambda finished: self._run_and_keep(finished, leaves))
            returned = self.form.run(leaves, out)
        if any(map(needs_gradient, outs_of(returned))):
            raise GradientNeeded(f"{self.form.name}: {_CHANGED_CAPTURES}")
        return returned

    def _run_and_keep(self, finished: Any, leaves: Sequence[Any]) -> tuple[Any, torch.Tensor]:
        """Run a finished trace. Return what the function does, and a ticket."""
        refuse_writes(finished.graph.updates)
        inputs = with_implicit_operands(leaves, finished.graph.feeds)
        if not self._have_their_gradients(inputs[len(leaves) :]):
            raise GradientNeeded(f"{self.form.name}: {_CHANGED_CAPTURES}")
        captured_places = {id(value): place for place, value in enumerate(inputs) if place >= len(leaves)}
        places = [*range(len(leaves)), *(captured_places.get(id(x)) for x in self.module_tensors()), None]
        with torch.no_grad():
            returned = finished.as_returned(finished.differentiable.run(inputs))
            return returned, _new_ticket(GraphRun(finished.differentiable, inputs, places))

    def graph_run(self, operands: Sequence[Any]) -> GraphRun:
        kept = _kept_runs.get(int(operands[-1])) if self.has_ticket else None
        if kept is None:
            raise InvalidArguments(
                f"{self.form.name}: its forward pass was compiled without gradients, or a hook has replaced "
                "the scalar on the CPU that it saved"
            )
        inputs = list(kept.run.inputs)
        if any(_version(inputs[place]) != version for place, version in kept.versions.items()):
            raise InvalidArguments(
                f"{self.form.name}: a tensor that it captured has been modified by an inplace operation "
                "since the forward pass"
            )
        for operand, place in zip(operands, kept.run.places, strict=True):
            if place is not None:
                inputs[place] = operand
        return kept.run._replace(inputs=inputs)
