"""The transpose kernel, for a box whose inputs are contiguous along other loops than its destination.

The loops along which the destination is contiguous are flattened into one axis, x, and those along which the
*transposed inputs* are into another, y. Each block takes a tile of that plane. Its threads read the
transposed inputs in vectors along y and write them to shared memory. After a barrier they read them back
along x, load any other inputs directly, evaluate the program, and store vectors along x.

Both may have the same short loop innermost, such as the channels of a pixel. Its iterations are the *ways*,
and the tile is then one of pixels. That loop is the first of x's, so the extent of x counts elements, while
the extent of y and the sizes of the tile count pixels.

Where the lines of the destination start anywhere, the tiles are *staggered*. Neighbours along x then overlap
by a few elements, and in each line one hands over to the next at an aligned address within that overlap.
So no two blocks write parts of one sector of the cache, which would cost as much as a quarter of the speed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ....primitives.planning.boxes import Loop
from ....primitives.scalar.expression import Value, at_least, at_most
from ....primitives.scalar.program import Program
from .code import SHARED_MEMORY, THREADS, VECTOR_BYTES, Access, GpuCode
from .indexing import Divisor, Nest, ceil_div, log2, power_of_two_factor, round_up
from .tensors import (
    WORD_BYTES,
    Chunk,
    chunk_bytes,
    evaluate_lanes,
    load_chunks,
    load_shifted_words,
    operand_tensors,
    unpack_elements,
)


class TransposeKernel(NamedTuple):
    """A transpose kernel gives each block one tile, which it passes through shared memory."""

    program: Program
    access: tuple[Access, ...]
    size_x: int  # of a tile; both sizes are powers of two
    size_y: int
    lanes_x: int  # of a vector that is stored
    lanes_y: int  # of a vector that is loaded from a transposed input
    ranks: tuple[int, int, int]  # of the loops of x, of those of y, and of the loops outside the plane
    wide: bool  # whether offsets take 64 bits
    ways: int = 1
    shifted: bool = False  # whether runs along y may start at any address, and need not be whole vectors
    stagger: int = 0  # the elements by which tiles overlap, and to which their stores are aligned
    threads: int = THREADS

    @property
    def launch_count(self) -> int:
        return 1

    def launch_geometry(
        self, x_loops: Sequence[Loop], y_loops: Sequence[Loop], outer_loops: Sequence[Loop]
    ) -> tuple[int, list[int]]:
        """Return the number of blocks for a box with these loops, and the parameters that `emit` reads."""
        nests = x_loops, y_loops, outer_loops
        extent_x, extent_y, planes = (math.prod(loop.extent for loop in loops) for loops in nests)
        tiles_x = ceil_div(extent_x + self.stagger, (self.size_x - self.stagger) * self.ways)
        tiles_y = ceil_div(extent_y, self.size_y)
        parameters = [0, extent_x, extent_y, *Divisor.parameters(tiles_x), *Divisor.parameters(tiles_y)]
        for loops, rank in zip(nests, self.ranks, strict=True):
            parameters += Nest.parameters(loops, rank, len(self.access), self.wide)
        return tiles_x * tiles_y * planes, parameters

    def emit(self, code: GpuCode) -> None:
        tile = _SharedTile(self, code)
        tile.fill()
        code.barrier()
        if self.stagger:
            tile.store_staggered()
        else:
            tile.store()


class _SharedTile:
    """A shared tile is the tile of one block. Creating it reads the parameters, and reserves shared memory.

    Each transposed input has a copy of the tile there, in which the run along y is contiguous for each x.
    """

    def __init__(self, kernel: TransposeKernel, code: GpuCode) -> None:
        self._kernel, self._code = kernel, code
        code.next_parameter()  # the number of the launch
        self._extent_x, self._extent_y = code.next_parameter(), code.next_parameter()
        tiles_x, tiles_y = Divisor.read(code), Divisor.read(code)
        self._x_nest, self._y_nest, outer_nest = (
            Nest(code, rank, len(kernel.access), kernel.wide) for rank in kernel.ranks
        )
        self._tensors = operand_tensors(code, kernel.program, kernel.access)
        quotient, tile_x = tiles_x.divide(code.block())
        plane, tile_y = tiles_y.divide(quotient)
        self._first_x, self._first_y = (
            tile_x * (kernel.size_x - kernel.stagger) - kernel.stagger,
            tile_y * kernel.size_y,
        )
        self._plane_offsets = outer_nest.offsets(plane)

        self._shared_starts: dict[int, int] = {}  # by the number of each transposed input
        nbytes = 0
        for tensor in self._tensors:
            if tensor.access is Access.TRANSPOSED:
                self._shared_starts[tensor.number] = nbytes
                nbytes += round_up(self._tile_bytes(tensor.bits // 8), VECTOR_BYTES)
        code.reserve_shared(nbytes)

    def _skew_bytes(self, width: int) -> int:
        """Return the padding in shared memory after every `lanes_x` runs along y.

        Neighbouring threads read from runs that are `lanes_x` apart. Skewing each such group of runs by the
        size of one store spreads those reads over the banks.
        """
        if self._kernel.shifted:
            return WORD_BYTES
        return max(chunk_bytes(8 * width, self._kernel.lanes_y), WORD_BYTES)

    def _tile_bytes(self, width: int) -> int:
        kernel = self._kernel
        elements = kernel.size_x * kernel.size_y * kernel.ways
        return elements * width + kernel.size_x // kernel.lanes_x * self._skew_bytes(width)

    def _shared_offset(self, width: int, x: Value, y: Value) -> Value:
        """Return the byte offset, in a copy of the tile, of element `y` of the run at pixel `x`.

        With f32, a `size_y` of 64 and 4 lanes each way, x = 5 and y = 2 give (5 * 64 + 2) * 4 + 1 * 16.
        """
        kernel = self._kernel
        unskewed = (x * kernel.size_y * kernel.ways + y) * width
        return unskewed + (x >> log2(kernel.lanes_x)) * self._skew_bytes(width)

    def _thread_vectors(self, size: int, lanes: int) -> list[tuple[Value, Value]]:
        """Share out the tile as vectors along its side of `size` pixels, and return this thread's.

        Each is a pair: its first element along that side, and its pixel along the other. A run of
        `size * ways` elements is cut into an odd number of segments whose length is a power of two, so that
        masks and shifts take the place of divisions.
        """
        kernel = self._kernel
        even_ways = power_of_two_factor(kernel.ways)
        segment_length = size * even_ways
        first = self._code.thread() * lanes
        first_element, first_pixel = first & (segment_length - 1), first >> log2(segment_length)
        vectors = []
        for segment in range(kernel.ways // even_ways):
            for start in range(0, kernel.size_x * kernel.size_y * even_ways, THREADS * lanes):
                pixel, element = divmod(start, segment_length)
                vectors.append((first_element + (element + segment * segment_length), first_pixel + pixel))
        return vectors

    def fill(self) -> None:
        """Copy the transposed inputs to shared memory. All loads come first, to be in flight at once.

        Where the tile reaches past the edge of the plane, the elements at the edge are read again.
        """
        kernel, ways = self._kernel, self._kernel.ways
        least_loaded = 1 if kernel.shifted else kernel.lanes_y  # elements, from the start of a vector
        stores = []
        for y, x in self._thread_vectors(kernel.size_y, kernel.lanes_y):
            x_element = at_most((self._first_x + x) * ways, self._extent_x - ways)
            x_offsets = self._x_nest.offsets(at_least(x_element, 0) if kernel.stagger else x_element)
            y_element = at_most(self._first_y * ways + y, self._extent_y * ways - least_loaded)
            for n, start in self._shared_starts.items():
                shared_address = self._shared_offset(self._tensors[n].bits // 8, x, y) + start
                stores += self._load_vector(n, x_offsets[n], y_element, shared_address)
        for shared_address, chunk in stores:
            self._code.store(SHARED_MEMORY, shared_address, chunk)

    def _load_vector(
        self, operand: int, x_offset: Value, y_element: Value, shared_address: Value
    ) -> list[tuple[Value, Chunk]]:
        """Load a vector along y, and return the stores that would put it at `shared_address`."""
        kernel, tensor = self._kernel, self._tensors[operand]
        width = tensor.bits // 8
        run_offset = self._plane_offsets[operand] + x_offset
        address = tensor.address(run_offset + y_element.resized(x_offset.type) * width)
        if not kernel.shifted:
            chunks = load_chunks(self._code, operand, address, tensor.bits, kernel.lanes_y)
            return [(shared_address, chunks[0])]
        valid_bytes = at_most(self._extent_y * kernel.ways - y_element, kernel.lanes_y) * width
        words = load_shifted_words(self._code, operand, address, kernel.lanes_y * width, valid_bytes)
        return [(shared_address + WORD_BYTES * n, [word]) for n, word in enumerate(words)]

    def _read_transposed(self, operand: int, x: Value, y: Value) -> list[Value]:
        """Read from shared memory the vector along x that starts at element `x`, at pixel `y`."""
        kernel, ways = self._kernel, self._kernel.ways
        bits, start = self._tensors[operand].bits, self._shared_starts[operand]
        width = bits // 8
        # Lanes that lie within one pixel are adjacent in shared memory too, and can be read at once.
        adjacent = 1 if kernel.shifted else math.gcd(ways, kernel.lanes_x, kernel.lanes_y)
        first_lanes = range(0, kernel.lanes_x, adjacent)
        if ways == 1:
            addresses = [
                self._shared_offset(width, x, y) + (lane * kernel.size_y * width + start)
                for lane in first_lanes
            ]
        else:
            pixels = [(x + lane) // ways for lane in first_lanes]
            addresses = [
                self._shared_offset(width, pixel, (y - pixel) * ways + x + lane) + start
                for lane, pixel in zip(first_lanes, pixels, strict=True)
            ]
        elements = []
        for address in addresses:
            elements += unpack_elements(load_chunks(self._code, SHARED_MEMORY, address, bits, adjacent), bits)
        return elements

    def _offsets(self, x: Value, y: Value) -> list[Value]:
        """Return the offset of each operand at element `x` and pixel `y` of the tile."""
        x_offsets = self._x_nest.offsets(self._first_x * self._kernel.ways + x)
        y_offsets = self._y_nest.offsets(self._first_y + y)
        terms = zip(self._plane_offsets, x_offsets, y_offsets, strict=True)
        return [plane_offset + x_offset + y_offset for plane_offset, x_offset, y_offset in terms]

    def _results(
        self, transposed: Mapping[int, Sequence[Value]], offsets: Sequence[Value], lanes: int
    ) -> list[list[Value]]:
        """Return the lanes of each output for a vector along x, given those of the transposed inputs."""
        program, strides = self._kernel.program, self._x_nest.strides[0]
        inputs = [
            transposed[n] if n in transposed else self._tensors[n].load(offsets[n], strides[n], lanes)
            for n in range(program.outputs, len(self._tensors))
        ]
        return evaluate_lanes(self._code, program, inputs, lanes)

    def _store_if_in_plane(
        self, x: Value, y: Value, transposed: Mapping[int, Sequence[Value]], lanes: int
    ) -> None:
        # The vectors share most of this arithmetic, which the compiler sees only outside a branch.
        offsets = self._offsets(x, y)
        x_in_plane = (self._first_x * self._kernel.ways + x).ult(self._extent_x)
        with self._code.when(x_in_plane & (self._first_y + y < self._extent_y)):
            for n, values in enumerate(self._results(transposed, offsets, lanes)):
                self._tensors[n].store(offsets[n], self._x_nest.strides[0][n], values)

    def store(self) -> None:
        """Evaluate the program on this thread's vectors along x, and store those that lie in the plane."""
        for x, y in self._thread_vectors(self._kernel.size_x, self._kernel.lanes_x):
            transposed = {n: self._read_transposed(n, x, y) for n in self._shared_starts}
            self._store_if_in_plane(x, y, transposed, self._kernel.lanes_x)

    def _read_singly(self, xs: Sequence[Value], y: Value, further: int = 0) -> dict[int, list[Value]]:
        """Read the transposed inputs from shared memory at each of `xs`, so many lines after `y`."""
        inputs = {}
        for n, start in self._shared_starts.items():
            bits = self._tensors[n].bits
            addresses = (self._shared_offset(bits // 8, x, y) + (start + further * bits // 8) for x in xs)
            inputs[n] = [self._code.load(SHARED_MEMORY, address, f"i{bits}", 1)[0] for address in addresses]
        return inputs

    def _to_alignment(self, y: Value, alignment: int) -> Value:
        """Return how many elements of a line of the tile lie before an address that is aligned to so many."""
        destination = self._tensors[0]
        line_start = destination.address(self._offsets(y.like(0), y)[0]).resized("i32")
        return (0 - (line_start >> log2(destination.bits // 8))) & (alignment - 1)

    def store_staggered(self) -> None:
        """Do as `store` does, for the one output. At the ends of its lines, elements are stored singly."""
        kernel, code, lanes = self._kernel, self._code, self._kernel.lanes_x
        x, first_y = self._thread_vectors(kernel.size_x, lanes)[0]
        # A thread's vectors have the same x. Their lines are a multiple of `lanes` apart, and so start alike.
        line_step = THREADS * lanes // kernel.size_x
        x += self._to_alignment(first_y, lanes)
        # The last thread of a line may be past the tile. It stores nothing.
        xs = [at_most(x, kernel.size_x - lanes) + lane for lane in range(lanes)]

        def is_ours(y: Value) -> Value:
            return (x - self._to_alignment(y, kernel.stagger)).ult(kernel.size_x - kernel.stagger)

        is_inside = (self._first_x >= 0) & (self._first_x + kernel.size_x <= self._extent_x)
        with code.when(is_inside):
            for further in range(0, kernel.size_y, line_step):
                y = first_y + further
                transposed, offsets = self._read_singly(xs, first_y, further), self._offsets(x, y)
                with code.when(is_ours(y) & (self._first_y + y < self._extent_y)):
                    (results,) = self._results(transposed, offsets, lanes)
                    self._tensors[0].store_consecutive(offsets[0], results)
        lines = code.loop(first_y, x.like(kernel.size_y), line_step, rolled=True)
        with code.when(~is_inside), lines as y, code.when(is_ours(y)):
            for lane_x in xs:
                self._store_if_in_plane(lane_x, y, self._read_singly([lane_x], y), 1)
