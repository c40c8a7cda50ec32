// The first screen: whether the service serves, gets rewards and learns, and what it has earned.

import { buildMessage, buildTile, getElement, html, setContent } from "./elements.js";
import {
  formatAge,
  formatCount,
  formatInteger,
  formatNumber,
  formatSigned,
  formatTime,
} from "./format.js";
import { describeHostFault, getServerTime } from "./host.js";

const MAX_STATUS_AGE_SECONDS = 8;
const IDLE_SECONDS = 3600;
// From the most to the least severe.
const ALARM_NAMES = {
  never_rewarded: "Never arrived",
  stopped: "Stopped",
  only_sales: "Only sales",
  shortfall: "Too few",
};
const UNKNOWN = ["Unknown", ""];

export function showOverview({ address, status, statusError, lift }) {
  const age = status && getServerTime() - status.time;
  const connectionFault =
    describeHostFault() ||
    (statusError && `The status cannot be read: ${statusError}`) ||
    (age > MAX_STATUS_AGE_SECONDS &&
      `The last status is from ${formatTime(status.time)}; Kafka may be slow`);
  const faults = connectionFault ? [connectionFault] : (status?.faults ?? []);
  const buildNotice = (state) => (text) => html("li", { class: state }, buildMessage(text));
  setContent(
    "notices",
    faults.map(buildNotice("fault")),
    status?.pauses.map(buildNotice("warning")),
  );
  setContent("status-age", status && `updated ${formatAge(age)}`);

  const [verdict, state] = faults.length
    ? ["Needs attention", "fault"]
    : getServiceState(status, address);
  setContent("verdict", verdict);
  getElement("verdict").className = state;
  getElement("service").classList.toggle("stale", Boolean(connectionFault));
  if (!status) return;

  const activity = status.bandits[address.name];
  const alarms = status.feed_alarms.filter((alarm) => alarm.bandit === address.name);
  const buildAnswer = (question, answer, notes) => {
    const [text, className] = connectionFault ? UNKNOWN : answer;
    return buildTile(question, text, notes, className);
  };
  setContent(
    "overview",
    buildAnswer("Is it serving?", getServingState(status), describeServing(status)),
    address.bandit && [
      buildAnswer(
        "Are rewards arriving?",
        getRewardState(status, activity, alarms),
        activity && describeRewards(activity),
      ),
      buildAnswer(
        "Is it learning?",
        getLearningState(status, activity, alarms),
        activity && describeLearning(activity),
      ),
      buildTile("Earned over the holdout", ...describeLift(address.bandit, lift)),
    ],
  );
}

/** A bandit that nobody uses counts only while it is the one shown. */
function getServiceState(status, address) {
  if (!status) return ["Connecting", ""];
  const activities = Object.entries(status.bandits);
  const isWaiting =
    activities.every(([, activity]) => activity.last_reward_time === null) ||
    activities.some(
      ([name, { last_reward_time, decision_count }]) =>
        last_reward_time === null && (decision_count || name === address.name),
    );
  return isWaiting ? ["Waiting for rewards", "warning"] : ["Healthy", "ok"];
}

function getServingState({ partitions, silent_workers, unfinished }) {
  const silentPartitions = new Set(silent_workers.flatMap((worker) => worker.partitions));
  const served = partitions.filter((row) => row.worker && !silentPartitions.has(row.partition));
  if (unfinished || !served.length) return ["No", "fault"];
  return served.length < partitions.length ? ["Partly", "fault"] : ["Yes", "ok"];
}

function describeServing({ partitions, workers, rejections }) {
  const rate = partitions.reduce((sum, row) => sum + row.requests_per_second, 0);
  return [
    `${formatNumber(rate)} requests/s, ${formatCount(workers.length, "worker")}`,
    `${formatCount(rejections.count, "rejection")} in ${rejections.seconds / 60} min`,
  ];
}

const isRecent = (status, time) => time !== null && status.time - time < IDLE_SECONDS;

function getRewardState(status, activity, alarms) {
  for (const [cause, name] of Object.entries(ALARM_NAMES)) {
    const matches = alarms.filter((alarm) => alarm.cause === cause);
    const isPartial = matches.every((alarm) => alarm.path.length);
    if (matches.length) return [isPartial ? `${name} in part` : name, "fault"];
  }
  if (!activity) return UNKNOWN;
  if (activity.last_reward_time === null) return ["None yet", "warning"];
  return isRecent(status, activity.last_reward_time) ? ["Yes", "ok"] : ["Not lately", "warning"];
}

const describeRewards = ({ decision_count, rewarded_count, last_reward_time }) => [
  `${formatInteger(rewarded_count)} of ${formatCount(decision_count, "decision")} rewarded`,
  last_reward_time !== null && `last reward ${formatAge(getServerTime() - last_reward_time)}`,
];

function getLearningState(status, activity, alarms) {
  if (!activity) return UNKNOWN;
  if (activity.evidence === null) return ["No", "fault"];
  if (alarms.length) return ["Impaired", "fault"];
  if (status.has_late_windows) return ["Delayed", "fault"];
  if (!activity.evidence) return ["Not yet", "warning"];
  if (activity.decision_count && activity.last_reward_time === null)
    return ["Without rewards", "warning"];
  return isRecent(status, activity.last_learned_time) ? ["Yes", "ok"] : ["Not lately", "warning"];
}

const describeLearning = ({ evidence, last_learned_time }) => [
  evidence === null ? "its model has failed" : `${formatCount(evidence, "trial")} of evidence`,
  last_learned_time !== null && `last grew ${formatAge(getServerTime() - last_learned_time)}`,
];

/** The arguments of `buildTile` after the name. */
function describeLift(bandit, summary) {
  if (!bandit.holdout) return ["No holdout", [buildMessage("set `holdout` to measure it")]];
  if (!summary) return ["Measuring…"];
  const measured = `measured ${formatAge(getServerTime() - summary.time)}`;
  if (!summary.report) return ["No figure yet", [buildMessage(summary.message), measured]];
  const { overall, start } = summary.report;
  const scope = summary.is_partial ? "newest outcomes only, " : "";
  const period = `${scope}since ${formatTime(start).slice(0, 16)} UTC; ${measured}`;
  if (overall.doubt) return ["Cannot tell yet", [buildMessage(overall.doubt), period]];
  const { verdict, total, lift, baseline_payoff } = overall;
  const percent = formatSigned((100 * lift.mean) / baseline_payoff);
  return [
    [formatSigned(total.mean), html("mark", {}, verdict)],
    [
      `95% interval ${formatSigned(total.low)} to ${formatSigned(total.high)}` +
        (baseline_payoff > 0 ? `; ${percent}%` : ""),
      period,
    ],
    { better: "ok", worse: "fault" }[verdict],
  ];
}
