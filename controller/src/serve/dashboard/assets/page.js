// Keeps the page live, and keeps what the reader has opened, scrolled to or selected.
const EVERY_MS = 5000;

async function refresh() {
  // A URL may hold the token, and fetch refuses one that does.
  const reply = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(2 * EVERY_MS) });
  if (!reply.ok) throw new Error(reply.statusText);
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  if (!getSelection().isCollapsed) return;
  const kept = [...document.querySelectorAll("main [id]")].map((part) => ({
    id: part.id,
    open: part.open,
    top: (part.querySelector(".scroll") ?? part).scrollTop,
  }));
  document.title = fresh.title;
  document.querySelector("main").replaceWith(fresh.querySelector("main"));
  for (const { id, open, top } of kept) {
    const part = document.getElementById(id);
    if (!part) continue;
    part.open = open;
    (part.querySelector(".scroll") ?? part).scrollTop = top;
  }
}

setInterval(async () => {
  if (document.hidden) return;
  document.getElementById("lost").hidden = await refresh().then(() => true, () => false);
}, EVERY_MS);
