// Keeps the page live. It changes only what has changed, so the reader's selection, focus and scrolling stay.
const EVERY_MS = 5000;
const NO_ANSWER = "The controller does not answer, so this page is out of date.";
const REFUSALS = {
  401: "The dashboard's token is refused, so this page is out of date. Reload it to give the new one.",
  403: "The dashboard no longer answers under this name, so this page is out of date.",
  429: "The dashboard has too many requests, so this page is out of date.",
};

// The ids of the sections that the reader has opened. One that goes away for a while comes back open.
const opened = new Set();
document.addEventListener("toggle", ({ target }) => opened[target.open ? "add" : "delete"](target.id), true);

// An element's children by what each stands for: its id, its key or a list item's words, or else its place
// among those of its kind.
function childrenByKey(element) {
  const counts = new Map();
  return new Map([...element.childNodes].map((child) => {
    const words = child.nodeName === "LI" ? child.textContent : "";
    const key = `${child.nodeName} ${child.id || child.dataset?.key || words}`;
    counts.set(key, (counts.get(key) ?? 0) + 1);
    return [`${counts.get(key)} ${key}`, child];
  }));
}

// Makes `children` the element's children. A node that is moved loses its selection and focus, so the others move.
function arrange(element, children) {
  const kept = new Set(children);
  for (const child of [...element.childNodes]) if (!kept.has(child)) child.remove();
  const inUse = [getSelection().anchorNode, getSelection().focusNode, document.activeElement];
  let next = element.firstChild;
  for (const child of children) {
    const isInUse = () => child.parentNode === element && inUse.some((node) => child.contains(node));
    if (child === next || isInUse()) next = child.nextSibling;
    else element.insertBefore(child, next);
  }
}

// Makes `shown` like `fresh`, and returns it.
function patch(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return shown;
  }
  if (shown.isEqualNode(fresh)) return shown;
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const earlier = childrenByKey(shown);
  const refreshed = ([key, child]) => (earlier.has(key) ? patch(earlier.get(key), child) : child);
  arrange(shown, [...childrenByKey(fresh)].map(refreshed));
  return shown;
}

// Returns why the page could not be brought up to date, if it could not.
async function refresh() {
  // A URL may hold the token, and fetch refuses one that does.
  const options = { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(2 * EVERY_MS) };
  const reply = await fetch(location.origin + location.pathname + location.search, options);
  if (!reply.ok) return REFUSALS[reply.status] ?? `The dashboard fails (${reply.status}), so this page is out of date.`;
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  document.title = fresh.title;
  for (const section of fresh.querySelectorAll("details")) section.open ||= opened.has(section.id);
  patch(document.querySelector("main"), fresh.querySelector("main"));
}

// The next refresh that works puts all of this back.
function withdrawClaims() {
  const verdict = document.querySelector(".verdict");
  verdict.className = "verdict quiet";
  verdict.textContent = "unknown";
  document.title = document.title.replace(/: [^:]*$/, ": unknown");
  document.querySelector("main").className = "outdated";
  for (const element of document.querySelectorAll("[data-fixed]")) element.textContent = element.dataset.fixed;
}

async function keepLive() {
  const trouble = await refresh().catch(() => NO_ANSWER);
  const notice = trouble ? `${trouble} It is from ${document.querySelector("main").dataset.time} UTC.` : "";
  const alert = document.getElementById("lost");
  if (alert.textContent !== notice) Object.assign(alert, { hidden: !trouble, textContent: notice });
  if (trouble) withdrawClaims();
  setTimeout(keepLive, EVERY_MS);
}

setTimeout(keepLive, EVERY_MS);
