// Sorts and filters the tables. All the page's scripts are concatenated, and none parses text as
// HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const isShown = (element) => element.getClientRects().length > 0;

function sortBy(heading) {
  const table = heading.closest("table");
  const numeric = heading.classList.contains("number");
  const was = heading.getAttribute("aria-sort");
  const descending = was ? was === "ascending" : numeric;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");

  const keyOf = numeric ? numberIn : (cell) => cell.textContent;
  const compare = numeric
    ? (a, b) => (a > b) - (a < b)
    : new Intl.Collator("en", { numeric: true }).compare;
  const keyed = [...table.tBodies[0].rows].map((row) => [keyOf(row.cells[heading.cellIndex]), row]);
  keyed.sort(([a], [b]) => (descending ? compare(b, a) : compare(a, b)));
  table.tBodies[0].replaceChildren(...keyed.map(([, row]) => row));
  table.parentNode.scrollTop = 0;
}

// Returns a cell's sort key. A missing number sorts below all others, and an overflow above them.
function numberIn(cell) {
  const value = Number(cell.dataset.value ?? -Infinity);
  return Number.isNaN(value) ? Infinity : value;
}

// Returns a test of whether a layer's row matches `filter`. Text in double quotes must be a layer's
// whole name. Otherwise each word must occur in the row or in its modes, and a word that is a mode's
// whole name matches only that mode: conv-operand does not match conv-operand-combined.
function matcherFor(filter) {
  const quoted = /^"(.*)"$/.exec(filter.trim());
  if (quoted) return (row) => row.querySelector(".name").textContent === quoted[1];
  const words = filter.toLowerCase().split(/\s+/);
  const modeNames = new Set(all("#modes [data-filter]").map((row) => row.dataset.filter));
  return (row) => {
    const modes = row.querySelector("[data-tip]")?.dataset.tip ?? "";
    const text = `${row.textContent} ${modes}`.toLowerCase();
    const hasMode = (name) => modes.split(", ").includes(name);
    return words.every((word) => (modeNames.has(word) ? hasMode(word) : text.includes(word)));
  };
}

// Hides the rows that do not match, scrolls to the first that does, and says how many there are.
function filterLayers() {
  const filter = byId("filter").value;
  const showFree = byId("show-free")?.checked ?? false; // The box is absent if no layer is free.
  byId("layers").classList.toggle("show-free", showFree);
  const [rows, matches] = [all("#layers tbody tr"), matcherFor(filter)];
  for (const row of rows) row.hidden = !matches(row);
  const matching = rows.filter((row) => !row.hidden);
  const free = showFree ? 0 : matching.filter((row) => row.matches(".free")).length;
  byId("count").value = `${matching.length - free} of ${rows.length} layers`;
  byId("no-match").hidden = !filter || matching.length > 0;
  byId("free-matches").hidden = !filter || free === 0;
  byId("free-matches").textContent =
    `Show the ${free === 1 ? "free layer that matches" : `${free} free layers that match`}`;
  document.querySelector("#layers .scroll").scrollTop = 0;
}

// Copies each column's heading onto its numeric cells, for narrow windows that show rows as cards.
function labelCells() {
  for (const cell of all("td.number")) {
    cell.dataset.label = cell.closest("table").tHead.rows[0].cells[cell.cellIndex].textContent;
  }
}
