"""Runs a PyTorch function through the back end, and compares it with eager PyTorch."""

import copy

import torch

import tilewise.torch


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="tilewise", fullgraph=True, **options)


def explained(function, *args, **kwargs):
    torch.compiler.reset()
    return tilewise.torch.explain(function, *args, **kwargs)


def _with_gradients(function, args):
    found = function(*args)
    leaves = [x for x in torch.utils._pytree.tree_leaves(found) if getattr(x, "requires_grad", False)]
    if leaves:
        sum(
            (x * torch.linspace(-1, 2, x.numel(), device=x.device).view(x.shape)).sum() for x in leaves
        ).backward()
    return found, args, [x.grad for x in args if getattr(x, "requires_grad", False)]


def assert_as_eager(fast, function, *args, **bounds):
    """The results, what has become of the arguments, and the gradients."""
    found, expected = (_with_gradients(each, copy.deepcopy(args)) for each in (fast, function))
    torch.testing.assert_close(found, expected, equal_nan=True, **bounds)
    return found[0]
