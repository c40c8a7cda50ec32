"""The statistics of some nodes from which the priors of their tiers are learned."""

import numpy as np

from banditstream.model.arrays import Array
from banditstream.model.evidence import WEIGHTED_PRECISION
from banditstream.model.forest import Marginals
from banditstream.model.model import Model
from banditstream.model.nodes import SENTINEL
from banditstream.model.prior import TierStatistics


def compute_tier_statistics(model: Model, slots: Array, now: float) -> TierStatistics:
    """A and B of `prior`, from the log likelihood's gradient and curvature in each node's offset.

    With the node's message (J, h) and its parent's mean m and covariance C, the score is h - J m
    and the information J - J C J. So the parent is integrated out, and so is a main effect of the
    same context.
    """
    forest, nodes, size = model.forest, model.forest.nodes, model.design.size
    products, expected = np.zeros((2, len(model.effects.tiers), size, size))
    slots = slots[(nodes.tier[slots] != model.effects.empty_tier) & ~nodes.is_repeated[slots]]
    if model.family.is_fixed or not len(slots):
        return TierStatistics(products, expected)
    noise, is_cell = model.get_likelihood().noise, forest.is_cell(slots)
    slots = np.append(slots[is_cell], slots[~is_cell])
    mean, covariance = _compute_parent_marginals(model, slots, forest.quantize_time(now))
    messages = model.layout.get_matrices(nodes.outgoing[slots])[:, :-1]
    precision = np.ascontiguousarray(messages[:, :, :-1])
    scores = (messages[:, :, -1] - np.matvec(precision, mean)) / noise.scale**0.5
    unabsorbed = np.eye(size) - precision @ covariance
    information = unabsorbed @ precision
    # Decayed evidence is less noisy than its weight says, so its scores are smaller.
    own_precision = np.maximum(nodes.incoming[slots, model.layout.matrix_start], 1e-300)
    corrections = (
        1 - nodes.incoming[slots, WEIGHTED_PRECISION].clip(0, own_precision) / own_precision
    )
    noise_part = information @ nodes.gain[slots, :, :-1] @ unabsorbed.mT
    information -= corrections[:, None, None] * noise_part
    if model.effects.has_arms:
        inner = slice(is_cell.sum(), None)
        _couple_main_effects(model, slots[inner], scores[inner], information[inner])
    for tier in np.unique(nodes.tier[slots]).tolist():
        is_in_tier = nodes.tier[slots] == tier
        products[tier] = scores[is_in_tier].T @ scores[is_in_tier]
        expected[tier] = information[is_in_tier].sum(axis=0)
    return TierStatistics(products, expected)


def _compute_parent_marginals(model: Model, slots: Array, now: float) -> Marginals:
    """`slots` has the cells first. A cell's parent is the sum of all effects but its own."""
    forest, is_cell = model.forest, model.forest.is_cell(slots)
    query = forest.build_cell_query(slots[is_cell])
    query = query._replace(
        cells=np.full_like(query.cells, SENTINEL),
        cell_tiers=np.full_like(query.cells, model.effects.empty_tier),
    )
    cell_marginals = forest.compute_posteriors(query, now)
    node_marginals = forest.compute_node_marginals(forest.nodes.parents[slots[~is_cell], 0], now)
    return Marginals(*map(np.concatenate, zip(cell_marginals, node_marginals, strict=True)))


def _couple_main_effects(model: Model, slots: Array, scores: Array, information: Array) -> None:
    """Correct `scores` and `information`, in place, for the overlap of a context's two effects.

    Let B be the sum of the arms' information about the constant, and v the variance that the main
    effects add. The main effect's information is 1 / (1 / B + v), and Woodbury's identity gives
    the arms'. The scores move to where the arms' sum equals the main effect's, which backfitting
    reaches only slowly while the arms' variance is too large.
    """
    nodes, tiers = model.forest.nodes, model.effects.tiers
    _, contexts = np.unique(nodes.context[slots], return_inverse=True)
    is_main = np.array([tier.role == "main_effect" for tier in tiers])[nodes.tier[slots]]

    def sum_by_context(values: Array) -> Array:
        return np.asarray(np.bincount(contexts, values)[contexts])

    constants = information[:, 0, 0].clip(1e-100)
    main_sums, arm_sums = sum_by_context(constants * is_main), sum_by_context(constants * ~is_main)
    precisions = sum_by_context(nodes.incoming[slots, model.layout.matrix_start] * ~is_main)
    is_paired = (main_sums > 0) & (precisions > 0)
    variances = is_paired * (1 / main_sums.clip(1e-100) - 1 / precisions.clip(1e-100)).clip(0, 1e12)
    shrinkage = is_paired / (1 + variances * arm_sums)
    gaps = shrinkage * sum_by_context(np.where(is_main, -1, 1) * scores[:, 0])

    columns = information[:, :, 0] * ~is_main[:, None]
    scores -= (variances * gaps)[:, None] * columns
    scores[:, 0] += is_main * gaps
    information -= (variances * shrinkage)[:, None, None] * columns[:, :, None] * columns[:, None]
    ratios = np.where(is_main & is_paired, (shrinkage * arm_sums / constants).clip(max=1), 1)
    information *= ratios[:, None, None]
