"""The first part of the driver in `product.py`: the sizes of a product, and the knobs that suit them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.backends.cpu.micro_kernels import micro_kernels_for
from tilewright.backends.cpu.templates.blocking import Blocking
from tilewright.backends.cpu.templates.tiles import has_many_threads, lanes_for
from tilewright.backends.sizes import round_up
from tilewright.dispatch.knobs import Choice, Config, Count, Knobs
from tilewright.dispatch.template import Variant
from tilewright.ir.dtype import DType
from tilewright.ir.index import Size, as_index
from tilewright.ir.rewrite import typical
from tilewright.target import Target
from tilewright.target.micro_kernel import Encoding, MicroKernel, RegisterTile

_MOST_ROWS = 8
"""Each row of a tile needs a pointer in a general register."""
_MOST_PACKED_ROWS = 12
_MOST_VECTORS = 8
_MANY_ROWS = 132
"""The least number of rows that the default knobs are planned for when it is open. Variants serve small numbers."""
_FEW_ROWS = (1, 8, 16)
"""The most rows that each variant is for. Past two register tiles, the defaults do as well as a variant would."""
_WORTHWHILE_GAIN = 1.05
"""A register tile gives way to one that the threads share more evenly, if the product then ends so much sooner."""


@dataclass(frozen=True)
class ProductKnobs:
    """`groups` products of (rows, depth) by (depth, columns). `run` is the extent of the depth's innermost axis."""

    rows: Size
    columns: Size
    depth: Size
    run: Size
    groups: Size
    dtype: DType
    """The type of the sums."""
    target: Target
    batch_axes: int | None = None
    """If given, the groups are this many leading axes of the output, and each task packs its own panel."""
    micro_kernel: MicroKernel | None = None
    """By default, the target's best vector multiply-add."""
    data_encoding: Encoding | None = None
    """How the data is converted before the sums read it. With None, they read it where it lies."""
    weight_encoding: Encoding | None = None
    """How the weights are packed. By default, in the type of the sums."""
    narrow_weights: DType | None = None
    """The type that the packed weights have in memory, if each load of them must be widened."""

    @functools.cached_property
    def kernel(self) -> MicroKernel:
        """The micro-kernel in use."""
        if self.micro_kernel is not None:
            return self.micro_kernel
        kernels = micro_kernels_for(self.target, self.dtype, self.dtype, self.dtype, with_instructions=False)
        return next(iter(kernels.values()))

    @property
    def lanes(self) -> int:
        """How many columns a vector of sums spans."""
        if self.kernel.instruction is None:
            return lanes_for(self.columns, self.dtype, self.target)
        columns = self.kernel.instruction.loops[-1]
        return max(columns, min(self.kernel.rows * columns, self.target.lanes(self.dtype)))

    def panel(self, config: Config) -> int:
        """How many columns a register tile spans."""
        return int(config["vectors"] * self.lanes)

    def spans_columns(self, config: Config) -> bool:
        """Whether one task has all the columns of its rows."""
        return bool(config["panels"] * self.panel(config) >= typical(self.columns))

    def knobs(self) -> Knobs:
        """The register tile that takes least time, and the blocking that suits it."""
        quickest = self._best_tile(range(1, _MOST_VECTORS + 1))
        rows, vectors = self._balanced_tile(quickest)
        defaults = self._blocked(rows, vectors)
        # Packed rows share one pointer, so a tile may have more of them.
        most_rows = _MOST_PACKED_ROWS if self._packs_rows else _MOST_ROWS
        row_choices = range(self.kernel.rows, most_rows + 1, self.kernel.rows)
        knobs = {
            "rows": Choice(*row_choices, default=rows),
            "vectors": Choice(*dict.fromkeys([1, 2, 3, 4, 6, quickest[1]]), default=vectors),
            "row_tiles": Count(1, 2, 4, 8, 16, 32, default=defaults["row_tiles"]),
            "panels": Count(1, 2, 4, 16, default=defaults["panels"]),
            "slice": Count(0, 32, 64, 128, default=defaults["slice"]),
            "prefetch": Choice("none", "weights", "streams", "result", default=defaults["prefetch"]),
            "prefetch_rows": Choice(False, True, default=defaults["prefetch_rows"]),
        }
        if self.narrow_weights:
            knobs["widen"] = Choice("load", "panel", "whole", default=defaults["widen"])
        if self.kernel.lane_steps > 1:
            knobs["step"] = Choice(1, 2, 4, default=self._lane_steps)
        return knobs

    def variants(self, config: Config) -> list[Variant]:
        """Where the number of rows is open, tile the same panels again for small numbers of them."""
        if isinstance(self.rows, int) or self.batch_axes is not None:
            return []
        whole_panels = range(config["vectors"], _MOST_VECTORS + 1, config["vectors"])
        variants = []
        for most in _FEW_ROWS:
            if typical(self.rows, 1) <= most < as_index(self.rows).hi:
                planned = replace(self, rows=most)
                rows, vectors = planned._best_tile(whole_panels)
                knobs = {"rows": rows, "vectors": vectors, **planned._blocked(rows, vectors)}
                variants.append(Variant(self.rows, most, knobs))
        return variants

    def registers(self, rows: int, vectors: int) -> int:
        """How many vector registers a tile needs."""
        return self.kernel.registers(RegisterTile(rows, vectors, self._lane_steps))

    def step_cycles(self, rows: int, vectors: int) -> float:
        """How long a tile's step along the depth takes."""
        return self.kernel.cycles(RegisterTile(rows, vectors, self._lane_steps))

    @property
    def _packs_rows(self) -> bool:
        """An instruction that covers several rows loads them together, so they must be packed."""
        return self.kernel.rows > 1

    @property
    def _is_fixed(self) -> bool:
        return all(isinstance(size, int) for size in (self.rows, self.columns, self.groups))

    @property
    def _lane_steps(self) -> int:
        return self.kernel.lane_steps if typical(self.run) >= 2 * self.kernel.lane_steps else 1

    @property
    def _planned_rows(self) -> int:
        return max(self.rows, 1) if isinstance(self.rows, int) else max(typical(self.rows, 1), _MANY_ROWS)

    def _fitting_tiles(self, vector_counts: Sequence[int]) -> list[tuple[int, int]]:
        """The rows and the vectors of each tile that fits the registers; or, if none does, of the smallest."""
        row_counts = range(self.kernel.rows, max(_MOST_ROWS, self.kernel.rows) + 1, self.kernel.rows)
        tiles = [(rows, vectors) for vectors in vector_counts for rows in row_counts]
        return [tile for tile in tiles if self.registers(*tile) <= self.target.vector_registers] or tiles[:1]

    def _balanced_tile(self, quickest: tuple[int, int]) -> tuple[int, int]:
        """The quickest tile, unless its last few tasks would keep most of the threads waiting."""
        if not self._is_fixed or not has_many_threads(self.target):
            return quickest

        def busiest_cycles(tile: tuple[int, int]) -> float:
            cycles = self._blocking(*tile, self.kernel.factors[1]).busiest_tiles() * self.step_cycles(*tile)
            return cycles if tile == quickest else cycles * _WORTHWHILE_GAIN

        return min(self._fitting_tiles(range(1, max(quickest[1], 4) + 1)), key=busiest_cycles)

    def _best_tile(self, vector_counts: Sequence[int]) -> tuple[int, int]:
        """The rows and the vectors of the quickest tile that fits the registers."""
        fitting = self._fitting_tiles(vector_counts)
        if isinstance(self.rows, int):
            return min(fitting, key=lambda tile: self._cycles(*tile))
        few = replace(self, rows=_MOST_ROWS)
        for_few = {vectors: few._cycles(*few._best_tile([vectors])) for vectors in {tile[1] for tile in fitting}}

        def cycles_for_many_and_few(tile: tuple[int, int]) -> tuple[float, float]:
            """The variants must share the panels, so a tie goes to the width that suits them."""
            return round(self._cycles(*tile), 6), for_few[tile[1]]

        return min(fitting, key=cycles_for_many_and_few)

    def _cycles(self, rows: int, vectors: int) -> float:
        """The time for one step of the whole product, with the tiles shared among the threads."""
        full, rest = divmod(self.rows, rows) if isinstance(self.rows, int) else (self._planned_rows / rows, 0)
        per_panel = full * self.step_cycles(rows, vectors)
        if rest:
            per_panel += self.step_cycles(typical(round_up(rest, self.kernel.rows)), vectors)
        panel_count = math.ceil(typical(self.columns) / (vectors * self.lanes))
        tiles = math.ceil(self._planned_rows / rows) * panel_count * typical(self.groups, 1)
        return panel_count * per_panel / min(tiles, self.target.threads)

    def _blocked(self, rows: int, vectors: int) -> Config:
        """The defaults of the knobs that cut the product around a register tile."""
        blocking = self._blocking(rows, vectors, self.kernel.factors[1])
        widening = {}
        if self.narrow_weights:
            is_cheap = self._widens_by_one_instruction()
            widening["widen"] = "load" if self._widens_for_free() else blocking.widening(is_cheap=is_cheap)
            if widening["widen"] == "load":
                blocking = self._blocking(rows, vectors, self.narrow_weights)
        return {
            "row_tiles": blocking.task_tiles(),
            "panels": blocking.task_panels(),
            "slice": round_up(blocking.slice_steps(), self._lane_steps),
            "prefetch": blocking.prefetch(),
            "prefetch_rows": blocking.is_resident() and not self._packs_rows,
            **widening,
        }

    def _widens_for_free(self) -> bool:
        """AMD's Zen cores convert float16 on other pipes than they multiply on, so a widened copy saves nothing."""
        return self.narrow_weights is DType.FLOAT16 and self.target.model.startswith("znver")

    def _widens_by_one_instruction(self) -> bool:
        if self.narrow_weights is DType.FLOAT16:
            return self.target.converts_float16
        return self.kernel.factors[1].is_integer

    def _blocking(self, rows: int, vectors: int, weights: DType) -> Blocking:
        """Count the product in steps and bytes, given the type of the weights that the inner loop loads."""
        width = vectors * self.lanes
        groups = typical(self.groups, 1)
        run_steps = math.ceil(typical(self.run) / self.kernel.depth)
        return Blocking(
            target=self.target,
            groups=groups,
            tiles=math.ceil(self._planned_rows / rows),
            panels=math.ceil(typical(self.columns) / width),
            steps=math.ceil(typical(self.depth) * run_steps / typical(self.run)),
            run_steps=run_steps,
            weight_bytes=width * self.kernel.depth * weights.bytes,
            data_bytes=rows * self.kernel.depth * self.kernel.factors[0].bytes,
            sum_bytes=rows * width * self.dtype.bytes,
            result_bytes=self._planned_rows * typical(self.columns) * groups * self.dtype.bytes,
            is_fixed=self._is_fixed,
            packs_panels=self.batch_axes is not None,
            packs_rows=self._packs_rows,
        )
