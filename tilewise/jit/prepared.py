"""Keeps what `jit` has worked out for a function: its twin, and the variants that were built at its steps."""

from __future__ import annotations

import types

from ..engines.calls.cache import Cache, Entry
from .python.liveness import mark_live_names
from .python.source import NoSource, body_of, definition_of
from .python.steps import cut_into_steps
from .python.twin import FRAME, compile_twin
from .regions.builder import BuildOptions, Variant, build_variant
from .regions.prologue import RegionInputs
from .regions.region import FrameState

_VARIANTS_KEPT = 16  # for one step
# A function that names one of these may see its own variables, of which a region stores only some.
_INTROSPECTIVE = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "breakpoint"}


class PreparedFunction(Entry):
    """A prepared function holds the twin of some code, and the variants at each of its steps."""

    def __init__(self, function: types.FunctionType, package: str, is_forced: bool) -> None:
        self.code = function.__code__
        self.package = package  # of the jitted function; its other functions count as helpers
        self.is_forced = is_forced
        self.twin: types.CodeType | None = None  # None if the function is to run as it is
        self.obstacle = ""  # why it has no twin
        self.has_source = True
        # These are by step number, with the latest used first.
        self._variants: dict[int, tuple[Variant, ...]] = {}
        self._queued_variants: dict[int, tuple[Variant, ...]] = {}
        try:
            definition = definition_of(function)
            if introspective := _INTROSPECTIVE.intersection(self.code.co_names):
                self.obstacle = f"it may look at its own variables, through {min(introspective)}"
                return
            body = cut_into_steps(body_of(definition))
            mark_live_names(definition, body)
            self.twin = compile_twin(function, definition, body)
        except NoSource as error:
            self.obstacle = str(error)
            self.has_source = False
        except (SyntaxError, RecursionError) as error:  # The twin nests more deeply than the function.
            if isinstance(error, SyntaxError) and "nested" not in error.msg:
                raise
            self.obstacle = "it is nested too deeply"
        else:
            self.frame_cell_index = self.twin.co_freevars.index(FRAME)  # in the twin's closure
            self._block_of_step = {step.number: block for block in body.walk() for step in block.steps}

    def variant_for(
        self, frame: FrameState, step_number: int, is_queued: bool = False
    ) -> tuple[Variant, RegionInputs | None]:
        """Return the variant whose guards a frame passes at a step, and the inputs of its region.

        A new variant is built if none passes. The inputs are None if even that one's guards then fail.
        """
        by_step = self._queued_variants if is_queued else self._variants
        variants = by_step.get(step_number, ())
        for variant in variants:
            inputs = variant.prologue(frame)
            if inputs is not None:
                if variant is not variants[0]:
                    others = (other for other in variants if other is not variant)
                    by_step[step_number] = variant, *others
                return variant, inputs
        block = self._block_of_step[step_number]
        variant = build_variant(
            frame, block, step_number, BuildOptions(self.package, self.is_forced, is_queued)
        )
        by_step[step_number] = variant, *variants[: _VARIANTS_KEPT - 1]
        return variant, variant.prologue(frame)


_prepared_functions = Cache[PreparedFunction]()


def prepare(function: types.FunctionType, package: str, is_forced: bool) -> PreparedFunction:
    """Return a function's prepared form, which all closures of its code share."""
    key = id(function.__code__), package, is_forced
    cached = _prepared_functions.get(key)
    return cached or _prepared_functions.add(key, PreparedFunction(function, package, is_forced))
