// Keeps the page current, and searches as one types. The server draws everything.

const REFRESH_MILLISECONDS = 5000;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const gone = /** @type {HTMLElement} */ (document.querySelector("#gone"));
const input = /** @type {HTMLInputElement} */ (document.querySelector("input"));

let latest = new AbortController();
let shown = "";

/** @returns {Promise<void>} */
async function refresh() {
  // An older answer must not replace a newer one.
  latest.abort();
  latest = new AbortController();
  const { signal } = latest;
  try {
    const response = await fetch(`fleet${location.search}`, { signal });
    const markup = await response.text();
    gone.hidden = response.ok;
    if (response.ok && markup !== shown) {
      shown = markup;
      main.innerHTML = markup;
    }
  } catch {
    if (!signal.aborted) gone.hidden = false;
  }
}

input.addEventListener("input", () => {
  history.replaceState(null, "", `?${new URLSearchParams({ q: input.value })}`);
  refresh();
});

setInterval(() => {
  // It would take away what someone is about to copy.
  if (!document.hidden && getSelection()?.type !== "Range") refresh();
}, REFRESH_MILLISECONDS);
