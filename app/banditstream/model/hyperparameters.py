"""What is learned from all cells together, and the statistics that it is learned from."""

from msgspec import Struct

from banditstream.model.list_positions import PositionStatistics
from banditstream.model.periods import PeriodEffects, PeriodStatistics
from banditstream.model.prior import TierPriors, TierStatistics
from banditstream.model.trimming import TrimmedSum

MAX_GROUPS = 256
_MAX_GROUP_ELEMENTS = 200_000


class Hyperparameters(Struct, array_like=True):
    """`tiers` holds only under the prior's `settings`. `noise` is for when evidence has decayed."""

    version: int = 0
    settings: str = ""
    tiers: TierPriors | None = None
    noise: float | None = None
    beta: tuple[float, float] = (1.0, 1.0)
    likelihood: tuple[float, float] | None = None
    periods: PeriodEffects | None = None
    position_effects: list[float] = []
    """The offsets of a list's positions from the second on, relative to the first."""


class ScanStatistics(Struct, array_like=True):
    """Sums over some nodes and cells, under one version of the hyperparameters.

    The lists are empty without cells. `periods` has None for a grouping with too many nodes.
    `backfit_change` is how far the trees still moved each other, in sds.
    """

    tiers: TierStatistics
    likelihood: list[TrimmedSum] = []
    periods: list[PeriodStatistics | None] = []
    backfit_change: float = 0.0
    positions: PositionStatistics | None = None

    def merge(self, other: ScanStatistics) -> ScanStatistics:
        likelihood = [a.merge(b) for a, b in zip(self.likelihood, other.likelihood, strict=False)]
        periods = list(map(_merge_periods, self.periods, other.periods, strict=False))
        return ScanStatistics(
            self.tiers.merge(other.tiers),
            likelihood or self.likelihood or other.likelihood,
            periods or self.periods or other.periods,
            max(self.backfit_change, other.backfit_change),
            self.positions.merge(other.positions) if self.positions else other.positions,
        )


def get_max_groups(size: int) -> int:
    """How many nodes of `size` coefficients a grouping may have."""
    return min(MAX_GROUPS, _MAX_GROUP_ELEMENTS // size**2)


def _merge_periods(
    first: PeriodStatistics | None, second: PeriodStatistics | None
) -> PeriodStatistics | None:
    if first is None or second is None:
        return None
    merged = first.merge(second)
    return merged if len(merged.identifiers) <= get_max_groups(first.totals.shape[1] - 1) else None
