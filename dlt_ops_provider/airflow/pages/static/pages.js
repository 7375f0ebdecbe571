// Airflow shows these pages in a frame of its own origin. Opened directly, they work without one.
const airflow = window.frameElement ? window.parent : null;

function followTheme() {
  const theirs = airflow.document.documentElement;
  const copy = () => (document.documentElement.style.colorScheme = theirs.classList.contains("dark") ? "dark" : "light");
  new MutationObserver(copy).observe(theirs, { attributeFilter: ["class"] });
  copy();
}

const isInSideBar = () => airflow.location.pathname.startsWith(document.body.dataset.entry);

// A tab's own address is fixed. So Airflow's carries what the frame shows, as dlt_<name>, for links and reloads.
function shareAddress() {
  const theirs = new URL(airflow.location), here = new URL(location);
  const carried = [...theirs.searchParams].filter(([name]) => name.startsWith("dlt_"));
  const isNewFrame = !window.frameElement.dataset.seen;
  window.frameElement.dataset.seen = "yes";
  if (isNewFrame && carried.length) {
    carried.forEach(([name, value]) => here.searchParams.set(name.slice(4), value));
    if (here.href !== location.href) return location.replace(here);
  }
  carried.forEach(([name]) => theirs.searchParams.delete(name));
  [...here.searchParams].filter(([, value]) => value).forEach(([name, value]) => theirs.searchParams.set(`dlt_${name}`, value));
  airflow.history.replaceState(airflow.history.state, "", theirs);
}

// Airflow leaves the side bar's frame where it is when its entry is pressed again.
function followEntry() {
  const open = (event) => event.target.closest("a")?.pathname === document.body.dataset.entry && location.assign(document.body.dataset.overview);
  airflow.document.addEventListener("click", open, true);
  addEventListener("pagehide", () => airflow.document.removeEventListener("click", open, true));
}

// The frame may not load another page into Airflow's window, so links to Airflow go through its router.
function openInAirflow(event) {
  const link = event.target.closest("a[target=_top], a[data-login]");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if ("login" in link.dataset) {
    // Airflow's own page asks for a login as soon as it opens a view and finds that it has none.
    airflow.history.pushState(null, "", document.body.dataset.home);
    airflow.dispatchEvent(new PopStateEvent("popstate"));
  } else if (link.matches(".home") && isInSideBar()) {
    location.assign(document.body.dataset.overview);
  } else {
    airflow.history.pushState(null, "", link.href);
    airflow.dispatchEvent(new PopStateEvent("popstate"));
  }
}

const RETRY_MS = 3000;

function nameCells(row) {
  const headings = row.closest("table").tHead.rows[0].cells;
  [...row.cells].forEach((cell, at) => (cell.dataset.heading = headings[at].textContent));
}

function putAttentionFirst(body) {
  const rank = (row) => Number(row.querySelector("[data-rank]")?.dataset.rank ?? 1);
  const rows = [...body.rows].sort((a, b) => rank(a) - rank(b) || a.cells[0].textContent.localeCompare(b.cells[0].textContent));
  rows.forEach((row, at) => body.rows[at] !== row && body.insertBefore(row, body.rows[at]));
}

async function fill(row) {
  const waiting = row.lastElementChild;
  try {
    const response = await fetch(row.dataset.line);
    if (response.status === 401) return location.reload();
    if (!response.ok) throw new Error(`status ${response.status}`);
    waiting.outerHTML = await response.text();
  } catch (error) {
    waiting.textContent = `Airflow did not answer (${error.message}). Trying again…`;
    waiting.dataset.retry = "";
  }
  nameCells(row);
  putAttentionFirst(row.parentElement);
  if (row.querySelector("[data-retry]")) setTimeout(fill, RETRY_MS, row);
}

// Only the lines within a few screens are read, as each costs queries.
function fillLines() {
  const observer = new IntersectionObserver((entries) => {
    for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
      observer.unobserve(target);
      fill(target);
    }
  }, { root: document, rootMargin: "3000px" });
  document.querySelectorAll("[data-line]").forEach((row) => observer.observe(row));
}

document.addEventListener("DOMContentLoaded", () => {
  document.querySelectorAll("tbody tr").forEach(nameCells);
  fillLines();
  if (document.querySelector("p[data-retry]")) setTimeout(() => location.reload(), RETRY_MS);
  if (airflow) (isInSideBar() ? followEntry : shareAddress)();
});
if (airflow) {
  followTheme();
  document.addEventListener("click", openInAirflow);
}
