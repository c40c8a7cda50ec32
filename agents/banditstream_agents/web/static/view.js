// One context's posterior and recent decisions, or why there are none to show.

import { showArms } from "./arms.js";
import { showDelay, showPositions } from "./bandit_charts.js";
import { buildMessage, buildTile, getElement, html, setContent } from "./elements.js";
import {
  COST_OR_VALUE_NAMES,
  formatAction,
  formatExact,
  formatInteger,
  formatPercent,
  getMoneyUnit,
  selectFormatter,
} from "./format.js";
import { describeTriedInterval, isExtrapolated, showRangeCharts } from "./range_charts.js";

const MAX_LARGE_NAME_LENGTH = 16;
let shownBandit;

export function showMessage(text, state = "warning") {
  setContent("view-message", text && buildMessage(text));
  getElement("view-message").className = state;
}

export function clearView() {
  for (const { id } of document.querySelectorAll("#view [id]:not(#charts)")) setContent(id);
}

export function showView({ name, bandit, paths }, view) {
  const reasonToHide = findReasonToHide(bandit, paths, view);
  if (reasonToHide || bandit !== shownBandit) clearView();
  shownBandit = bandit;
  showMessage(reasonToHide || findWarning(bandit, view));
  if (reasonToHide) return;
  // The parent is one level coarser in the first hierarchy that has a name.
  const names = [name, ...(paths.find((path) => path.length) ?? [])];
  const data = { ...view, bandit, ownName: names.at(-1), parentName: names.at(-2) };
  setContent("facts", buildSummaryTiles(data));
  setContent("tried", describeTriedInterval(data));
  (bandit.action ? showRangeCharts : showArms)(data);
  showPositions(bandit, view.inspection.position_effects); // First: it sets the other's width.
  showDelay(view.inspection.delay);
}

/** The message to show in place of figures that would mislead, or null. */
function findReasonToHide(bandit, paths, { inspection, parent, recent, stake }) {
  if (parent && !inspection.own_evidence && !recent.length) {
    const context = paths.flat().join(" / ");
    return `The service has no evidence and no recent decision for \`${context}\`. Check its spelling: a new context starts from its parent's figures.`;
  }
  if (bandit.arms === "open" && !inspection.own_evidence)
    return "No arm has any evidence here yet.";
  if (stake === null || !(bandit.payoff in COST_OR_VALUE_NAMES)) return null;
  const [lowest, highest] = [inspection.actions[0], inspection.actions.at(-1)];
  const formatMoney = (amount) => formatExact(amount) + getMoneyUnit(bandit);
  if (bandit.payoff === "margin" ? stake < highest : stake > lowest) return null;
  return `At a ${COST_OR_VALUE_NAMES[bandit.payoff]} of ${formatMoney(stake)}, no action from ${formatMoney(lowest)} to ${formatMoney(highest)} earns a ${bandit.payoff}.`;
}

function findWarning(bandit, { inspection, stake }) {
  if (stake === null && bandit.payoff in COST_OR_VALUE_NAMES)
    return `No recent request gives a ${COST_OR_VALUE_NAMES[bandit.payoff]}. Enter one: until then the payoff shown is not the real one.`;
  if (inspection.own_evidence) return null;
  const source = inspection.borrowed_evidence ? "other contexts" : "the prior";
  return `There is no evidence here yet, so these figures come from ${source}.`;
}

function buildSummaryTiles({ bandit, inspection, parent, parentName }) {
  const { actions, payoff, best_action, own_evidence, borrowed_evidence } = inspection;
  const formatPayoff = selectFormatter(bandit, "payoff");
  const [mean, low, high] = [payoff.mean, payoff.low, payoff.high].map((values) =>
    formatPayoff(values[actions.indexOf(best_action)]),
  );
  return [
    buildBestTile(bandit.action ? "Best action" : "Best arm", bandit, inspection),
    buildTile(`Its expected ${bandit.payoff}`, mean, [`90% band ${low} to ${high}`]),
    parent?.best_action != null && buildBestTile(`Parent's best: ${parentName}`, bandit, parent),
    buildTile("Own evidence", formatInteger(own_evidence), [
      "trials, after decay",
      borrowed_evidence >= 1 && `${formatInteger(borrowed_evidence)} in other contexts`,
    ]),
  ];
}

function buildBestTile(title, bandit, inspection) {
  const { actions, best_action, probability_best, tried } = inspection;
  let sum = 0;
  const cumulative = probability_best.map((probability) => (sum += probability));
  const formatQuantile = (level) =>
    formatAction(bandit, actions[cumulative.findIndex((partial) => partial >= level * sum)]);
  const note = bandit.action
    ? `90% likely from ${formatQuantile(0.05)} to ${formatQuantile(0.95)}`
    : `${formatPercent(probability_best[actions.indexOf(best_action)])} likely to be best`;
  const text = formatAction(bandit, best_action);
  const mark = isExtrapolated(tried, best_action) && html("mark", {}, "outside the data");
  return buildTile(title, [text, mark], [note], text.length > MAX_LARGE_NAME_LENGTH ? "long" : "");
}
