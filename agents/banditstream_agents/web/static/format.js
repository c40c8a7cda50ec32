// Numbers, durations and times as text.

function createFormatter(options) {
  const formatter = new Intl.NumberFormat("en", options);
  return (value) => (value === null ? "–" : formatter.format(value + 0)); // -0 + 0 is 0
}

const buildPrecisionOptions = (maximumSignificantDigits) => ({
  maximumSignificantDigits,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});

export const formatInteger = createFormatter({ maximumFractionDigits: 0 });
export const formatNumber = createFormatter(buildPrecisionOptions(3));
export const formatExact = createFormatter(buildPrecisionOptions(6));
export const formatSigned = createFormatter({
  ...buildPrecisionOptions(3),
  signDisplay: "exceptZero",
});
export const formatPercent = createFormatter({ style: "percent", maximumSignificantDigits: 3 });
const formatTwoDigits = createFormatter(buildPrecisionOptions(2));

export const formatCount = (count, noun) =>
  `${formatInteger(count)} ${noun}${Math.round(count) === 1 ? "" : "s"}`;

const TIME_UNITS = Object.entries({ d: 86_400, h: 3600, min: 60, s: 1, ms: 0.001 });

/** The name and the seconds of the largest unit that fits. */
export const selectTimeUnit = (seconds) =>
  TIME_UNITS.find(([, size]) => seconds >= size) ?? TIME_UNITS.at(-1);

export function formatDuration(seconds) {
  const [unit, size] = selectTimeUnit(seconds);
  return `${formatTwoDigits(seconds / size)} ${unit}`;
}

export const formatAge = (seconds) =>
  `${seconds < 60 ? `${Math.max(Math.round(seconds), 0)} s` : formatDuration(seconds)} ago`;

/** As the server writes it. */
export const formatTime = (seconds) =>
  `${new Date(seconds * 1000).toISOString().slice(0, 19).replace("T", " ")} UTC`;

export const COST_OR_VALUE_NAMES = { margin: "cost", surplus: "value" };

/** On a relative range, money is in multiples of the reference. */
export const getMoneyUnit = (bandit) => (bandit.action?.relative ? "×" : "");

export const formatAction = (bandit, action) =>
  bandit.action
    ? (bandit.action.step || bandit.action.round_to ? formatExact : formatNumber)(action) +
      getMoneyUnit(bandit)
    : action;

/** The formatter of an inspection's `field`: "reward" or "payoff". */
export function selectFormatter(bandit, field, formatDigits = formatNumber) {
  if (field === "payoff" && bandit.payoff !== "reward")
    return (value) => formatDigits(value) + getMoneyUnit(bandit);
  return bandit.reward_type === "binary" ? formatPercent : formatDigits;
}
