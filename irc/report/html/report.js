// What the pointer, the keyboard and the history do. The page is complete without any script.

// Tab stops once in each of these, at its selected or its slowest part; arrows move within it.
const GROUPS = "#layers tbody, .graph, .lane, .buffers, .topic";
const PARTS = "tr[id], [data-layer]";
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -1e9, End: 1e9 };

let selected; // a layer's number
let reached = null; // the part that the keyboard is on, until the pointer moves

const partsOf = (group) => all(PARTS, group).filter(isShown);

function setTabStop(group, stop) {
  for (const old of all('[tabindex="0"]', group)) old.tabIndex = -1;
  if (stop) stop.tabIndex = 0;
}

function chooseTabStops() {
  const timeOf = (part) => Number(rowOf(layerAt(part)).cells[3].dataset.value ?? 0);
  const slower = (a, b) => (a && timeOf(a) >= timeOf(b) ? a : b);
  for (const group of all(GROUPS)) {
    const parts = partsOf(group);
    const chosen = parts.find((part) => part.matches(".selected"));
    setTabStop(group, chosen ?? parts.reduce(slower, null));
  }
}

function select(layer) {
  selected = layer;
  mark("selected", layer);
  revealBox();
  revealBars();
  chooseTabStops();
}

// A shape also leads to its layer's row.
function choose(target) {
  const layer = layerAt(target);
  if (layer === undefined) return;
  if (rowOf(layer).hidden) {
    byId("filter").value = "";
    filterLayers();
  }
  select(layer);
  remember();
  if (target.closest("tr")) return;
  rowOf(layer).scrollIntoView({ block: "center" });
  rowOf(layer).focus({ preventScroll: true });
}

// Each entry of the history keeps the controls and the selection. The browser's own restoring is
// turned off, since it would set the controls and tell no script.
function remember() {
  const [filter, zoom] = [byId("filter").value, byId("zoom").value];
  history.replaceState({ filter, zoom, showFree: byId("show-free")?.checked, selected }, "");
}

function restore() {
  const { state } = history;
  if (state) {
    byId("filter").value = state.filter;
    byId("zoom").value = state.zoom;
    if (byId("show-free")) byId("show-free").checked = state.showFree;
  }
  filterLayers();
  zoomTimeline();
  select(state ? state.selected : selected);
  remember();
}

function pressKey(event) {
  const { target, key } = event;
  if (event.altKey || event.ctrlKey || event.metaKey || target.matches("input")) return;
  if (key === "Escape") {
    select(undefined);
    remember();
    reached = null;
    byId("tip").hidden = true;
  }
  if (!target.matches(PARTS)) return;
  const group = target.closest(GROUPS);
  if (key === "Enter" || key === " ") choose(target);
  else if (group && key in STEPS) {
    const parts = partsOf(group);
    const next = parts[Math.max(0, Math.min(parts.indexOf(target) + STEPS[key], parts.length - 1))];
    setTabStop(group, next);
    next.focus();
  } else return;
  event.preventDefault();
  reach(document.activeElement);
}

function reach(part) {
  reached = part?.matches(PARTS) ? part : null;
  mark("hovered", reached ? layerAt(reached) : undefined);
  showReachedTip();
}

function showReachedTip() {
  if (reached) showTipBeside(reached);
  else byId("tip").hidden = true;
}

function point({ target, clientX, clientY }) {
  mark("hovered", layerAt(target));
  showTip(target);
  placeTip(clientX, clientY);
}

labelCells();
for (const part of all(PARTS)) {
  part.tabIndex = part.closest(GROUPS) ? -1 : 0;
  if (part.matches("tr")) continue;
  part.role = "button";
  if (part.matches("rect")) part.ariaLabel = part.dataset.tip;
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("th")) sortBy(target.closest("th"));
  else choose(target);
});
document.addEventListener("keydown", pressKey);
document.addEventListener("focusin", ({ target }) => {
  if (target.matches(":focus-visible")) reach(target);
});
document.addEventListener("focusout", () => reached && reach(null));
// Scrolling under a resting pointer sends mouseover too, but not mousemove.
document.addEventListener("mouseover", (event) => reached || point(event));
document.addEventListener("mousemove", (event) => {
  if (reached) {
    reached = null;
    point(event);
  }
  placeTip(event.clientX, event.clientY);
});
document.addEventListener("scroll", showReachedTip, true);
byId("layers").addEventListener("input", () => {
  filterLayers();
  chooseTabStops();
  remember();
});
byId("zoom").addEventListener("input", zoomTimeline);
byId("zoom").addEventListener("change", remember);
addEventListener("pageshow", restore);
addEventListener("popstate", restore);
