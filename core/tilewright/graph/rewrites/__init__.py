"""The built-in rewrites. They enter the registry as a plugin's do, and those of one phase are tried in this order."""

from tilewright.dispatch.plugins import hookimpl
from tilewright.dispatch.registry import Registry
from tilewright.graph.rewrites import (
    attention,
    chains,
    composites,
    moves,
    norms,
    quantised,
    siblings,
    spectra,
    tiled_keys,
)

TILEWRIGHT_INTERFACE = 1


@hookimpl
def tilewright_register(registry: Registry) -> None:
    registry.add_rewrites(norms.keep_sum_wide, spectra.phase_of_zero, spectra.phase_of_negative_real)
    registry.add_rewrites(
        quantised.quantise_to_preferred_sign,
        quantised.widen_without_flip,
        quantised.skip_round_trip,
        quantised.requantise_residual,
        quantised.add_residual,
        quantised.requantise_product,
        quantised.multiply_integers,
    )
    registry.add_rewrites(
        norms.fold_batch_norm,
        tiled_keys.tile_keys,
        composites.fall_apart,
        norms.gather_group_norm,
        norms.gather_softmax,
        norms.skip_shift_of_softmax,
        moves.merge_reshapes,
        moves.merge_reshapes_around_cast,
        moves.take_before_choosing,
        moves.fold_pad,
        moves.scatter_rows,
        attention.gather_attention,
        siblings.merge_products,
    )
    registry.add_rewrites(chains.gather_chain, chains.gather_first_pair)
