// Sampled decisions. Each is its time, its action and its source.

import { formatInteger, formatTime } from "./format.js";

const SOURCES = ["policy", "holdout", "paused"];

export const buildSourceLegend = (recent) =>
  Object.fromEntries(
    SOURCES.map((name) => {
      const count = recent.filter(([, , source]) => source === name).length;
      return [name, count && `${name} (${formatInteger(count)})`];
    }),
  );

/** By index in `actions`, the fraction of the policy's decisions. Null if it made none. */
export function computePolicyFractions(actions, recent, findIndex) {
  const chosen = recent.filter(([, , source]) => source === "policy");
  const fractions = actions.map(() => 0);
  for (const index of chosen.map(([, action]) => findIndex(action)))
    if (index >= 0) fractions[index] += 1 / chosen.length;
  return chosen.length ? fractions : null;
}

export function describeSample({ bandit, inspection, recent }) {
  if (!recent.length) return "None in the sample of the newest actions";
  return [
    `A sample of ${formatInteger(recent.length)}`,
    bandit.action?.relative && "in money",
    inspection.position_effects.length && "at the first position",
    Object.keys(bandit.features).length && "whatever their features",
    `up to ${formatTime(recent.at(-1)[0])}`,
  ]
    .filter(Boolean)
    .join(", ");
}
