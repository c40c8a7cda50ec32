"""A backtest's verdicts and advice as sentences."""

from banditstream.backtest.advice import DURATION_MULTIPLES, Advice
from banditstream.backtest.estimators import Estimate, describe_unsupported
from banditstream.backtest.page_parts import format_interval
from banditstream.backtest.results import Result
from banditstream.backtest.study import Backtest
from banditstream.report import format_days, format_number

_LEARNING_DESCRIPTIONS = {
    "simulated": "Candidates start from what the log knew at its first scored decision, and go on "
    "learning from their own actions, in markets drawn from a model of the whole log.",
    "matched": "Candidates go on learning, but only from logged actions that they would have "
    "taken too. Live, they would have more evidence, so this errs against them.",
    "all": "Candidates go on learning from every outcome, including exploration that they "
    "would not have done themselves. This flatters those that explore little.",
    "frozen": "Candidates learned from everything known before the first scored decision, "
    "and nothing after.",
}
_HOLDOUT_ADVICE = "serve the candidate with a `holdout` and run `banditstream lift`"


def describe_log(report: Backtest) -> str:
    return (
        f"The log earned {format_interval(report.logged)} per decision "
        f"over {report.decisions:,} decisions. "
        f"Intervals are 95%. {_LEARNING_DESCRIPTIONS[report.learning]}"
    )


def describe_result(report: Backtest, result: Result) -> str:
    estimate = result.estimates[result.headline]
    if estimate.doubt or not estimate.gain:
        remedy = _describe_remedy(report, estimate)
        return f"{result.name}: cannot tell, because {estimate.doubt}. For a verdict, {remedy}."
    verdict = {
        "equivalent": f"equivalent to the log, within {100 * report.margin:g}%",
        "cannot tell": "cannot tell",
    }.get(result.verdict, f"{result.verdict} than the log")
    gain = f"{format_interval(estimate.gain, '+')} per decision"
    if (scale := report.logged.mean) > 0:
        mean, low, high = (
            v / scale for v in (estimate.gain.mean, estimate.gain.low, estimate.gain.high)
        )
        gain = f"{mean:+.1%} ({low:+.1%} to {high:+.1%})"
    method = f"the {result.headline} estimate"
    if result.learning != report.learning:
        method += " of a replay on the logged rewards"
    advice = f" {_describe_advice(report, result.advice)}" if result.advice else ""
    return f"{result.name}: {verdict}. The difference is {gain}, by {method}.{advice}"


def _describe_remedy(report: Backtest, estimate: Estimate) -> str:
    if not report.outcomes.get("decided"):
        return f"log each action's `propensity`, or {_HOLDOUT_ADVICE}"
    if estimate.doubt == describe_unsupported(estimate.unsupported or 0):
        return f"allow those actions and log them, or {_HOLDOUT_ADVICE}"
    return f"log more, with a higher `explore_share` or fewer actions, or {_HOLDOUT_ADVICE}"


def _describe_advice(report: Backtest, advice: Advice) -> str:
    if advice.run_radius is not None:
        return (
            f"Its runs differ by chance, by up to {_format_payoff(report, advice.run_radius)}. "
            "`--learning all` gives every candidate the same evidence, and so compares more "
            "finely; a wider `--margin` accepts the difference."
        )
    if advice.days is None:
        text = f"Logging {DURATION_MULTIPLES[-1]} times as long again would not tell."
    else:
        text = f"About {format_days(advice.days)} more of the same logging would tell."
    if plan := advice.exploration:
        text += (
            f" With `explore_share = {plan.explore_share:g}`, about {format_days(plan.days)} "
            f"would, at a cost of {_format_payoff(report, plan.cost)} meanwhile."
        )
    elif advice.days is None:
        text += f" For a verdict, pass a wider `--margin`, or {_HOLDOUT_ADVICE}."
    return text


def _format_payoff(report: Backtest, payoff: float) -> str:
    if report.logged.mean > 0:
        return f"{payoff / report.logged.mean:.1%} of the payoff"
    return f"{format_number(payoff)} per decision"
