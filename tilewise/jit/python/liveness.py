"""Finds the names that are live at each step. A region stores only those."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from .source import SCOPES, FunctionNode, own_nodes
from .steps import Block, Statement, bodies

NameSet = frozenset[str]


class _Exits(NamedTuple):
    """What is live where control may go, other than to the next statement."""

    anywhere: NameSet  # for a closure, a handler or a `finally`
    at_break: NameSet = frozenset()
    at_continue: NameSet = frozenset()


def _reads(node: ast.AST) -> Iterator[str]:
    """Yield the names that a node may read. Those in a string count, as numexpr and pandas look them up."""
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and not isinstance(each.ctx, ast.Store):
            yield each.id
        elif isinstance(each, ast.AugAssign) and isinstance(each.target, ast.Name):
            yield each.target.id
        elif isinstance(each, ast.Call) and not isinstance(node, ast.Raise):
            for argument in each.args:
                yield from _words(argument)
        elif isinstance(each, ast.Nonlocal):
            yield from each.names


def _words(node: ast.expr) -> Iterator[str]:
    for each in ast.walk(node):
        if isinstance(each, ast.Constant) and isinstance(each.value, str):
            yield from re.findall(r"\w+", each.value)


def _assigned(target: ast.expr) -> NameSet:
    if isinstance(target, ast.Tuple | ast.List):
        return frozenset().union(*map(_assigned, target.elts))
    return frozenset([target.id] if isinstance(target, ast.Name) else [])


def _header_reads(node: ast.stmt) -> NameSet:
    inside = {id(each) for owner, field in bodies(node) for each in getattr(owner, field)}
    parts = (each for each in ast.iter_child_nodes(node) if id(each) not in inside)
    return frozenset(name for part in parts for name in _reads(part))


def _before_simple(node: ast.stmt, after: NameSet, exits: _Exits) -> NameSet:
    if isinstance(node, ast.Break):
        return exits.at_break
    if isinstance(node, ast.Continue):
        return exits.at_continue
    if isinstance(node, ast.Return | ast.Raise):
        after = frozenset()
    elif isinstance(node, ast.Assign):
        after = after.difference(*map(_assigned, node.targets))
    return after.union(_reads(node))


def _before_compound(statement: Statement, after: NameSet, exits: _Exits) -> NameSet:
    node, blocks = statement.steps[-1].node, statement.blocks
    header = _header_reads(node)
    if isinstance(node, ast.For | ast.AsyncFor):
        body, otherwise = blocks
        top = _before(otherwise, after, exits) | header
        for _ in range(2):  # what one round reads is live at the end of the round before
            top |= _before(body, top, _Exits(exits.anywhere, after, top)) - _assigned(node.target)
        return top
    if isinstance(node, ast.If):
        return header.union(*(_before(block, after, exits) for block in blocks))
    # From any point of a `try` or a `with`, control may go to another clause or to what follows.
    clauses = (each.node for block in blocks[1:] for each in block.statements)
    anywhere = after.union(header, *exits, *map(_reads, clauses))
    return anywhere.union(*(_before(block, anywhere, exits._replace(anywhere=anywhere)) for block in blocks))


def _before(block: Block, after: NameSet, exits: _Exits) -> NameSet:
    """Fill in the live names of a block's steps, and return those at its start."""
    live = block.live_at_end = after | exits.anywhere
    block.live_at_return = exits.anywhere
    for statement in reversed(block.statements):
        for step in reversed(statement.steps):
            if statement.blocks and step is statement.steps[-1]:
                live = _before_compound(statement, live, exits)
            else:
                live = _before_simple(step.node, live, exits)
            live = step.live = live | exits.anywhere
    return live


def mark_live_names(function: FunctionNode, body: Block) -> None:
    """Fill in the live names of every step and block of a function."""
    deferred = (*SCOPES, ast.GeneratorExp, ast.Nonlocal)  # what may read a variable at any later time
    captured = (name for node in own_nodes(function) if isinstance(node, deferred) for name in _reads(node))
    _before(body, frozenset(), _Exits(frozenset(captured)))
