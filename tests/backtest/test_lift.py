from itertools import batched

import numpy as np
import polars as pl
import pytest
from logs import (
    LIFT_SCENARIOS,
    build_bandit,
    build_outcome,
    detects_difference,
    draw_daily_aggregates,
)

from banditstream.backtest import lift as lift_module
from banditstream.backtest.lift import compare_groups, measure_lift
from banditstream.files.log_blocks import convert_outcomes
from banditstream_schemas import UserError
from banditstream_schemas.keys import is_in_holdout

BANDIT = build_bandit(levels=["region"], arms=["a", "b"])


def measure_batches(batches):
    return measure_lift("b", BANDIT, [convert_outcomes(BANDIT, batch) for batch in batches])


def test_daily_interim_analyses_keep_the_false_positive_rate():
    runs = (draw_daily_aggregates(seed, **LIFT_SCENARIOS["stores"]) for seed in range(200))
    assert sum(map(detects_difference, runs)) <= 10


def generate_ramp(gain):
    """The market doubles just as the holdout falls from 90% to 10%."""
    rng = np.random.default_rng(1)
    for time in range(20_000):
        unit, region = f"u{rng.integers(3000)}", ("east", "west")[time % 2]
        fraction, base_payoff = (0.9, 10) if time < 10_000 else (0.1, 20)
        is_held_out = is_in_holdout("b", unit, fraction)
        payoff = base_payoff + rng.normal() + gain[region] * (not is_held_out)
        source = "holdout" if is_held_out else "policy"
        fields = {
            "unit": unit,
            "holdout": fraction,
            "source": source,
            "context": {"region": region},
        }
        yield build_outcome(time * 100, "a", payoff, **fields)


def test_a_ramp_does_not_confound_the_lift():
    report = measure_batches([list(generate_ramp({"east": 1, "west": 0}))])
    lift = report.overall.lift
    assert report.overall.verdict == "better"
    assert 0.35 < lift.low < 0.5 < lift.high < 0.65
    policy_decision_count = sum(stage.policy_decisions for stage in report.overall.stages)
    assert report.overall.total.mean == pytest.approx(lift.mean * policy_decision_count)
    verdicts = {name: result.verdict for name, result in report.by_level.items()}
    assert verdicts == {"east": "better", "west": "cannot tell"}
    assert report.looks[-1].lift.mean == pytest.approx(lift.mean)
    assert 20 <= len(report.looks) <= 50
    assert not report.notes


def test_merging_partial_sums_does_not_change_the_report(monkeypatch):
    outcomes = list(generate_ramp({"east": 1, "west": 0}))
    expected = measure_batches([outcomes])
    monkeypatch.setattr(lift_module, "_MIN_MERGED_ROWS", 1000)
    report = measure_batches(batched(outcomes, 1000, strict=True))
    assert report.overall.lift.low == pytest.approx(expected.overall.lift.low)
    assert [analysis.lift.low for analysis in report.looks] == pytest.approx(
        [analysis.lift.low for analysis in expected.looks]
    )


def test_an_interim_analysis_equals_the_analysis_of_the_log_until_then():
    outcomes = list(generate_ramp({"east": 1, "west": 0}))
    analysis = measure_batches([outcomes]).looks[20]
    expected = measure_batches([[o for o in outcomes if o.closed_at < analysis.time]]).overall.lift
    assert (analysis.lift.low, analysis.lift.high) == pytest.approx((expected.low, expected.high))


def test_repeating_each_units_decisions_does_not_narrow_the_interval():
    aggregates = draw_daily_aggregates(0, **LIFT_SCENARIOS["stores"])
    once = compare_groups(aggregates).lift
    tenfold = compare_groups(pl.concat([aggregates] * 10)).lift
    assert tenfold.mean == pytest.approx(once.mean)
    assert tenfold.high - tenfold.low >= once.high - once.low


def test_decisions_outside_the_experiment_are_counted_and_excluded():
    inside = list(generate_ramp({"east": 0, "west": 0}))[:2000]
    outside = [
        build_outcome(1, "a", 1e6),
        build_outcome(2, "a", 1e6, source="paused"),
        build_outcome(3, "a", None, holdout=0.9, status="withdrawn"),
        build_outcome(4, "a", 1e6, holdout=0.5),
    ]
    report = measure_batches([inside, [], outside])
    assert report.overall == measure_batches([inside]).overall
    assert sum(report.left_out.values()) == len(report.left_out) == 4


def test_a_sample_ratio_mismatch_is_reported():
    outcomes = list(generate_ramp({"east": 0, "west": 0}))[10_000:]
    remaining = [o for n, o in enumerate(outcomes) if o.source == "holdout" or n % 2]
    assert "more decisions than its share" in measure_batches([remaining]).notes[0]


def test_a_few_units_give_no_verdict():
    groups = [("policy", 9.0), ("holdout", 1.0)] * 500
    outcomes = [
        build_outcome(n, "a", payoff + n % 3, holdout=0.5, source=source, unit=str(n % 6))
        for n, (source, payoff) in enumerate(groups)
    ]
    overall = measure_batches([outcomes]).overall
    assert (overall.verdict, overall.doubt) == ("cannot tell", "each side needs at least 10 units")


def test_the_error_for_a_log_without_a_holdout_names_the_setting():
    with pytest.raises(UserError, match="set `holdout`"):
        measure_batches([[build_outcome(0, "a", 1.0)]])
