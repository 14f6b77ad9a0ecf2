// The page is complete without this script, which adds sorting, filtering, zooming and tips.
// It never parses text as HTML.
"use strict";

const TIP_MARGIN = 14; // pixels from the pointer, and from the window's edge
const CLOSE_ZOOM = 8; // from here on, the timeline shows fine ticks and the bars' edges

const byId = (id) => document.getElementById(id);
const rowOf = (layer) => byId(`layer-${layer}`);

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
}

// A missing number sorts below all others, and an overflow above them.
function numberIn(cell) {
  const value = Number(cell.dataset.value ?? -Infinity);
  return Number.isNaN(value) ? Infinity : value;
}

function filterLayers() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const showFree = byId("show-free")?.checked ?? false; // there is no box without free layers
  byId("layers").classList.toggle("show-free", showFree);
  for (const row of byId("layers").querySelector("tbody").rows) {
    const text = row.textContent.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
}

// Gives a class to a layer's row and to its shapes in every picture, and takes it from all others.
function mark(className, layer) {
  for (const old of document.querySelectorAll(`.${className}`)) old.classList.remove(className);
  if (layer === undefined) return;
  for (const part of document.querySelectorAll(`[data-layer="${layer}"], #layer-${layer}`)) {
    part.classList.add(className);
  }
}

function layerAt(target) {
  const row = target.closest("tr[id]");
  return row ? row.id.replace("layer-", "") : target.closest("[data-layer]")?.dataset.layer;
}

function selectLayerAt(target) {
  const layer = layerAt(target);
  if (layer === undefined) return;
  mark("selected", layer);
  if (target.closest("tr")) return;
  rowOf(layer).hidden = false; // the filter may have hidden it
  rowOf(layer).scrollIntoView({ block: "center" });
}

function element(name, ...children) {
  const made = document.createElement(name);
  made.append(...children);
  return made;
}

// A layer's tip is made from its row, so that the page holds each fact once.
function describe(row) {
  const headings = row.closest("table").tHead.rows[0].cells;
  const copy = (cell) => cell.cloneNode(true).childNodes;
  const isFilled = (cell) => (cell.matches(".number") ? cell.dataset.value : cell.textContent);
  const [, name, route, ...figures] = row.cells;
  const pairs = figures
    .filter(isFilled)
    .map((cell) => element("div", element("dt", headings[cell.cellIndex].textContent),
                                  element("dd", ...copy(cell))));
  return [element("p", ...copy(name)), element("p", ...copy(route)), element("dl", ...pairs)];
}

function showTip(target) {
  const { layer, tip } = target.closest("[data-layer], [data-tip]")?.dataset ?? {};
  const parts = [...(tip ? [element("p", tip)] : []), ...(layer ? describe(rowOf(layer)) : [])];
  byId("tip").replaceChildren(...parts);
  byId("tip").hidden = parts.length === 0;
}

function placeTip({ clientX, clientY }) {
  const tip = byId("tip");
  if (tip.hidden) return;
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - TIP_MARGIN;
  const below = clientY + TIP_MARGIN;
  const above = Math.max(0, clientY - TIP_MARGIN - tip.offsetHeight);
  tip.style.left = `${Math.max(0, Math.min(clientX + TIP_MARGIN, rightmost))}px`;
  tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : above}px`;
}

// Keeps the middle of the view where it is.
function zoomTimeline() {
  const tracks = byId("tracks");
  const view = tracks.parentNode;
  const middle = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
  const scale = 2 ** byId("zoom").value;
  tracks.style.width = `${100 * scale}%`;
  tracks.classList.toggle("close", scale >= CLOSE_ZOOM);
  view.scrollLeft = middle * view.scrollWidth - view.clientWidth / 2;
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("th")) sortBy(target.closest("th"));
  else selectLayerAt(target);
});
document.addEventListener("mouseover", (event) => {
  mark("hovered", layerAt(event.target));
  showTip(event.target);
  placeTip(event);
});
document.addEventListener("mousemove", placeTip);
document.addEventListener("scroll", () => (byId("tip").hidden = true), true);
byId("layers").addEventListener("input", filterLayers);
byId("zoom").addEventListener("input", zoomTimeline);
