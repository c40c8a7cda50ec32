// The table of a bandit with arms. Each has a row, so that its whole name fits.

import { createAxis } from "./charts.js";
import { buildCaption, buildTable, html, setContent, svg } from "./elements.js";
import { formatInteger, formatPercent, selectFormatter } from "./format.js";
import { buildSourceLegend, computePolicyFractions, describeSample } from "./recent.js";

const MAX_ARM_COUNT = 12;
const HEADINGS = [
  "Arm",
  "Expected reward, 90% band",
  "Chance of being best",
  "Policy's recent share",
  "Recent decisions",
];

const toCssPercent = (fraction) => `${(100 * fraction).toFixed(2)}%`;
const buildStrip = (...marks) => svg("svg", { "aria-hidden": true }, marks);

export function showArms(data) {
  const { bandit, inspection, parent, recent, arm_features, ownName, parentName } = data;
  const { actions, payoff, probability_best } = inspection;
  const indices = [...actions.keys()]
    .sort((a, b) => payoff.mean[b] - payoff.mean[a])
    .slice(0, MAX_ARM_COUNT);
  const intervals = indices.map((index) =>
    [inspection, parent].map((posterior) => posterior && getInterval(posterior, actions[index])),
  );
  const rewardAxis = createAxis(intervals.flat(2).filter(Number.isFinite));
  const timeAxis = createAxis(recent.map(([time]) => time));
  const fractions = computePolicyFractions(actions, recent, (action) => actions.indexOf(action));
  const formatReward = selectFormatter(bandit, "reward");

  const rows = indices.map((index, row) => {
    const arm = actions[index];
    const [mean, low, high] = intervals[row][0].map(formatReward);
    const features = Object.hasOwn(arm_features, arm) ? Object.entries(arm_features[arm]) : [];
    const dots = recent
      .filter(([, action]) => action === arm)
      .map(([time, , source]) => {
        const cx = toCssPercent(timeAxis.locate(time));
        return svg("circle", {
          class: `dot ${source}`,
          cx,
          cy: source === "policy" ? 5 : 11,
          r: 2.2,
        });
      });
    return [
      [html("b", {}, arm), html("small", {}, features.map((pair) => pair.join(" ")).join(" · "))],
      [mean, html("small", {}, ` ${low} to ${high}`), buildIntervals(rewardAxis, intervals[row])],
      buildBar("own", probability_best[index]),
      buildBar("policy", fractions?.[index] ?? null),
      buildStrip(dots),
    ];
  });
  const scope =
    indices.length < actions.length
      ? `The best ${indices.length} of ${formatInteger(actions.length)} arms`
      : "Arms";
  const legend = { own: ownName, parent: parent && parentName, ...buildSourceLegend(recent) };
  setContent(
    "arms",
    buildCaption(scope, legend),
    buildTable(HEADINGS, rows),
    html(
      "small",
      {},
      `Recent decisions: ${describeSample(data).replace(/./, (c) => c.toLowerCase())}`,
    ),
  );
}

/** The arm's mean, low and high reward. Null if the inspection lacks it. */
function getInterval({ actions, reward }, arm) {
  const index = actions.indexOf(arm);
  return index < 0 ? null : [reward.mean[index], reward.low[index], reward.high[index]];
}

function buildIntervals(axis, [own, parent]) {
  const buildMarks = (series, interval, y) => {
    const [cx, x1, x2] = interval.map((value) => toCssPercent(axis.locate(value)));
    return [
      svg("line", { class: `interval ${series}`, x1, x2, y1: y, y2: y }),
      svg("circle", { class: `point ${series}`, cx, cy: y, r: 3 }),
    ];
  };
  return buildStrip(buildMarks("own", own, 4), parent && buildMarks("parent", parent, 12));
}

const buildBar = (series, fraction) => [
  formatPercent(fraction),
  buildStrip(
    svg("rect", { class: `bar ${series}`, y: 1, height: 6, rx: 2, width: toCssPercent(fraction) }),
  ),
];
