"""Writes a function's twin, which does the same but lets regions take over some of its steps.

The twin has each statement twice. The cold one is as it was written. The warm one goes step by step, and runs
if the statement's gate passes, or if a region has done part of it. For `y = fft(a * 2)` the twin has:

    ~near = ~frame.at > 0 or ~frame.large_size(4096, False, a)  # once for a section
    ~warm = ~near and (~frame.at > 0 or ~frame.quiet <= 4 and ~frame.passes(4096, False, a))
    if not ~warm:
        y = ~frame.follow(fft)(a * 2)
    elif ~frame.at <= 4:
        if ~frame.at <= 0: ~temporaries["~0"] = fft
        if ~frame.at <= 1: ~temporaries["~1"] = a
        if ~frame.at <= 2 and (~frame.quiet > 2 or ~frame.leaves(2)):
            ~temporaries["~2"] = ~temporaries.pop("~1") * 2
        ...

A temporary is popped at its last use, so that NumPy can reuse its memory as it would have. A loop has its
body twice too, and the cold one has no gates. All keep the user's line numbers. `~frame` is in `frames.py`.
"""

from __future__ import annotations

import ast
import copy
import sys
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .gates import Gate, Path, Section, is_library_function, sections, stays_small
from .source import SCOPES, FunctionNode, compile_like, own_nodes, with_body
from .steps import FOREVER, Block, Statement, Step, bodies, changed, is_temporary

FRAME = "~frame"
RESULT = "~result"  # the temporary in which a region leaves what the function returns
RETURNED = sys.maxsize  # where such a region leaves the frame
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class _Filler(ast.NodeTransformer):
    """Fills a template's capitals with nodes, and gives its other names a `~`, which no user's name has."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts

    def visit_Name(self, node: ast.Name) -> Any:
        return self._parts[node.id] if node.id.isupper() else changed(node, id=f"~{node.id}")

    def visit_Expr(self, node: ast.Expr) -> Any:
        return self.visit(node.value) if isinstance(node.value, ast.Name) else self.generic_visit(node)


def _code(template: str, place: ast.AST, /, **parts: Any) -> list[Any]:
    """Return the statements of a template, at the place of one of the user's nodes."""
    module = ast.parse(template)
    for node in ast.walk(module):
        ast.copy_location(node, place)
    return _Filler(parts).visit(module).body


def _expression(template: str, place: ast.AST, /, **parts: Any) -> ast.expr:
    return _code(f"return {template}", place, **parts)[0].value


class _StatementRewriter(ast.NodeTransformer):
    """Makes the calls of a statement follow their callees, and keeps its temporaries in their dict."""

    def __init__(self, names: Mapping[str, Any], is_warm: bool, live: frozenset[str] = frozenset()) -> None:
        self._names, self._is_warm, self._live = names, is_warm, live

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, (*SCOPES, *_COMPREHENSIONS)) else super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        is_followed = not is_library_function(node.func, self._names)
        self.generic_visit(node)
        if is_followed:
            node.func = _expression(f"frame.follow(CALLEE, {self._is_warm})", node.func, CALLEE=node.func)
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id == FOREVER:
            return _expression("frame.FOREVER", node)
        if not is_temporary(node.id):
            return node
        if isinstance(node.ctx, ast.Load) and node.id not in self._live:
            return _expression(f"temporaries.pop({node.id!r})", node)
        return changed(_expression(f"temporaries[{node.id!r}]", node), ctx=node.ctx)


def _look_up(path: Path, place: ast.AST) -> ast.expr:
    found: ast.expr = ast.copy_location(ast.Name(path.variable, ast.Load()), place)
    if path.names:
        found = _expression(f"frame.peek(ROOT, {', '.join(map(repr, path.names))})", place, ROOT=found)
    return _expression(f"frame.part(ROOT, frame.KEYS[{path.key}])", place, ROOT=found) if path.key else found


def _arguments(gate: Gate) -> str:
    return f"{gate.elements}, {gate.spreads}, ALL"


def _section_gate(section: Section) -> list[ast.stmt]:
    first = section.statements[0][0]
    is_begun = f"frame.at > {first.steps[0].number}"
    if not section.gate.paths:
        return _code(f"near = {is_begun} or frame.IS_FORCED", first.node)
    template = (
        f"try: near = {is_begun} or frame.large_size({_arguments(section.gate)})\n"
        "except frame.MISSING: near = True"
    )
    return _code(template, first.node, ALL=[_look_up(path, first.node) for path in section.gate.paths])


def _statement_gate(statement: Statement, gate: Gate | None) -> list[ast.stmt]:
    is_begun, last = f"frame.at > {statement.steps[0].number}", statement.steps[-1].number
    if gate is None:
        return _code(f"warm = near and {is_begun}", statement.node)
    template = (
        f"try: warm = near and ({is_begun} or frame.quiet <= {last} and frame.passes({_arguments(gate)}))\n"
        "except frame.MISSING: warm = False"
    )
    return _code(template, statement.node, ALL=[_look_up(path, statement.node) for path in gate.paths])


class _TwinWriter:
    def __init__(self, names: Mapping[str, Any]) -> None:
        self._names = names

    def _cold(self, node: Any) -> Any:
        return _StatementRewriter(self._names, False).visit(copy.deepcopy(node))

    def _warm(self, node: Any, live: frozenset[str] = frozenset()) -> Any:
        return _StatementRewriter(self._names, True, live).visit(copy.deepcopy(node))

    def block(self, block: Block) -> list[ast.stmt]:
        found: list[ast.stmt] = []
        for section in sections(block.statements, self._names):
            found += _section_gate(section)
            for statement, gate in section.statements:
                found += _statement_gate(statement, gate)
                found += self._compound(statement, gate) if statement.blocks else self._simple(statement)
        nested = (node for each in block.statements if each.blocks for node in own_nodes(each.node))
        if any(isinstance(node, ast.Return) for node in nested):
            template = f"if frame.at == {RETURNED}: return temporaries.pop({RESULT!r})"
            found += _code(template, block.statements[-1].node)
        return found

    def _steps(self, steps: Sequence[Step], later: Sequence[Step]) -> Iterable[ast.stmt]:
        for step, following in zip(steps, [*later, None], strict=False):
            node = self._warm(step.node, following.live if following else frozenset())
            yield from _code(f"if {_is_left(step)}: STEP", step.node, STEP=node)

    def _simple(self, statement: Statement) -> list[ast.stmt]:
        steps = statement.steps
        template = f"if not warm: COLD\nelif frame.at <= {steps[-1].number}: WARM"
        warm = list(self._steps(steps, steps[1:]))
        return _code(template, statement.node, COLD=self._cold(statement.node), WARM=warm)

    def _compound(self, statement: Statement, gate: Gate | None) -> list[ast.stmt]:
        *header, last = statement.steps
        written: Any = statement.node
        node = copy.deepcopy(written)
        for (owner, field), block in zip(bodies(node), statement.blocks, strict=True):
            setattr(owner, field, self.block(block))
        if isinstance(node, ast.If | ast.For):
            field = "test" if isinstance(node, ast.If) else "iter"
            warm, cold = self._warm(getattr(last.node, field)), self._cold(getattr(written, field))
            setattr(node, field, _expression("WARM if warm else COLD", cold, WARM=warm, COLD=cold))
        if isinstance(node, ast.For):
            node = _in_rounds(node, copy.deepcopy(written.body), bool(gate) and stays_small(written))
        elif isinstance(node, ast.AsyncFor):
            node.body[:0] = _code("frame.at = frame.quiet = 0", written)
        steps = list(self._steps(header, statement.steps[1:]))
        found = _code("if warm: STEPS", written, STEPS=steps) if steps else []
        return found + _code(f"if not warm or {_is_left(last)}: NODE", written, NODE=node)


def _is_left(step: Step) -> str:
    is_undone = f"frame.at <= {step.number}"
    if not step.is_operation:
        return is_undone
    return f"{is_undone} and (frame.quiet > {step.number} or frame.leaves({step.number}))"


def _in_rounds(loop: ast.For, cold: list[ast.stmt], is_gated: bool) -> ast.stmt:
    """Return a loop that takes its items in runs, each for the warm body or for the cold one.

    If it `is_gated`, the gate of its section has seen every array that could be large in it.
    """
    items, more = _expression("run.pop()", loop.iter), _code("continue", loop)
    warm_loop, cold_loop = (changed(loop, iter=items, body=body, orelse=more) for body in (loop.body, cold))
    runs = "(frame.runs if near else frame.cold_run)" if is_gated else "frame.runs"
    template = f"for run in {runs}(ITEMS):\n if run.pop(): WARM\n else: COLD\n break"
    (outer,) = _code(template, loop, ITEMS=loop.iter, WARM=warm_loop, COLD=cold_loop)
    return changed(outer, orelse=loop.orelse)


class _Undeclared(ast.NodeTransformer):
    """Takes out `global` and `nonlocal`, which may stand only before any use of their names."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, SCOPES) else self.generic_visit(node)


def compile_twin(function: types.FunctionType, definition: FunctionNode, body: Block) -> types.CodeType:
    """Return the code of a function's twin. It has one more free variable, FRAME."""
    code, nodes = function.__code__, list(own_nodes(definition))
    declarations = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
    mentioned = sorted({node.id for node in nodes if isinstance(node, ast.Name)} - {"super"})
    # The closure of this lambda has a cell for each variable, through which regions read and assign it.
    variables = ast.Tuple([ast.Name(name, ast.Load()) for name in mentioned], ast.Load())
    template = "temporaries = frame.temporaries\nframe.variables = lambda: VARIABLES"
    prologue = _code(template, definition, VARIABLES=variables)
    local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    statements = _TwinWriter({**function.__globals__, **dict.fromkeys(local)}).block(body)
    if declarations:
        statements = list(map(_Undeclared().visit, statements))
    twin = with_body(definition, code.co_name, [*declarations, *prologue, *statements])
    return compile_like(code, twin, free=[FRAME])
