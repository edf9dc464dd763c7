// Keeps the page live. It changes only what has changed, so the reader's selection, focus and scrolling stay.
const EVERY_MS = 5000;
const NO_ANSWER = "The controller does not answer, so this page is out of date.";
const REFUSALS = {
  401: "The dashboard's token is refused, so this page is out of date. Reload it to give the new one.",
  403: "The dashboard no longer answers under this name, so this page is out of date.",
  429: "The dashboard has too many requests, so this page is out of date.",
};

// An element with an id is only ever matched to itself, since sections come and go.
const isSame = (shown, fresh) => shown.nodeName === fresh.nodeName && shown.id === fresh.id;

function patch(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const ids = new Set([...fresh.children].map((child) => child.id));
  for (const gone of [...shown.children].filter((child) => child.id && !ids.has(child.id))) gone.remove();
  let next = shown.firstChild;
  for (const child of [...fresh.childNodes]) {
    while (child.nodeType === Node.ELEMENT_NODE && next?.nodeType === Node.TEXT_NODE) {
      const surplus = next;
      next = next.nextSibling;
      surplus.remove();
    }
    if (next && isSame(next, child)) {
      patch(next, child);
      next = next.nextSibling;
    } else {
      shown.insertBefore(child, next);
    }
  }
  while (next) {
    const surplus = next;
    next = next.nextSibling;
    surplus.remove();
  }
}

// Returns why the page could not be brought up to date, if it could not.
async function refresh() {
  // A URL may hold the token, and fetch refuses one that does.
  const options = { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(2 * EVERY_MS) };
  const reply = await fetch(location.origin + location.pathname + location.search, options);
  if (!reply.ok) return REFUSALS[reply.status] ?? `The dashboard fails (${reply.status}), so this page is out of date.`;
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  document.title = fresh.title;
  patch(document.querySelector("main"), fresh.querySelector("main"));
}

// The next refresh that works puts all of this back.
function withdrawVerdict() {
  const verdict = document.querySelector(".verdict");
  verdict.className = "verdict quiet";
  verdict.textContent = "unknown";
  document.title = document.title.replace(/: [^:]*$/, ": unknown");
  document.querySelector("main").className = "outdated";
}

async function keepLive() {
  const trouble = await refresh().catch(() => NO_ANSWER);
  Object.assign(document.getElementById("lost"), { hidden: !trouble, textContent: trouble ?? "" });
  if (trouble) withdrawVerdict();
  setTimeout(keepLive, EVERY_MS);
}

setTimeout(keepLive, EVERY_MS);
