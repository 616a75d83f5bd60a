"""The launcher, which is what an engine compiles each stage of a plan to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ..primitives.planning.plan import Stage
from .streams import Stream


class Launcher:
    """A launcher runs one stage. It takes a word for each argument: an address, or the bits of a scalar."""

    name: str  # of the implementation that compiled it

    def launch(self, words: Sequence[int], stream: Stream) -> None:
        """Run the stage. An asynchronous engine only queues it on the stream."""
        raise NotImplementedError

    def bind(self, words: Sequence[int]) -> Callable[[Stream], None]:
        """Return `launch` for these words, with all the work that depends on them done beforehand."""
        return functools.partial(self.launch, words)

    def source(self, stage: Stage) -> str:
        """Return the generated code of the stage, or nothing if it has none."""
        return ""
