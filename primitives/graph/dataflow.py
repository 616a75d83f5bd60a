"""The dataflow: a graph of nodes in topological order, each of which is validated as it is added.

>>> from tilewise import MemoryDesc
>>> from tilewise.primitives.graph.catalogued import BinaryFunction
>>> flow = Dataflow()
>>> x = flow.input(MemoryDesc((4, 6), "f32"), "x")
>>> square = flow.add(BinaryFunction("mul"), x, x)
>>> print(flow.listing([square]))
%0 = input(x): f32[4, 6] ab
%1 = mul(%0, %0): f32[4, 6] ab
return %1
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .node import Input, InputSpec, Node, Template, ValueInfo, input_info


class Dataflow:
    """A graph whose values are numbered in the order in which they were added.

    The value `n` is the result of `nodes[n]` on the earlier values `sources[n]`, and `infos[n]` describes it.
    A dataflow does not record which of its values are outputs.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.sources: list[tuple[int, ...]] = []
        self.infos: list[ValueInfo] = []
        self.inputs: dict[int, InputSpec] = {}  # by value number, in the order in which a caller passes them
        # The template and its sources, for each value whose node was resolved from one.
        self.templates: dict[int, tuple[Template, tuple[int, ...]]] = {}
        # The values that `add` may return again, by node and sources. Their numbers ascend.
        self._reusable: dict[tuple[Node, tuple[int, ...]], int] = {}

    def input(self, spec: InputSpec, name: str = "") -> int:
        """Add an input, and return its value's number."""
        self.inputs[len(self.nodes)] = spec
        return self._append(Input(name), (), input_info(spec))

    def add(self, node: Node, *sources: int) -> int:
        """Add a node, and return its value's number. An equal pure node with the same sources is reused."""
        if not node.is_pure:
            return self.append(node, *sources)
        number = self._reusable.get((node, sources))
        if number is None:
            number = self._reusable[node, sources] = self.append(node, *sources)
        return number

    def append(self, node: Node, *sources: int) -> int:
        """Add a node as the last value, even if there is an equal one. Passes that copy a graph need this."""
        inputs = [self.infos[source] for source in sources]
        if not isinstance(node, Template):
            return self._append(node, sources, node.infer(inputs))
        number = self.append(node.resolve(*inputs, *node.options), *sources[: node.read_count])
        self.templates[number] = node, sources
        return number

    def _append(self, node: Node, sources: tuple[int, ...], info: ValueInfo) -> int:
        self.nodes.append(node)
        self.sources.append(sources)
        self.infos.append(info)
        return len(self.nodes) - 1

    def truncate(self, count: int) -> None:
        """Remove all values but the first `count`."""
        for number in range(count, len(self.nodes)):
            self.inputs.pop(number, None)
            self.templates.pop(number, None)
        self._forget_from(count)
        del self.nodes[count:], self.sources[count:], self.infos[count:]

    def bypass(self, originals: Mapping[int, int]) -> dict[int, int]:
        """Make the readers of some copies read their originals, and then merge the nodes that are equal.

        `originals` has the number of each copy's original. Return the number that now stands for each value
        from the first copy on. No value is removed, so those that were merged away are merely unused.
        """
        first = min(originals)
        self._forget_from(first)
        merged = dict(originals)
        for number in range(first, len(self.nodes)):
            node, sources = self.as_added(number)
            sources = tuple(merged.get(source, source) for source in sources)
            self.sources[number] = sources[: len(self.sources[number])]
            if isinstance(node, Template):
                self.templates[number] = node, sources
            if number not in merged:
                can_merge = node.is_pure and number not in self.inputs
                merged[number] = self._reusable.setdefault((node, sources), number) if can_merge else number
        return merged

    def as_added(self, number: int) -> tuple[Node, tuple[int, ...]]:
        """Return the node and the sources that a value was added with, which may be a template's."""
        return self.templates.get(number) or (self.nodes[number], self.sources[number])

    def _forget_from(self, first: int) -> None:
        """Stop `add` from returning any value from `first` on."""
        while self._reusable and next(reversed(self._reusable.values())) >= first:
            self._reusable.popitem()

    def __copy__(self) -> Dataflow:
        flow = Dataflow()
        vars(flow).update({name: container.copy() for name, container in vars(self).items()})
        return flow

    def outline(self) -> tuple[tuple[Node | None, ...], tuple[int, ...]]:
        """Return the nodes as they were added but without their sizes, and those sizes. An input is None."""
        sizes: list[int] = []

        def take(size: int) -> int:
            sizes.append(size)
            return 0

        nodes = [self.as_added(number)[0] for number in range(len(self.nodes))]
        outline = tuple(None if isinstance(node, Input) else node.with_sizes(take) for node in nodes)
        return outline, tuple(sizes)

    def with_inputs(self, specs: Sequence[InputSpec], sizes: Sequence[int] = ()) -> Dataflow:
        """Return a graph with the same nodes and numbers, inferred afresh from other inputs.

        Any `sizes` take the place of those that `outline` lists.
        """
        flow = Dataflow()
        remaining_specs, remaining_sizes = iter(specs), iter(sizes)
        for number, (node, sources) in enumerate(zip(self.nodes, self.sources, strict=True)):
            if isinstance(node, Input):
                flow.input(next(remaining_specs), node.name)
            elif number in self.templates:
                template, sources = self.templates[number]
                flow.append(template, *sources)
            else:
                flow.append(node.with_sizes(lambda _: next(remaining_sizes)) if sizes else node, *sources)
        return flow

    def summary(self, outputs: Sequence[int]) -> str:
        """Describe the graph in one line, such as `(f32[4, 8]) mul+relu -> (f16[4, 8])`."""

        def types_and_shapes(numbers: Sequence[int]) -> str:
            return ", ".join(f"{self.infos[n].dtype}{list(self.infos[n].shape)}" for n in numbers)

        tensors = [number for number in self.inputs if not self.infos[number].is_scalar]
        labels = "+".join(dict.fromkeys(node.label for node in self.nodes if not isinstance(node, Input)))
        return f"({types_and_shapes(tensors):.200}) {labels:.200} -> ({types_and_shapes(outputs):.200})"

    def listing(self, outputs: Sequence[int]) -> str:
        """Describe the graph with a line for each value, which shows its compute type, shape and layout."""
        lines = [self._listing_line(number) for number in range(len(self.nodes))]
        lines.append("return " + ", ".join(f"%{number}" for number in outputs))
        return "\n".join(lines)

    def _listing_line(self, number: int) -> str:
        node, info = self.nodes[number], self.infos[number]
        arguments = [node.name] if isinstance(node, Input) else [f"%{n}" for n in self.sources[number]]
        for field in ("axis", "block"):
            option = getattr(node, field, None)
            if option is not None:
                arguments.append(f"{field}={option}")
        result = "number" if info.is_scalar else f"{info.compute_type}{list(info.shape)} {info.layout}"
        return f"%{number} = {node.label}({', '.join(arguments)}): {result}"


def live_nodes(flow: Dataflow, roots: Sequence[int]) -> list[int]:
    """Return the numbers of the roots and of all the values that they are computed from, in order."""
    live = set(roots)
    for number in reversed(range(len(flow.nodes))):
        if number in live:
            live.update(flow.sources[number])
    return sorted(live)
