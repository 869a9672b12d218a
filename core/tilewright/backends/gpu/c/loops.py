"""What a dialect may ask of a loop, to choose its hints."""

from tilewright.ir import expr
from tilewright.ir.kernel import For, allocated, statements, stores, written


class LoopFacts:
    def __init__(self, loop: For) -> None:
        self._body = loop.body

    @property
    def is_innermost(self) -> bool:
        return not any(isinstance(statement, For) for statement in statements(self._body))

    @property
    def holds_only_a_loop(self) -> bool:
        return len(self._body) == 1 and isinstance(self._body[0], For)

    @property
    def may_carry(self) -> bool:
        """Whether an iteration may read what an earlier one wrote, as a sum's does, or may end the loop."""
        lasting = written(self._body).difference(allocated(self._body))
        for store in stores(self._body):
            places = {used for target in store.targets for index in target.args[1:] for used in index.uses}
            reads = places.union(load.args[0] for load in expr.loads(store.values))
            if store.exits or store.intrinsic is not None or not lasting.isdisjoint(reads):
                return True
        return False
