// The view as the part of the address after #, so that it can be shared.
//
// `at` repeats for the bandit and each name along `levels`. The other parameters are
// `crossed.LEVEL`, `feature.NAME`, `cost` or `value`, and `search`.

import { COST_OR_VALUE_NAMES } from "./format.js";

/**
 * `paths` has the context's names along `levels`, and then along each crossed hierarchy.
 * `inputs` maps the parameter of each control to its text. `error` says what is invalid.
 */
export function parseAddress(bandits) {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const [name = bandits.keys().next().value, ...path] = parameters.getAll("at");
  const bandit = bandits.get(name);
  const address = { name, bandit, paths: [path], inputs: {}, search: "" };
  if (!bandit)
    return { ...address, error: `There is no bandit \`${name}\`. Choose one at the top.` };

  const takeParameter = (key) => {
    const value = parameters.get(key);
    parameters.delete(key);
    return value;
  };
  takeParameter("at");
  address.search = takeParameter("search") ?? "";
  for (const key of listInputKeys(bandit)) address.inputs[key] = takeParameter(key) ?? "";
  for (const levels of bandit.crossed) {
    const names = levels.map((level) => takeParameter(`crossed.${level}`) || null);
    const depth = [...names, null].indexOf(null);
    if (names.slice(depth).some(Boolean))
      address.error = `The address lacks \`crossed.${levels[depth]}\`.`;
    address.paths.push(names.slice(0, depth));
  }
  for (const key of parameters.keys())
    address.error = `The address has a parameter \`${key}\`, which \`${name}\` does not take.`;
  return address;
}

function listInputKeys({ features, payoff }) {
  const keys = Object.keys(features).map((name) => `feature.${name}`);
  return payoff in COST_OR_VALUE_NAMES ? [...keys, COST_OR_VALUE_NAMES[payoff]] : keys;
}

export function formatAddress({ name, bandit, paths = [[]], inputs = {}, search = "" }) {
  const [path, ...crossed] = paths;
  return `#${new URLSearchParams([
    ...[name, ...path].map((part) => ["at", part]),
    ...crossed.flatMap((parts, index) =>
      parts.map((part, depth) => [`crossed.${bandit.crossed[index][depth]}`, part]),
    ),
    ...Object.entries({ ...inputs, search }).filter(([, text]) => text),
  ])}`;
}
