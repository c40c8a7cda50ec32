// The bandits' tabs, the lists of contexts, the heading and the controls.

import { formatAddress } from "./address.js";
import { fetchJson } from "./api.js";
import { getElement, html, setContent } from "./elements.js";
import { COST_OR_VALUE_NAMES, formatExact } from "./format.js";

const listHierarchies = (bandit) => [bandit.levels, ...bandit.crossed];

/** A link that selects `path` in the hierarchy at `index`, and keeps the rest of the view. */
function buildPathLink(address, index, path, ...content) {
  const link = html("a", { "data-key": JSON.stringify([index, path]) }, content);
  updatePathLink(link, address);
  return link;
}

function updatePathLink(link, address) {
  const [index, path] = JSON.parse(link.dataset.key);
  link.href = formatAddress({ ...address, paths: address.paths.with(index, path), search: "" });
  link.ariaCurrent = link.dataset.key === JSON.stringify([index, address.paths[index]]);
}

/** Call before the new lists arrive, or a click on an old link would undo the last selection. */
export function updateContextLinks(address) {
  for (const link of getElement("contexts").querySelectorAll("a")) updatePathLink(link, address);
}

export function showTabs(bandits, address) {
  const buildTab = (name) => {
    const href = formatAddress({ name });
    return html("a", { href, "data-key": name, "aria-current": name === address.name }, name);
  };
  setContent("bandits", [...bandits.keys()].map(buildTab));
}

export function showHeading(address) {
  const { name, bandit, paths } = address;
  const finestNames = paths.flatMap((path) => path.slice(-1));
  document.title = `${finestNames.join(" × ") || name} · banditstream`;
  const buildBreadcrumbs = (path, index) =>
    html(
      "span",
      {},
      index === 0 && buildPathLink(address, 0, [], name),
      path.map((part, depth) => buildPathLink(address, index, path.slice(0, depth + 1), part)),
    );
  setContent("breadcrumbs", paths.map(buildBreadcrumbs));
  setContent("settings", bandit && listSettings(bandit, paths).filter(Boolean).join(" · "));
}

function listSettings(bandit, paths) {
  const finestLevels = listHierarchies(bandit).flatMap(
    (levels, index) => levels[paths[index].length - 1] ?? [],
  );
  const armFeatures = Object.keys(bandit.arm_features).join(", ");
  return [
    finestLevels.join(" × ") || "all contexts",
    bandit.policy,
    `${bandit.reward_type} reward`,
    `window ${bandit.reward_window}`,
    parseFloat(bandit.revision_window) && `revisions for ${bandit.revision_window}`,
    `half-life ${bandit.half_life}`,
    bandit.action?.round_to && `rounded to ${formatExact(bandit.action.round_to)}`,
    armFeatures && `arm features ${armFeatures}`,
  ];
}

/** What a feature is when the address has no value for it, as in `ModelReader.inspect`. */
function getFallbackValue({ min, max, values, default: configured }) {
  if (values.length) return String(configured ?? values[0]);
  return String(Number(configured ?? (min + max) / 2));
}

/** Each control's `name` is its parameter in the address. An empty one takes its placeholder. */
export function buildControls(bandit) {
  const buildInput = (name, placeholder) =>
    html("input", { name, placeholder, type: "number", step: "any" });
  const controls = Object.entries(bandit?.features ?? {}).map(([featureName, feature]) => {
    const [name, fallback] = [`feature.${featureName}`, getFallbackValue(feature)];
    const options = feature.values.map((value) => html("option", { value }, value));
    const control = options.length
      ? html("select", { name, "data-fallback": fallback }, options)
      : buildInput(name, fallback);
    return html("label", {}, featureName, control);
  });
  const costOrValueName = COST_OR_VALUE_NAMES[bandit?.payoff];
  if (costOrValueName) {
    const title = "Left empty, it is the median of recent requests";
    const text = bandit.action.relative ? `${costOrValueName} ÷ reference` : costOrValueName;
    controls.push(html("label", { title }, text, buildInput(costOrValueName, "")));
  }
  getElement("controls").replaceChildren(...controls);
}

export function setControls({ inputs, search }) {
  for (const control of getElement("controls").querySelectorAll("[name]"))
    control.value = inputs[control.name] || (control.dataset.fallback ?? "");
  getElement("search").value = search;
}

export async function showContexts(address, signal) {
  if (!address.bandit) return;
  const lists = await Promise.all(
    listHierarchies(address.bandit).map((levels, index) =>
      levels.length ? fetchHierarchy(address, levels, index, signal) : [],
    ),
  );
  setContent(
    "contexts",
    lists.flat().length ? lists : html("small", {}, "This bandit has no levels."),
  );
}

/** The links of one hierarchy: the selected branch with its children, or a search's matches. */
async function fetchHierarchy(address, levels, index, signal) {
  const containing = address.search.trim();
  // A context of the finest level is listed among its siblings.
  const branch = containing ? [] : address.paths[index].slice(0, levels.length - 1);
  const listing = await fetchJson(
    "contexts",
    { bandit: address.name, path: branch, containing, hierarchy_index: index ? index - 1 : null },
    signal,
  );
  const entries = [
    listing.paths.map((path) => {
      const ancestors = containing && html("small", {}, path.slice(0, -1).join(" / "));
      return buildPathLink(address, index, path, path.at(-1), ancestors);
    }),
    !listing.paths.length &&
      html("small", {}, containing ? "No match." : "None with evidence yet."),
    listing.has_more && html("small", {}, "There are more. Search to find them."),
  ];
  const nestEntries = (inner, name, depth) => [
    buildPathLink(address, index, branch.slice(0, depth), name),
    html("div", {}, inner),
  ];
  const rootName = index ? "all" : address.name;
  return [
    address.paths.length > 1 && html("h2", {}, levels.join(" / ")),
    containing ? entries : [rootName, ...branch].reduceRight(nestEntries, entries),
  ];
}
