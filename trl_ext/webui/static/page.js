// What the tabs share: the token, asking the server, and the address, which holds what the page is showing.

const TOKEN_KEY = "trl_ext.token";
const MILLISECONDS_BETWEEN_BEATS = 1000;

const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const make = (tag, text, className = "") => Object.assign(document.createElement(tag), { textContent: text, className });
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const announce = (name) => dispatchEvent(new Event(name));

// The token leaves the address, so that a copied link or a screenshot does not give it away.
localStorage[TOKEN_KEY] = new URLSearchParams(location.search).get("token");
history.replaceState(null, "", location.pathname + location.hash);

function recall(storage, key) {
  try {
    return JSON.parse(storage[key]);
  } catch {
    return null;
  }
}

/** The token is read each time: once another tab has opened a restarted server's link, this one works again. */
async function post(route, body) {
  const response = await fetch(route, { method: "POST", body, headers: { "X-Token": localStorage[TOKEN_KEY] } }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  const state = !answer ? "down" : response.status === 401 ? "restarted" : "up";
  for (const notice of all(".connection p")) notice.hidden = notice.dataset.when !== state;
  return state === "up" ? answer : { failure: "The page has lost its server.", isLost: true };
}

const ask = (action, details) => post("ask", JSON.stringify({ action, ...details }));

/** One call at a time. Those that come meanwhile become one, and the running call is told that it is stale. */
function latestOnly(work) {
  let calls = 0;
  let isRunning = false;
  return async () => {
    calls += 1;
    if (isRunning) return;
    isRunning = true;
    try {
      for (let done = 0; done !== calls; ) {
        done = calls;
        await work(() => done !== calls);
      }
    } finally {
      isRunning = false;
    }
  };
}

/** Replace what `pane` holds, and keep the reader's place: the focus, what is unfolded, and how far it is scrolled. */
function setHtml(pane, html, fillIn = () => {}) {
  if (pane.html === html) return fillIn();
  const focused = pane.contains(document.activeElement) ? document.activeElement : {};
  const { selectionStart, selectionEnd } = focused;
  const places = all("details[id], div[id]", pane).map(({ id, open, scrollTop, scrollLeft }) => [id, { open, scrollTop, scrollLeft }]);
  pane.innerHTML = pane.html = html;
  for (const [id, place] of places) Object.assign(document.getElementById(id) ?? {}, place);
  fillIn();
  const successor = document.getElementById(focused.id);
  if (successor && selectionStart != null) Object.assign(successor, { selectionStart, selectionEnd });
  successor?.focus({ preventScroll: true });
}

const view = () => new URLSearchParams(location.hash.slice(1));

/** Each of `changes` is a value, or a list of them. */
function setView(changes) {
  const next = view();
  for (const [name, values] of Object.entries(changes)) {
    next.delete(name);
    for (const value of [values].flat()) next.append(name, value);
  }
  location.hash = next;
}

function showTab() {
  const wanted = view().get("tab") ?? (view().has("run") ? "run" : "");
  const open = all("main").find((tab) => tab.dataset.tab === wanted) ?? one("main");
  for (const tab of all("main")) tab.hidden = tab !== open;
  for (const button of all("nav button")) button.ariaSelected = String(button.value === open.dataset.tab);
  announce("beat");
}

one("nav")?.addEventListener("click", ({ target }) => target.value && setView({ tab: target.value }));
addEventListener("hashchange", showTab);
addEventListener("DOMContentLoaded", showTab);
setInterval(() => document.hidden || announce("beat"), MILLISECONDS_BETWEEN_BEATS);
