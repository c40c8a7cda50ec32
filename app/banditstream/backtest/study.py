"""A backtest: each candidate replayed and ranked, with warnings about the log."""

import statistics
from collections.abc import Callable, Mapping

from msgspec import Struct

from banditstream.backtest.estimators import DIRECT_ESTIMATOR, Interval, compute_logged_value
from banditstream.backtest.evaluation import BacktestSetup, Evaluation
from banditstream.backtest.log import Log
from banditstream.backtest.replay import Learning
from banditstream.backtest.reproduction import reproduce_log
from banditstream.backtest.results import Result, build_result
from banditstream.backtest.reward_model.misfit import find_misfit
from banditstream.backtest.reward_model.model import RewardModel
from banditstream.backtest.scored_sample import OVERALL, ScoredSample
from banditstream.model.periods import PERIOD_SECONDS
from banditstream.report import format_days
from banditstream_schemas import Bandit, UserError

DEFAULT_MARGIN = 0.02

_MAX_UNRESOLVED_FRACTION = 0.2


class Backtest(Struct):
    """`candidates` are ranked by gain. Those that are neither better nor worse keep their order.

    `headline` is the estimator that gives most of their verdicts.
    """

    bandit: str
    payoff: str
    level: str | None
    learning: Learning
    margin: float
    seed: int
    start: float
    end: float
    decisions: int
    logged: Interval
    headline: str
    candidates: list[Result]
    outcomes: dict[str, int]
    notes: list[str]


def check_comparable(label: str, logged: Bandit, candidate: Bandit) -> None:
    if candidate.payoff != logged.payoff:
        raise UserError(f"{label} maximises `{candidate.payoff}`, but the log `{logged.payoff}`")
    if (candidate.action is None) != (logged.action is None):
        raise UserError(f"one of {label} and the log has `arms`, and the other an `action` range")


def backtest(
    log: Log,
    name: str,
    candidates: Mapping[str, Bandit],
    *,
    learning: Learning = "simulated",
    margin: float = DEFAULT_MARGIN,
    start: float | None = None,
    seed: int = 0,
    report_progress: Callable[[int], None] = lambda decisions: None,
) -> Backtest:
    """Decisions are scored from `start`: by default all, or the later half if `frozen`."""
    logged, start = log.bandit, _get_scoring_start(log, learning, start)
    for label, bandit in candidates.items():
        check_comparable(label, logged, bandit)
    model = RewardModel(log, candidates.values(), seed)
    sample, misfit = ScoredSample(log, model, start, seed), find_misfit(model)
    setup = BacktestSetup(name, log, sample, start, seed, margin, misfit, report_progress)
    results, notes = [], []
    if misfit:
        notes.append(f"The direct estimate is withheld, because {misfit}.")
    if misfit and learning == "simulated":
        learning = "matched"
    if learning == "matched" and not log.has_propensities:
        learning = "all"
    should_reproduce = learning == "simulated" and log.has_propensities
    reproduction = reproduce_log(setup) if should_reproduce else None
    if reproduction and reproduction.setup.lead_time:
        setup = reproduction.setup
        delay = format_days((log.min_delay - setup.lead_time) / PERIOD_SECONDS)
        notes.append(f"Candidates learn rewards after {delay}, which reproduces the log best.")
    for label, bandit in candidates.items():
        evaluation = _evaluate_candidate(setup, bandit, learning, reproduction)
        reason = evaluation.validator.first_error
        if evaluation.rejected_count == sample.decision_count:
            raise UserError(f"{label} would reject every logged request: {reason}")
        if rejected_count := evaluation.rejected_count:
            notes.append(f"{label} would reject {rejected_count:,} requests: {reason}.")
        if bandit.reward_window != logged.reward_window:
            replayed = "only its delay" if learning == "simulated" else "the log's"
            notes.append(f"{label} has another `reward_window`, but {replayed} is replayed.")
        results.append(build_result(label, setup, evaluation))

    return Backtest(
        bandit=name,
        payoff=logged.payoff,
        level=log.level,
        learning=learning,
        margin=margin,
        seed=seed,
        start=start,
        end=log.get_time_quantile(1),
        decisions=sample.decision_count,
        logged=compute_logged_value(evaluation.tallies[OVERALL]),
        headline=statistics.mode(result.headline for result in results),
        candidates=sorted(results, key=_get_sort_key),
        outcomes=dict(log.kind_counts),
        notes=notes + _list_caveats(log, model, evaluation.overridden_count),
    )


def _evaluate_candidate(
    setup: BacktestSetup, bandit: Bandit, learning: Learning, reproduction: Evaluation | None
) -> Evaluation:
    if reproduction and bandit == setup.log.bandit:
        estimate = reproduction.compute_estimates()[DIRECT_ESTIMATOR]
        if estimate.verdict == "equivalent":
            return reproduction
    return Evaluation(setup, bandit, learning)


def _get_sort_key(result: Result) -> float:
    gain = result.estimates[result.headline].gain
    return -gain.mean if gain and result.verdict in ("better", "worse") else 0.0


def _get_scoring_start(log: Log, learning: Learning, start: float | None) -> float:
    if not log.count_evaluation_rows():
        counts = ", ".join(f"{count:,} {kind}" for kind, count in log.kind_counts.items()) or "none"
        hint = (
            ". Imported history teaches but is not scored: to score it, pass its file to `backtest`"
        )
        raise UserError(
            f"no decision of the policy has a reward in this period (outcomes: {counts})"
            + hint * bool(log.kind_counts["observed"])
        )
    if start is None:
        return log.get_time_quantile(0.5 if learning == "frozen" else 0)
    if not log.count_evaluation_rows(start):
        raise UserError("no decision was made after --score-from")
    return log.get_time_quantile(0, start)


def _list_caveats(log: Log, model: RewardModel, overridden_count: int) -> list[str]:
    notes = []
    if overridden_count:
        notes.append(
            f"{overridden_count:,} decisions had another action applied than was drawn. "
            "They count as unsupported."
        )
    if unrewarded_count := sum(log.kind_counts[kind] for kind in ("skipped", "held", "withdrawn")):
        notes.append(
            f"{unrewarded_count:,} decisions have no reward (skipped, held or withdrawn) "
            "and are left out. "
            "If that depended on the action, the estimates are biased."
        )
    if log.has_propensities and (unscored_count := log.kind_counts["no propensity"]):
        notes.append(f"{unscored_count:,} decisions have no propensity, so they are not scored.")
    if centers := sorted(peak.center for peak in model.peaks if not peak.is_certain):
        actions = " and ".join(f"{model.encoder.decode_amount(center):.3g}" for center in centers)
        notes.append(
            f"Actions near {actions} have high rewards, from a narrow peak or by chance. "
            "The intervals allow for both."
        )
    for column, fraction in model.measure_unresolved_fractions().items():
        if fraction > _MAX_UNRESOLVED_FRACTION:
            notes.append(
                f"For {fraction:.0%} of decisions, the reward model has no effect of "
                f"`{column.removeprefix('context.')}`, so the direct estimate leaves out what a "
                "candidate gains from that level."
            )
    return notes
