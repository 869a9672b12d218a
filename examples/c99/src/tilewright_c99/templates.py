"""Convolutions and matrix products, faster than their plain loops."""

import tilewright as tw
from tilewright.plugin.gpu import ProductTemplate
from tilewright.plugin.templates import Knobs, expand, inline


class Tiles(ProductTemplate, target="c99", name="tiles"):
    """A few rows by a few columns of sums stay in registers, so that each load serves several products."""

    def knobs(self, work: tw.Workload) -> Knobs:
        return {"rows": tw.Choice(1, 2, 4, default=4), "columns": tw.Choice(4, 8, 16, default=8)}

    def compute(self, work: tw.Workload, config: tw.Config) -> tw.Tensor:
        return self.product(work).stages(config["rows"], config["columns"], step=1)

    def schedule(self, s: tw.Schedule, work: tw.Workload, config: tw.Config) -> None:
        inline(s, "conv.pad")
        _, row, column = self.product(work).loops(s, s.output)
        rows, row = s.split(row, [None, config["rows"]])
        columns, column = s.split(column, [None, config["columns"]])
        s.reorder(rows, columns, row, column)

        group, row, column, k = s.compute_at("product.acc", columns)
        s.reorder(group, k, row, column)
        expand(s, row, column)
