"""The template for matrix products, and so for convolutions. The blocks are (M, N, K)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from tritonexec.codegen.contraction import ContractionEmitter, dot
from tritonexec.codegen.domain import stride
from tritonexec.codegen.settings import Pointer, Tiles, count, covering, divides, snug
from tritonexec.codegen.writer import Term
from tritonexec.fusion.kernel import Dot, Kernel, Load, Ref
from tritonexec.ir.algebra import ceil_div, is_size, minimum, substitute
from tritonexec.ir.expr import Dim, Var, upper, variables
from tritonexec.ir.indices import product
from tritonexec.options import Target

_SHAPES = [(128, 128), (128, 64), (64, 64), (64, 32), (64, 16), (16, 32)]  # From the most work a program.
_ROWS_PER_BAND = (
    8  # Tiles go down a band of rows before they go across, so that both operands stay in the L2.
)
_CACHE_LINE = 128
_MAX_PREFETCHED_LINES = 2048


@dataclass(frozen=True)
class _Matrix:
    """An operand that the tensor memory accelerator can load: rows of contiguous, aligned elements."""

    slot: int
    start: Dim
    rows: Var
    columns: Var
    pitch: Dim


def _matrix(kernel: Kernel, pointers: Sequence[Pointer], ref: Ref, outer: Var) -> _Matrix | None:
    load, (k,) = kernel.body[ref], kernel.inner
    if not isinstance(load, Load) or load.guards or load.operands or not pointers[load.slot].aligned:
        return None
    vector = 16 // load.dtype.itemsize
    for rows, columns in ((outer, k), (k, outer)):
        pitch = stride(load.offset, rows)
        if pitch is not None and stride(load.offset, columns) == 1 and upper(columns.extent) <= upper(pitch):
            start = load.offset - rows * pitch - columns
            if is_size(start) and divides(vector, start) and divides(vector, pitch):
                return _Matrix(load.slot, start, rows, columns, pitch)
    return None


def _dots(kernel: Kernel) -> dict[Ref, Dot]:
    return {ref: step for ref, step in enumerate(kernel.body) if isinstance(step, Dot)}


def interpreter_tiles(kernel: Kernel) -> Tiles:
    (*_, m, n), (k,) = kernel.axes, kernel.inner
    return Tiles((snug(m.extent, 16, 1024), snug(n.extent, 16, 1024), snug(k.extent, 16, 1024)))


def gpu_tiles(kernel: Kernel, pointers: Sequence[Pointer], target: Target) -> list[Tiles]:
    (*batch, m, n), (k,), dots = kernel.axes, kernel.inner, list(_dots(kernel).values())
    itemsize = kernel.body[dots[0].operands[0]].dtype.itemsize
    most_area = 128 * 128 // len(dots) // (4 if itemsize == 4 else 1)  # What the registers can accumulate.

    def programs(rows: int, columns: int) -> int:
        return (
            upper(product([var.extent for var in batch])) * count(m.extent, rows) * count(n.extent, columns)
        )

    def tiles(rows: int, columns: int, depth: int = 0, stages: int = 0) -> Tiles:
        large = rows * columns >= 128 * 64
        depth = depth or (
            32
            if itemsize == 4
            else 64
            if large
            else 256
            if columns == 16 and upper(k.extent) >= 2048
            else 128
        )
        while depth > 32 and not divides(depth, k.extent):
            depth //= 2
        depth = covering(k.extent, 16, depth)
        fitting = target.shared_bytes // ((rows + columns * len(dots)) * depth * itemsize)
        stages = max(1, min(stages or (3 if large else 4), fitting))
        return Tiles((rows, columns, depth), 8 if rows * columns * len(dots) >= 128 * 128 else 4, stages)

    clipped = ((covering(m.extent, 16, rows), covering(n.extent, 16, columns)) for rows, columns in _SHAPES)
    shapes = [each for each in dict.fromkeys(clipped) if each[0] * each[1] <= most_area]
    enough = [programs(*each) >= target.processors // (1 if each[0] == 128 else 2) for each in shapes]
    best = enough.index(True) if True in enough else len(shapes) - 1
    if not any(enough) and shapes[best - 1][0] == 64 and 4 * programs(*shapes[best - 1]) >= target.processors:
        best -= 1  # 64 rows are the fewest that `wgmma` takes.
    default = tiles(*shapes[best])
    rows, columns, depth = default.blocks
    candidates = [default, tiles(rows, columns, max(depth // 2, 32), 5), tiles(rows, columns, 2 * depth, 3)]
    candidates += [tiles(*each) for each in shapes[best + 1 : best + 3] + shapes[max(best - 1, 0) : best]]
    plain = all(
        _matrix(kernel, pointers, ref, outer) for each in dots for ref, outer in zip(each.operands, (m, n))
    )
    if (
        target.capability == 90
        and plain
        and itemsize == 2
        and programs(128, 128) >= target.processors
        and columns == 128
    ):
        persistent = [tiles(128, 128, 64, 4), tiles(128, 256, 64, 3)][: 1 + (upper(n.extent) >= 256)]
        persistent = [dataclasses.replace(each, persistent_programs=target.processors) for each in persistent]
        persistent.sort(key=lambda each: _waves(programs(*each.blocks[:2]), each, target))
        candidates = (
            persistent + candidates
            if upper(k.extent) >= 512 and not batch
            else candidates + persistent * (not batch)
        )
    return [*candidates, tiles(covering(m.extent, 16, 32), 16, 16, 2)]


def _waves(tile_count: int, tiles: Tiles, target: Target) -> float:
    """The time to get through all tiles, allowing for wide tiles reading less for each product."""
    rows, columns, _ = tiles.blocks
    return count(tile_count, target.processors) * (rows * columns + 32 * (rows + columns))


class MatmulEmitter(ContractionEmitter):
    def emit(self, tiles: Tiles) -> Dim:
        self.constants |= dict(zip("MNK", tiles.blocks))
        (*self.batch, self.m, self.n), (self.k,) = self.kernel.axes, self.kernel.inner
        self.needed = self.missing(store.value for store in self.kernel.stores)
        self.dots = {ref: step for ref, step in _dots(self.kernel).items() if ref in self.needed}
        self.counts = ceil_div(self.m.extent, tiles.blocks[0]), ceil_div(self.n.extent, tiles.blocks[1])
        total = product([*(var.extent for var in self.batch), *self.counts])
        if tiles.persistent_programs:
            self._emit_persistent(total, tiles.persistent_programs)
            return minimum(total, tiles.persistent_programs)
        self._bind_tile(self.program(total))
        self._prefetch_weights()
        self.wait_for_previous_kernel(ref for ref in self.needed if not self._spans_rows(ref))
        self._accumulate()
        self._epilogue()
        return total

    def _bind_tile(self, tile: Var) -> tuple[Dim, Dim]:
        """Binds the batch, m and n for this tile, and returns its first row and column."""
        down, across = self.counts
        self.bind_batch(tile // (down * across), self.batch)
        within = tile % (down * across) if self.batch else tile
        row, column = within % down, within // down
        if upper(down) > _ROWS_PER_BAND and upper(across) > 1:
            first = within // (_ROWS_PER_BAND * across) * _ROWS_PER_BAND
            height = _ROWS_PER_BAND if divides(_ROWS_PER_BAND, down) else self._band_height(down - first)
            place = within % (_ROWS_PER_BAND * across)
            row, column = first + place % height, place // height
        row, column = row * self.constants["M"], column * self.constants["N"]
        self.tile(self.m, row, ("M", "1"))
        self.tile(self.n, column, ("1", "N"))
        return row, column

    def _band_height(self, remaining: Dim) -> Dim:
        less_one = Var("band", _ROWS_PER_BAND)
        self.known[less_one] = self.let("band", f"tl.minimum({self.index(remaining)}, {_ROWS_PER_BAND}) - 1")
        return less_one + 1

    def _spans_rows(self, ref: Ref) -> bool:
        return any(self.m in variables(x) for x in self.body[ref].expressions)

    def _prefetch_weights(self) -> None:
        """While the previous kernel drains, asks the L2 for the start of this tile's weights."""
        for step in self.dots.values() if self.dependent and upper(self.counts[0]) <= 4 else ():
            load = self.body[step.operands[1]]
            if (
                not isinstance(load, Load)
                or load.guards
                or load.operands
                or not self.pointers[load.slot].constant
            ):
                continue
            if stride(load.offset, self.k) == 1:
                per_line = _CACHE_LINE // load.dtype.itemsize
                lines = covering(
                    ceil_div(self.k.extent, per_line), most=_MAX_PREFETCHED_LINES // self.constants["N"]
                )
                line, last = Var("line", lines), Var("column", self.n.extent + self.constants["N"])
                with self.scope():
                    self.known[line] = self.let("line", f"tl.arange(0, {lines})[:, None]", (str(lines), "1"))
                    self.known[last] = self.known[self.n]
                    clamped = {
                        self.k: minimum(line * per_line, self.k.extent - 1),
                        self.n: minimum(last, self.n.extent - 1),
                    }
                    offset = self.index(substitute(load.offset, clamped))
                    self.line(f"tx_prefetch({self.pointer(load.slot)} + {offset.operand})")

    def _start_totals(self) -> None:
        for ref in self.dots:
            self.known[ref] = self.let("total", "tl.zeros((M, N), tl.float32)", ("M", "N"))

    def _multiply(self, tiles: dict[tuple[Ref, int], Term]) -> None:
        for ref, step in self.dots.items():
            a, b = (tiles[each, side] for side, each in enumerate(step.operands))
            dtype = self.body[step.operands[0]].dtype
            self.line(f"{self.known[ref]} = {dot(a, b, self.known[ref], dtype, step.tf32)}")

    def _accumulate(self) -> None:
        self.hoist([ref for step in self.dots.values() for ref in step.operands], [self.k])
        self._start_totals()
        depth = self.constants["K"]
        step = Var("step", ceil_div(self.k.extent, depth))
        with self.scope(f"for step in range({self.index(step.extent)}):"):
            self.known[step] = Term(f"tl.cast(step, {self.index_type})" if self.wide else "step")
            tiles = {}
            for side, (shape, summed) in enumerate([(("M", "K"), ("1", "K")), (("K", "N"), ("K", "1"))]):
                with self.scope():
                    if divides(depth, self.k.extent):  # So a convolution's tap is a scalar, not a vector.
                        self.tile(lane := Var("k", depth), 0, summed)
                        self.replace({self.k: step * depth + lane})
                    else:
                        self.tile(self.k, step * depth, summed)
                    for each in self.dots.values():
                        tiles[each.operands[side], side] = self.dot_operand(
                            each.operands[side], shape, summed
                        )
            self._multiply(tiles)

    def _emit_persistent(self, total: Dim, programs: int) -> None:
        self.wait_for_previous_kernel()  # Making a descriptor writes to scratch memory.
        blocks = {self.m: "M", self.n: "N", self.k: "K"}
        described = {}
        for step in self.dots.values():
            for side, (ref, outer) in enumerate(zip(step.operands, (self.m, self.n))):
                matrix = _matrix(self.kernel, self.pointers, ref, outer)
                assert matrix is not None
                rows, columns = matrix.rows, matrix.columns
                text = (
                    f"tl.make_tensor_descriptor({self.pointer(matrix.slot)} + {self.index(matrix.start).operand}, "
                    f"[{self.index(rows.extent)}, {self.index(columns.extent)}], [{self.index(matrix.pitch)}, 1], "
                    f"[{blocks[rows]}, {blocks[columns]}])"
                )
                described[ref, side] = self.let("descriptor", text), matrix
        tile = Var("tile", total)
        with self.scope(
            f"for tile in tl.range(tl.program_id(0), {self.index(total)}, {programs}, flatten=True):"
        ):
            self.known[tile] = Term(f"tl.cast(tile, {self.index_type})" if self.wide else "tile")
            row, column = self._bind_tile(tile)
            starts = {
                var: f"tl.cast({self.index(x)}, tl.int32)" for var, x in ((self.m, row), (self.n, column))
            }
            starts[self.k] = "step * K"
            self._start_totals()
            with self.scope(
                f"for step in range({self.index(ceil_div(self.k.extent, self.constants['K']))}):"
            ):
                tiles = {}
                for (ref, side), (descriptor, matrix) in described.items():
                    turned = ".T" * (matrix.rows is not (self.m, self.k)[side])
                    position = f"[{starts[matrix.rows]}, {starts[matrix.columns]}]"
                    tiles[ref, side] = self.let("v", f"{descriptor}.load({position}){turned}")
                self._multiply(tiles)
            self._epilogue()

    def _epilogue(self) -> None:
        for store in self.kernel.stores:
            self.store(store)
