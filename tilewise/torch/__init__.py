"""The back end of `torch.compile`. Importing this package registers it as "tilewise", as installing does.

A function takes these steps on its way to kernels:

1. `compiler.py` takes Dynamo's graph, and mends some calls in it (`corrections.py`). Unless AOTAutograd has
   the result in its cache (`graph_cache.py`), it traces the graph to ATen operations, of which some are
   decomposed (`decompositions.py`) or replaced (`substitutions.py`, `row_products.py`).
2. Some operations that stay with PyTorch get operands in better layouts (`products.py`, `convolutions.py`),
   and writes go back in place (`in_place.py`).
3. `eligibility.py` decides which operations are translated. Each needs a **rule** (`rules.py`), which adds
   the operation to a dataflow.
4. `grouping.py` gathers those into **regions**, and replaces each with one call (`regions.py`).
5. A region holds a **script**, which has its operations but no shapes. That is translated to a dataflow
   (`translation.py`) whenever the region is planned for new shapes.

`cuda_graphs.py` may then replay the whole graph. `custom_ops.py` serves the other direction, in which
PyTorch traces a call of one of our functions.
"""

from ..memory.adapters import torch_internals
from . import custom_ops  # noqa: F401, as a saved program needs the operations that it defines
from .compiler import backend
from .report import explain

__all__ = ["backend", "explain"]

if "tilewise" not in torch_internals.list_backends():  # Dynamo itself registers an entry point that it loads.
    torch_internals.register_backend(backend, name="tilewise")
