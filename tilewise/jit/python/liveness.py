"""Finds the names that are live at each step, by a backward pass. A region stores only those."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from .source import SCOPES, FunctionNode, nodes_in_scope
from .steps import Block, NameSet, Statement, body_fields

_DEFERRED_READERS = (*SCOPES, ast.GeneratorExp, ast.Nonlocal)  # may read a variable at any later time


class _LiveAtJumps(NamedTuple):
    """These names are live where control may go, other than to the next statement."""

    everywhere: NameSet  # because a closure, a handler or a `finally` may read them
    at_break: NameSet = frozenset()
    at_continue: NameSet = frozenset()


def _names_read(tree: ast.AST) -> Iterator[str]:
    """Yield the names that some code may read.

    The words in a call's string arguments count, since numexpr and pandas look those up in the frame.
    """
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target.id
        elif isinstance(node, ast.Call) and not isinstance(tree, ast.Raise):
            for argument in node.args:
                yield from _words_in_strings(argument)
        elif isinstance(node, ast.Nonlocal):
            yield from node.names


def _words_in_strings(tree: ast.expr) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\w+", node.value)


def _names_assigned(target: ast.expr) -> NameSet:
    if isinstance(target, ast.Tuple | ast.List):
        return frozenset().union(*map(_names_assigned, target.elts))
    return frozenset([target.id] if isinstance(target, ast.Name) else [])


def _names_read_by_header(compound: ast.stmt) -> NameSet:
    """Return the names that a compound statement reads, other than in its child statements."""
    nested = {id(statement) for owner, field in body_fields(compound) for statement in getattr(owner, field)}
    names: set[str] = set()
    for child in ast.iter_child_nodes(compound):
        if id(child) not in nested:
            names.update(_names_read(child))
    return frozenset(names)


def _live_before_simple(node: ast.stmt, live_after: NameSet, jumps: _LiveAtJumps) -> NameSet:
    if isinstance(node, ast.Break):
        return jumps.at_break
    if isinstance(node, ast.Continue):
        return jumps.at_continue
    if isinstance(node, ast.Return | ast.Raise):
        live_after = frozenset()
    elif isinstance(node, ast.Assign):
        live_after = live_after.difference(*map(_names_assigned, node.targets))
    return live_after.union(_names_read(node))


def _live_before_compound(statement: Statement, live_after: NameSet, jumps: _LiveAtJumps) -> NameSet:
    """Mark the blocks of a compound statement, and return the names that are live before its last step."""
    node, blocks = statement.steps[-1].node, statement.blocks
    header = _names_read_by_header(node)
    if isinstance(node, ast.For | ast.AsyncFor):
        body, else_clause = blocks
        live_at_top = _mark_block(else_clause, live_after, jumps) | header
        for _ in range(2):  # What one iteration reads is live at the end of the one before.
            body_jumps = _LiveAtJumps(jumps.everywhere, at_break=live_after, at_continue=live_at_top)
            live_at_top |= _mark_block(body, live_at_top, body_jumps) - _names_assigned(node.target)
        return live_at_top
    if isinstance(node, ast.If):
        return header.union(*(_mark_block(block, live_after, jumps) for block in blocks))
    # From any point of a `try` or a `with`, control may go to another clause or to what follows.
    in_later_clauses = (nested.node for block in blocks[1:] for nested in block.statements)
    everywhere = live_after.union(header, *jumps, *map(_names_read, in_later_clauses))
    clause_jumps = jumps._replace(everywhere=everywhere)
    return everywhere.union(*(_mark_block(block, everywhere, clause_jumps) for block in blocks))


def _mark_block(block: Block, live_after: NameSet, jumps: _LiveAtJumps) -> NameSet:
    """Fill in the live names of a block and its steps, and return those at its start."""
    live = block.live_at_end = live_after | jumps.everywhere
    block.live_at_return = jumps.everywhere
    for statement in reversed(block.statements):
        for step in reversed(statement.steps):
            if statement.blocks and step is statement.steps[-1]:
                live = _live_before_compound(statement, live, jumps)
            else:
                live = _live_before_simple(step.node, live, jumps)
            live = step.live = live | jumps.everywhere
    return live


def mark_live_names(function: FunctionNode, body: Block) -> None:
    """Fill in the live names of every step and block of a function."""
    captured: set[str] = set()
    for node in nodes_in_scope(function):
        if isinstance(node, _DEFERRED_READERS):
            captured.update(_names_read(node))
    _mark_block(body, frozenset(), _LiveAtJumps(everywhere=frozenset(captured)))
