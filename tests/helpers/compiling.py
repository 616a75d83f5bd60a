"""Runs a PyTorch function through the back end, and compares it with eager PyTorch."""

import copy
import itertools
import weakref
from unittest import mock

import torch

import tilewise.torch
from tilewise.engines.cpu.engine import CpuEngine

# A graph from an earlier test or run would hide the work that a test looks at.
torch._functorch.config.enable_autograd_cache = False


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


def _temporaries_seen():
    """The profiler sees only tensors, so each buffer of ours on the host gets a tensor of its size."""
    allocate, alive = CpuEngine.allocate, weakref.WeakKeyDictionary()

    def with_a_tensor(engine, nbytes, *args):
        buffer = allocate(engine, nbytes, *args)
        alive[buffer] = torch.empty(nbytes, dtype=torch.uint8)
        return buffer

    return mock.patch.object(CpuEngine, "allocate", with_a_tensor)


def peak_bytes(device, function, *args):
    """Return the most memory that a call holds at once, beyond what was held before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function(*args)
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile, _temporaries_seen():
        function(*args)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
