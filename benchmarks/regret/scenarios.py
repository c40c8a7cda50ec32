"""The benchmark's scenarios. Tune on the open ones only: the held-out ones test that tuning."""

from dataclasses import replace
from functools import partial

from banditstream.simulation import SCENARIOS, Scenario, curves
from banditstream.simulation.scenarios import DELAYED_SCENARIOS

from .catalogs import CATALOGS, LISTS
from .held_out import HELD_OUT
from .realistic import REALISTIC_HELD_OUT, REALISTIC_OPEN
from .varied import VARIED, build_bandit, list_arms

REALISTIC = REALISTIC_OPEN | REALISTIC_HELD_OUT
EDGE_CASES = {
    "arms near 1": Scenario(
        bandit=build_bandit(arms=list_arms(4)),
        curve=partial(curves.compute_click_rates, rate=0.97),
        effect_sds=(1.5,),
        decisions=8_000,
        rounds=80,
        days=7,
    ),
}
_STEADY = {
    name: scenario
    for name, scenario in SCENARIOS.items()
    if name not in {"coins", *REALISTIC, *CATALOGS, *DELAYED_SCENARIOS}
}
_CHANGING = {
    f"{name}, {change}": replace(scenario, change=change, days=84)
    for change in ("drifting", "sudden")
    for name, scenario in _STEADY.items()
}
BUILT_IN = _STEADY | _CHANGING
OPEN = BUILT_IN | VARIED
ALL_SCENARIOS = OPEN | HELD_OUT | REALISTIC | EDGE_CASES | CATALOGS


def get_seeds(name, max_count=None):
    """The seeds that are reported, and other ones on which peers are tuned."""
    first_seed = 0 if name in BUILT_IN else 5_000
    # With arms or a single context, a few runs that settle on a wrong action decide the mean.
    bandit = ALL_SCENARIOS[name].bandit
    count_with_levels, count_without_levels = (20, 60) if bandit.action else (200, 600)
    if name in REALISTIC:
        count_with_levels = count_without_levels = 20 if bandit.action else 60
    if name in LISTS and max_count:  # a slow peer learns from every position on its own
        return range(first_seed, first_seed + 10), range(first_seed + 1_000, first_seed + 1_002)
    if name in CATALOGS:
        count_with_levels = count_without_levels = 30
    count = max_count or (count_with_levels if bandit.levels else count_without_levels)
    return range(first_seed, first_seed + count), range(
        first_seed + 1_000, first_seed + 1_000 + max(count // 10, 4)
    )
