"""The arrays of a `Forest`, in the form that kernels take."""

from typing import NamedTuple

from banditstream.model.arrays import Array

SENTINEL = 0  # the slot above every root, and the value of an unused link
MESSAGE_BUFFER, CHANGE_BUFFER, MEAN_BUFFER = range(3)  # in `ForestPrior.buffers`


class Nodes(NamedTuple):
    """A row for each slot. A cell has a link to every tree, and other nodes use the first link."""

    incoming: Array  # a cell's own evidence, or the sum of the children's messages
    outgoing: Array  # the last message
    time: Array  # that the weights of both refer to
    identifier: Array  # the same on every worker, and never 0
    context: Array  # likewise, but shared by the nodes of one context in all trees
    tier: Array
    rank: Array  # twice the depth, plus one for a partial aggregate; higher ranks send first
    is_repeated: Array  # a copy of a node of the main tree
    parents: Array  # (slots, links)
    targets: Array  # where messages go: the parent, or a partial aggregate below it
    offsets: Array  # (slots, links, size): the other trees' effects, taken out of each message
    gain: Array  # with `covariance`, the node given its parent
    covariance: Array
    solved_at: Array  # the time for which those two hold
    is_dirty: Array
    needs_publish: Array
    marks: Array  # scratch space, 0 between calls
    queue: Array  # scratch space for a list of slots


class ForestPrior(NamedTuple):
    """The prior of all trees, and the scratch space of the kernels that solve them."""

    mean: Array  # (size,), of the roots
    covariances: Array  # by tier
    factors: Array  # by tier, in the first `ranks` rows
    ranks: Array
    traces: Array  # without a flat constant
    cumulative: Array  # (trees, depths, size, size): the sum of the covariances down to a depth
    shared_depths: Array  # by tree, the depth of its last repeated node; -1 for the main tree
    half_life: float
    workspace: Array  # for `gaussian`
    buffers: Array  # scratch space for two evidence vectors, and for a mean
