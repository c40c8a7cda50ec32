// The charts of a bandit with a numeric range.

import { createAxis, drawChart, findNearest } from "./charts.js";
import {
  formatAction,
  formatExact,
  formatNumber,
  formatPercent,
  formatTime,
  getMoneyUnit,
  selectFormatter,
  selectTimeUnit,
} from "./format.js";
import { buildSourceLegend, computePolicyFractions, describeSample } from "./recent.js";

const RELATIVE_TOLERANCE = 1e-6;
const FORMULAS = { margin: "(action − cost) × reward", surplus: "(value − action) × reward" };

/** Whether an action is outside the interval that the data covers, beyond rounding error. */
export function isExtrapolated(tried, action) {
  if (!tried) return false;
  const tolerance = RELATIVE_TOLERANCE * Math.max(...tried.map(Math.abs));
  return action < tried[0] - tolerance || action > tried[1] + tolerance;
}

export function describeTriedInterval({ bandit, inspection: { tried, actions } }) {
  if (!tried) return "";
  const [low, high] = tried.map((action) => formatNumber(action) + getMoneyUnit(bandit));
  const extent = low === high ? `only the action ${low}` : `actions from ${low} to ${high}`;
  const isShaded = actions.some((action) => isExtrapolated(tried, action));
  return `The data covers ${extent}${isShaded ? "; shaded regions are extrapolated" : ""}.`;
}

export function showRangeCharts(data) {
  const { payoff } = data.bandit;
  showPosterior(data, "reward", "Expected reward", "Mean and 90% band");
  if (payoff in FORMULAS)
    showPosterior(data, "payoff", `Expected ${payoff}`, `${FORMULAS[payoff]}; dotted at the best`);
  showBestProbabilities(data);
  showRecentDecisions(data);
}

/** A chart over the actions. `describeAction` gets an index in them. */
function drawActionChart(id, { bandit, inspection }, options, describeAction) {
  const { actions, tried } = inspection;
  const xAxis = createAxis(actions, (action) => formatExact(action) + getMoneyUnit(bandit), {
    isLog: bandit.action.scale === "log",
    margin: 0.5 / (actions.length + 1),
  });
  const plot = drawChart(id, { ...options, xAxis });
  const [first, last] = [actions[0], actions.at(-1)];
  if (isExtrapolated(tried, first) && first < tried[0])
    plot.addShading(first, Math.min(tried[0], last));
  if (isExtrapolated(tried, last) && last > tried[1])
    plot.addShading(Math.max(tried[1], first), last);
  plot.addReadout(actions, (index) => {
    const mark = isExtrapolated(tried, actions[index]) ? " (outside the data)" : "";
    return `${formatAction(bandit, actions[index])}${mark}: ${describeAction(index)}`;
  });
  return plot;
}

function showPosterior(data, field, title, note) {
  const { bandit, inspection, parent, ownName, parentName } = data;
  const series = parent ? { parent, own: inspection } : { own: inspection };
  const extent = Object.values(series).flatMap((posterior) =>
    Object.values(posterior[field]).flat(),
  );
  if (bandit.reward_type !== "real") extent.push(0);
  const yAxis = createAxis(extent, selectFormatter(bandit, field, formatExact), { margin: 0.03 });
  const legend = { own: ownName, parent: parent && parentName };
  const [formatValue, { mean, low, high }] = [selectFormatter(bandit, field), inspection[field]];
  const plot = drawActionChart(field, data, { title, note, legend, yAxis }, (index) => {
    const suffix = parent ? `; ${parentName} ${formatValue(parent[field].mean[index])}` : "";
    return `${formatValue(mean[index])} (${formatValue(low[index])} to ${formatValue(high[index])})${suffix}`;
  });
  for (const [name, { actions, best_action, [field]: interval }] of Object.entries(series)) {
    plot.addCurve(name, actions, interval);
    plot.addRule(`best ${name}`, best_action);
  }
}

function showBestProbabilities(data) {
  const { actions, probability_best: probabilities } = data.inspection;
  // An action is recorded in money, without the reference that would locate it on a relative range.
  const fractions =
    !data.bandit.action.relative &&
    computePolicyFractions(actions, data.recent, (action) => findNearest(actions, action));
  const options = {
    title: "Where actions fall",
    note: "Each action's chance of paying most",
    legend: { own: "chance of being best", policy: fractions && "policy's recent share" },
    yAxis: createAxis([0, ...probabilities, ...(fractions || [])], formatPercent),
  };
  const plot = drawActionChart("chances", data, options, (index) => {
    const suffix = fractions
      ? `; ${formatPercent(fractions[index])} of the policy's decisions`
      : "";
    return `${formatPercent(probabilities[index])} likely to be best${suffix}`;
  });
  plot.addBars("own", actions, probabilities, fractions ? -1 : 0);
  if (fractions) plot.addBars("policy", actions, fractions, 1);
}

function showRecentDecisions(data) {
  const range = data.bandit.action;
  const recent = data.recent.filter(([, action]) => typeof action === "number");
  const options = { title: "Recent decisions", note: describeSample({ ...data, recent }) };
  if (!recent.length) return drawChart("recent", options);
  const lastTime = recent.at(-1)[0];
  const [unit, unitSeconds] = selectTimeUnit(Math.max((lastTime - recent[0][0]) / 3, 1));
  const ages = recent.map(([time]) => (time - lastTime) / unitSeconds);
  const amounts = recent.map(([, action]) => action);
  const plot = drawChart("recent", {
    ...options,
    legend: buildSourceLegend(recent),
    xAxis: createAxis([-1, ...ages], (age) => `${formatExact(age)} ${unit}`, { margin: 0.02 }),
    yAxis: createAxis(range.relative ? amounts : [...amounts, range.min, range.max], formatExact, {
      isLog: range.scale === "log",
      margin: 0.03,
    }),
  });
  recent.forEach(([, action, source], index) => plot.addDot(source, ages[index], action));
  plot.addReadout(ages, (index) => {
    const [time, action, source] = recent[index];
    return `${formatExact(action)} at ${formatTime(time)}; ${source}`;
  });
}
