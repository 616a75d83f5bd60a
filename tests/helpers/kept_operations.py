"""Tells which operations of a function the back end leaves to PyTorch."""

import functools

import torch

from tilewise.torch import compiler, grouping, report


def kept(function, *args):
    """Their names, forward and then backward, without views."""
    nodes = []
    backend = functools.partial(
        compiler.compile_through_autograd,
        observe=lambda _, graph: nodes.extend(grouping.Grouping(graph).kept),
    )
    torch.compiler.reset()
    torch.compile(function, backend=backend)(*args)
    return [report._operation_name(node) for node in nodes if report._does_work(node)]
