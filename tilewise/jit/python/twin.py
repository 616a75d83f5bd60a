"""Writes a function's twin: a rewritten copy that does the same, but lets regions take over some steps.

The twin has each statement twice: as it was written, and *stepwise*, in the form of `steps.py`. The stepwise
form runs if the statement's gate passes, or if a region has already done part of it. This statement:

    y = fft(a * 2)

becomes the following, less a `try` around each gate, and with a `~` before each name that the twin adds:

    in_large_section = frame.next_step > 0 or frame.large_size(7281, False, a)  # the section's gate
    stepwise = in_large_section and (  # the statement's gate
        frame.next_step > 0 or frame.retry_step <= 4 and frame.gate_passes(7281, False, a)
    )
    if not stepwise:
        y = frame.follow(fft, False)(a * 2)
    elif frame.next_step <= 4:
        if frame.next_step <= 0:
            temporaries["~0"] = fft
        if frame.next_step <= 1:
            temporaries["~1"] = a
        if frame.next_step <= 2 and (frame.retry_step > 2 or frame.leaves_to_python(2)):
            temporaries["~2"] = temporaries.pop("~1") * 2
        if frame.next_step <= 3 and (frame.retry_step > 3 or frame.leaves_to_python(3)):
            temporaries["~3"] = frame.follow(temporaries.pop("~0"), True)(temporaries.pop("~2"))
        if frame.next_step <= 4:
            y = temporaries.pop("~3")

`frame` is a `frames.TwinFrame`. Its `leaves_to_python` runs any region that starts at a step, and moves
`next_step` past the steps that the region has done, so that the twin skips them.

A temporary is popped at its last use, so that NumPy can reuse its memory as it would have. A loop has its
body twice too: with gates, and as it was written. All the new code keeps the user's line numbers.
"""

from __future__ import annotations

import ast
import copy
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .callees import Namespace, names_library_member
from .gates import Gate, Section, split_into_sections, stays_small
from .paths import AccessPath
from .source import SCOPES, AstNode, FunctionNode, compile_like, nodes_in_scope, parse, with_body, with_fields
from .steps import FOREVER, Block, NameSet, Statement, Step, body_fields, header_field, is_temporary

FRAME = "~frame"  # the free variable through which a twin reaches its frame
RESULT = "~result"  # the temporary in which a region that runs a `return` leaves the value
RETURNED = sys.maxsize  # the frame's `next_step` after such a region

# Of a loop whose rounds may be queued: the number of its body's first step, the `end` of that block, and the
# loop's variable, or "" if nothing reads that. It is a plain tuple, as the twin holds it as a constant.
LoopBody = tuple[int, int, str]

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_Fragment = ast.AST | Sequence[ast.AST]  # what fills one placeholder of a template


class _TemplateFiller(ast.NodeTransformer):
    """Replaces a template's names in capitals by fragments, and gives each of its other names a `~`."""

    def __init__(self, fragments: Mapping[str, _Fragment]) -> None:
        self._fragments = fragments

    def visit_Name(self, node: ast.Name) -> _Fragment:
        return self._fragments[node.id] if node.id.isupper() else with_fields(node, id=f"~{node.id}")

    def visit_Expr(self, node: ast.Expr) -> _Fragment:
        """Let a placeholder that stands alone be replaced by statements."""
        return self.visit(node.value) if isinstance(node.value, ast.Name) else self.generic_visit(node)


def _statements(template: str, location: ast.AST, /, **fragments: _Fragment) -> list[ast.stmt]:
    """Return the statements of a filled template, at the source location of one of the user's nodes."""
    module = parse(template)
    for node in ast.walk(module):
        ast.copy_location(node, location)
    return _TemplateFiller(fragments).visit(module).body


def _expression(template: str, location: ast.AST, /, **fragments: _Fragment) -> ast.expr:
    """Return the expression of a filled template."""
    (statement,) = _statements(f"return {template}", location, **fragments)
    assert isinstance(statement, ast.Return) and statement.value
    return statement.value


class _StatementRewriter(ast.NodeTransformer):
    """Makes the calls of a statement follow their callees, and keeps its temporaries in their dict."""

    def __init__(self, namespace: Namespace, is_stepwise: bool, live_after: NameSet = frozenset()) -> None:
        self._namespace = namespace
        self._is_stepwise = is_stepwise
        self._live_after = live_after  # A temporary that is not among these is popped.

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, (*SCOPES, *_COMPREHENSIONS)) else super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.Call:
        may_be_helper = not names_library_member(node.func, self._namespace)
        self.generic_visit(node)
        if may_be_helper:
            node.func = _expression(f"frame.follow(CALLEE, {self._is_stepwise})", node.func, CALLEE=node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        """Let a step that reads one temporary at another do so by `masks.py`, if that one is a mask."""
        names = [x.id for x in (node.value, node.slice) if isinstance(x, ast.Name) and is_temporary(x.id)]
        self.generic_visit(node)
        if len(names) < 2 or not isinstance(node.ctx, ast.Load):
            return node
        applies = f"frame.indices_pay(temporaries[{names[0]!r}], temporaries[{names[1]!r}])"
        template = f"frame.take_selected(ARRAY, KEY) if {applies} else WRITTEN"
        return _expression(template, node, ARRAY=node.value, KEY=node.slice, WRITTEN=copy.deepcopy(node))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id == FOREVER:
            return _expression("frame.FOREVER", node)
        if not is_temporary(node.id):
            return node
        if isinstance(node.ctx, ast.Load) and node.id not in self._live_after:
            return _expression(f"temporaries.pop({node.id!r})", node)
        return with_fields(_expression(f"temporaries[{node.id!r}]", node), ctx=node.ctx)


def _probe(path: AccessPath, location: ast.AST) -> ast.expr:
    """Return an expression that finds the value at a path without running the user's code."""
    value: ast.expr = ast.copy_location(ast.Name(path.variable, ast.Load()), location)
    if path.names:
        names = ", ".join(map(repr, path.names))
        value = _expression(f"frame.peek(VALUE, {names})", location, VALUE=value)
    if path.key:
        value = _expression(f"frame.subarray(VALUE, frame.KEYS[{path.key}])", location, VALUE=value)
    return value


def _section_gate(section: Section) -> list[ast.stmt]:
    """Return the code that sets `in_large_section`."""
    gate = section.gate
    first, _ = section.statements[0]
    is_begun = f"frame.next_step > {first.steps[0].number}"
    if not gate.paths:
        return _statements(f"in_large_section = {is_begun} or frame.IS_FORCED", first.node)
    passes = f"frame.large_size({gate.threshold}, {gate.may_broadcast}, VALUES)"
    template = (
        f"try: in_large_section = {is_begun} or {passes}\nexcept frame.PROBE_ERRORS: in_large_section = True"
    )
    return _statements(template, first.node, VALUES=[_probe(path, first.node) for path in gate.paths])


def _statement_gate(statement: Statement, gate: Gate | None) -> list[ast.stmt]:
    """Return the code that sets `stepwise`."""
    node = statement.node
    is_begun = f"frame.next_step > {statement.steps[0].number}"
    if gate is None:
        return _statements(f"stepwise = in_large_section and {is_begun}", node)
    may_start = f"frame.retry_step <= {statement.steps[-1].number}"
    passes = f"frame.gate_passes({gate.threshold}, {gate.may_broadcast}, VALUES)"
    template = (
        f"try: stepwise = in_large_section and ({is_begun} or {may_start} and {passes})\n"
        "except frame.PROBE_ERRORS: stepwise = False"
    )
    return _statements(template, node, VALUES=[_probe(path, node) for path in gate.paths])


def _python_runs(step: Step) -> str:
    """Return the text of the condition under which Python runs a step, rather than a region."""
    is_pending = f"frame.next_step <= {step.number}"
    if not step.is_operation:
        return is_pending
    return f"{is_pending} and (frame.retry_step > {step.number} or frame.leaves_to_python({step.number}))"


def _has_nested_return(block: Block) -> bool:
    """Return whether a `return` stands inside one of a block's compound statements."""
    for statement in block.statements:
        if statement.blocks and any(isinstance(node, ast.Return) for node in nodes_in_scope(statement.node)):
            return True
    return False


class _TwinWriter:
    """Writes the twin's code for the blocks of one function."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace

    def _as_written(self, node: AstNode) -> AstNode:
        return _StatementRewriter(self._namespace, False).visit(copy.deepcopy(node))

    def _as_step(self, node: AstNode, live_after: NameSet = frozenset()) -> AstNode:
        return _StatementRewriter(self._namespace, True, live_after).visit(copy.deepcopy(node))

    def write_block(self, block: Block) -> list[ast.stmt]:
        code: list[ast.stmt] = []
        for section in split_into_sections(block.statements, self._namespace):
            code += _section_gate(section)
            for statement, gate in section.statements:
                code += _statement_gate(statement, gate)
                if statement.blocks:
                    code += self._write_compound(statement, gate)
                else:
                    code += self._write_simple(statement)
        if _has_nested_return(block):  # A region may have run it, and every later step has been skipped.
            template = f"if frame.next_step == {RETURNED}: return temporaries.pop({RESULT!r})"
            code += _statements(template, block.statements[-1].node)
        return code

    def _write_steps(self, steps: Sequence[Step], successors: Sequence[Step]) -> Iterator[ast.stmt]:
        """Yield the code of some steps. `successors` has the step after each, if its statement has one."""
        for step, successor in zip(steps, [*successors, None], strict=False):
            node = self._as_step(step.node, successor.live if successor else frozenset())
            yield from _statements(f"if {_python_runs(step)}: STEP", step.node, STEP=node)

    def _write_simple(self, statement: Statement) -> list[ast.stmt]:
        steps = statement.steps
        template = f"if not stepwise: WRITTEN\nelif frame.next_step <= {steps[-1].number}: STEPS"
        stepwise = list(self._write_steps(steps, steps[1:]))
        return _statements(template, statement.node, WRITTEN=self._as_written(statement.node), STEPS=stepwise)

    def _write_compound(self, statement: Statement, gate: Gate | None) -> list[ast.stmt]:
        """Return the steps of a compound statement's header, and then the statement with new blocks."""
        *header_steps, last_step = statement.steps
        written = statement.node
        node = copy.deepcopy(written)
        for (owner, field), block in zip(body_fields(node), statement.blocks, strict=True):
            setattr(owner, field, self.write_block(block))
        if isinstance(node, ast.If | ast.For):
            field = header_field(node)
            operand = self._as_step(getattr(last_step.node, field))
            header = self._as_written(getattr(written, field))
            either = _expression("OPERAND if stepwise else WRITTEN", header, OPERAND=operand, WRITTEN=header)
            setattr(node, field, either)
        if isinstance(node, ast.For) and isinstance(written, ast.For):
            trusts_gate = gate is not None and stays_small(written)
            node = _batched_loop(node, copy.deepcopy(written.body), _loop_body(statement), trusts_gate)
        elif isinstance(node, ast.AsyncFor):
            node.body[:0] = _statements("frame.next_step = frame.retry_step = 0", written)
        steps = list(self._write_steps(header_steps, statement.steps[1:]))
        code = _statements("if stepwise: STEPS", written, STEPS=steps) if steps else []
        return code + _statements(f"if not stepwise or {_python_runs(last_step)}: NODE", written, NODE=node)


def _loop_body(statement: Statement) -> LoopBody | None:
    """Return the body of a `for` loop, or None unless it has one variable, which a round does not change."""
    loop, block = statement.node, statement.blocks[0]
    assert isinstance(loop, ast.For)
    if not isinstance(loop.target, ast.Name):
        return None
    target, first_step = loop.target.id, block.steps[0].number
    if not any(target in live for live in (block.live_at_end, *(step.live for step in block.steps))):
        return first_step, block.end, ""
    names = (node for part in loop.body for node in ast.walk(part) if isinstance(node, ast.Name))
    is_assigned = any(name.id == target and not isinstance(name.ctx, ast.Load) for name in names)
    return None if is_assigned else (first_step, block.end, target)


def _batched_loop(
    loop: ast.For, written_body: list[ast.stmt], body: LoopBody | None, trusts_gate: bool
) -> ast.stmt:
    """Return a loop that takes its items in batches, each for the gated body or for the one as written.

        for batch in frame.batches(ITEMS, BODY):  # A batch is [items, whether to run the gated body].
            if batch.pop():
                for TARGET in batch.pop(): GATED_BODY
                else: continue
            else:
                for TARGET in batch.pop(): WRITTEN_BODY
                else: continue
            break  # which is reached only by a `break` in the body

    With `trusts_gate`, the gate of the loop's section has seen every array that could be large in the loop.
    If that gate fails, all the items are one batch for the body as written.
    """
    items = _expression("batch.pop()", loop.iter)
    next_batch = _statements("continue", loop)
    gated = with_fields(loop, iter=items, orelse=next_batch)
    written = with_fields(gated, body=written_body)
    batches = "(frame.batches if in_large_section else frame.one_batch)" if trusts_gate else "frame.batches"
    template = f"for batch in {batches}(ITEMS, {body!r}):\n if batch.pop(): GATED\n else: WRITTEN\n break"
    (outer,) = _statements(template, loop, ITEMS=loop.iter, GATED=gated, WRITTEN=written)
    return with_fields(outer, orelse=loop.orelse)


class _DeclarationRemover(ast.NodeTransformer):
    """Takes out `global` and `nonlocal`, which may stand only before any use of their names."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, SCOPES) else self.generic_visit(node)


def compile_twin(function: types.FunctionType, definition: FunctionNode, body: Block) -> types.CodeType:
    """Return the code of a function's twin. It has one more free variable, FRAME."""
    code = function.__code__
    nodes = list(nodes_in_scope(definition))

    # The closure of this lambda has a cell for each variable, through which regions read and assign it.
    mentioned = sorted({node.id for node in nodes if isinstance(node, ast.Name)} - {"super"})
    variables = ast.Tuple([ast.Name(name, ast.Load()) for name in mentioned], ast.Load())
    template = "temporaries = frame.temporaries\nframe.variables = lambda: VARIABLES"
    setup = _statements(template, definition, VARIABLES=variables)

    local_names = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    statements = _TwinWriter({**function.__globals__, **dict.fromkeys(local_names)}).write_block(body)
    declarations = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
    if declarations:  # They move to the top.
        statements = list(map(_DeclarationRemover().visit, statements))
    twin = with_body(definition, code.co_name, [*declarations, *setup, *statements])
    return compile_like(code, twin, extra_free_variables=[FRAME])
