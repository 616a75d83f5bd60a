"""The path from a caller's arrays to a kernel launch.

A call is served by the first of these that applies. Each is slower than the one before:

1. A **shortcut** (`shortcut.py`, `shortcut_source.py`) is a generated function that checks the operands
   against those of an earlier call, finds its prepared call, and launches it.
2. The **general path** (`compiled.py`) inspects the operands (`arguments.py`), and asks the **call site**
   (`site.py`), which is a cache, for their **prepared call** (`prepared.py`).
3. For shapes that are new, a **recipe** (`recipes.py`) makes the prepared call by replaying an earlier
   planning. A shortcut may use one too.
4. The call is planned and compiled.
"""
