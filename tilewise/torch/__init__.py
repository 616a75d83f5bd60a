"""The back end of `torch.compile`. Importing this registers it as "tilewise", as installing does."""

import torch._dynamo

from .compiler import backend
from .report import explain

__all__ = ["backend", "explain"]

if "tilewise" not in torch._dynamo.list_backends():  # Dynamo itself registers an entry point that it loads
    torch._dynamo.register_backend(backend, name="tilewise")
