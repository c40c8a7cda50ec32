// Polls the worker for what the address names, and shows it.

import { formatAddress, parseAddress } from "./address.js";
import { createPoller, fetchJson } from "./api.js";
import { buildMessage, getElement, html, setContent } from "./elements.js";
import { COST_OR_VALUE_NAMES, formatAge, formatExact } from "./format.js";
import { getServerTime } from "./host.js";
import {
  buildControls,
  setControls,
  showContexts,
  showHeading,
  showTabs,
  updateContextLinks,
} from "./navigation.js";
import { showOverview } from "./overview.js";
import { showTraffic } from "./traffic.js";
import { clearView, showMessage, showView } from "./view.js";

const MAX_VIEW_AGE_SECONDS = 10;
const SEARCH_DELAY_MS = 250;

const service = await fetchJson("service");
const bandits = new Map(service.bandits);
const lifts = new Map();
let address = {};
let status, statusError;
let shownView; // The view on the page: its `address`, its `data` and the `time` at which it came.

function showSummary() {
  showOverview({ address, status, statusError, lift: lifts.get(address.name) });
  const age = shownView && getServerTime() - shownView.time;
  setContent("view-age", shownView && `updated ${formatAge(age)}`);
  const isStale = shownView && (shownView.address !== address || age > MAX_VIEW_AGE_SECONDS);
  getElement("view").classList.toggle("stale", Boolean(isStale));
}

const pollStatus = createPoller(
  2,
  async (signal) => {
    [status, statusError] = [await fetchJson("status", null, signal), null];
    showTraffic(status);
    showSummary();
  },
  (error) => (statusError = error.message),
);

const pollLift = createPoller(3, async (signal) => {
  const { name, bandit } = address;
  if (bandit?.holdout) lifts.set(name, await fetchJson("lift", { bandit: name }, signal));
});

const pollContexts = createPoller(
  10,
  (signal) => showContexts(address, signal),
  (error) => setContent("contexts", html("small", {}, buildMessage(error.message))),
);

function rejectAddress(message) {
  shownView = null;
  clearView();
  showMessage(message, "fault");
}

const pollView = createPoller(
  3,
  async (signal) => {
    const requested = address;
    const { name, bandit, paths, inputs, error } = requested;
    if (error) return rejectAddress(error);
    const features = Object.keys(bandit.features)
      .map((feature) => [feature, inputs[`feature.${feature}`]])
      .filter(([, text]) => text);
    const costOrValueName = COST_OR_VALUE_NAMES[bandit.payoff];
    const parameters = {
      bandit: name,
      path: paths[0],
      crossed: paths.slice(1),
      features: Object.fromEntries(features),
      stake: inputs[costOrValueName] || null,
    };
    const view = await fetchJson("view", parameters, signal);
    shownView = { address: requested, data: view, time: getServerTime() };
    document
      .querySelector(`#controls [name="${costOrValueName}"]`)
      ?.setAttribute("placeholder", view.stake === null ? "unknown" : formatExact(view.stake));
    showView(requested, view);
    showSummary();
  },
  (error) => {
    // Old figures stay only under their own address.
    if (error.isBadRequest || shownView?.address !== address) rejectAddress(error.message);
    else showMessage(error.message, "fault");
  },
);

function navigate() {
  const previousName = address.name;
  address = parseAddress(bandits);
  if (address.name !== previousName) {
    buildControls(address.bandit);
    setContent("contexts");
    pollLift();
  }
  setControls(address);
  updateContextLinks(address);
  showTabs(bandits, address);
  showHeading(address);
  showSummary();
  pollView();
  pollContexts();
}

let searchTimer;
getElement("search").oninput = ({ target }) => {
  address.search = target.value;
  clearTimeout(searchTimer);
  searchTimer = setTimeout(() => {
    if (!address.error) history.replaceState(null, "", formatAddress(address));
    pollContexts();
  }, SEARCH_DELAY_MS);
};
getElement("controls").onchange = ({ target }) => {
  const inputs = { ...address.inputs, [target.name]: target.value };
  location.hash = formatAddress({ ...address, inputs });
};
window.onhashchange = navigate;
window.onresize = () => shownView && showView(shownView.address, shownView.data);
setContent("prefix", service.prefix);
setInterval(showSummary, 1000);
pollStatus();
navigate();
