"""A graph of nodes in an order that runs, each validated as it is added."""

from __future__ import annotations

from collections.abc import Sequence

from .node import Input, Node, Spec, ValueInfo, input_info


class Dataflow:
    """A graph's values are numbered. Each has a node, the numbers of its sources, and what was inferred."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sources: list[tuple[int, ...]] = []
        self.infos: list[ValueInfo] = []
        self.inputs: dict[int, Spec] = {}
        self._numbers: dict[tuple[Node, tuple[int, ...]], int] = {}  # of the values that `add` may give again

    def input(self, spec: Spec, name: str = "") -> int:
        self.inputs[len(self.nodes)] = spec
        return self._append(Input(name), (), input_info(spec))

    def add(self, node: Node, *sources: int) -> int:
        """Return the number of a node's value. An equal node with the same sources is that very value."""
        if not node.is_pure:
            return self.append(node, *sources)
        number = self._numbers.get((node, sources))
        if number is None:
            number = self._numbers[node, sources] = self.append(node, *sources)
        return number

    def append(self, node: Node, *sources: int) -> int:
        """Add a node as the last value, even if there is an equal one. A pass that copies a graph uses it."""
        return self._append(node, sources, node.infer([self.infos[source] for source in sources]))

    def _append(self, node: Node, sources: tuple[int, ...], info: ValueInfo) -> int:
        self.nodes.append(node)
        self.sources.append(sources)
        self.infos.append(info)
        return len(self.nodes) - 1

    def truncate(self, count: int) -> None:
        """Remove all values but the first `count`."""
        for number in range(count, len(self.nodes)):
            self.inputs.pop(number, None)
        while self._numbers and next(reversed(self._numbers.values())) >= count:
            self._numbers.popitem()
        del self.nodes[count:], self.sources[count:], self.infos[count:]

    def __copy__(self) -> Dataflow:
        flow = Dataflow()
        vars(flow).update({name: part.copy() for name, part in vars(self).items()})
        return flow

    def with_inputs(self, specs: Sequence[Spec]) -> Dataflow:
        """The same nodes, inferred afresh from other inputs."""
        flow, remaining = Dataflow(), iter(specs)
        for node, sources in zip(self.nodes, self.sources, strict=True):
            if isinstance(node, Input):
                flow.input(next(remaining), node.name)
            else:
                flow.append(node, *sources)
        return flow

    def summary(self, outputs: Sequence[int]) -> str:
        inputs = [
            f"{self.infos[n].dtype}{list(self.infos[n].shape)}"
            for n in self.inputs
            if not self.infos[n].is_scalar
        ]
        steps = "+".join(dict.fromkeys(node.label for node in self.nodes if not isinstance(node, Input)))
        results = ", ".join(f"{self.infos[n].dtype}{list(self.infos[n].shape)}" for n in outputs)
        return f"({', '.join(inputs):.200}) {steps:.200} -> ({results:.200})"

    def listing(self, outputs: Sequence[int]) -> str:
        lines = []
        for number, (node, info) in enumerate(zip(self.nodes, self.infos, strict=True)):
            words = [node.name] if isinstance(node, Input) else [f"%{n}" for n in self.sources[number]]
            words += [f"{k}={v}" for k in ("axis", "block") if (v := getattr(node, k, None)) is not None]
            result = "number" if info.is_scalar else f"{info.compute_type}{list(info.shape)} {info.layout}"
            lines.append(f"%{number} = {node.label}({', '.join(words)}): {result}")
        return "\n".join([*lines, "return " + ", ".join(f"%{number}" for number in outputs)])


def live_nodes(flow: Dataflow, roots: Sequence[int]) -> list[int]:
    """Return the roots and all that they are computed from, in order."""
    live = set(roots)
    for number in reversed(range(len(flow.nodes))):
        if number in live:
            live.update(flow.sources[number])
    return sorted(live)
