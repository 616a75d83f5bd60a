"""The back end of `torch.compile`. Importing this registers it as "tilewise", as installing does."""

from ..memory.adapters import torch_internals
from .compiler import backend
from .report import explain

__all__ = ["backend", "explain"]

if "tilewise" not in torch_internals.list_backends():  # Dynamo itself registers an entry point that it loads
    torch_internals.register_backend(backend, name="tilewise")
