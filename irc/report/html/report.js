// Handles the pointer, the keyboard and the browser's history. The page is readable without
// scripts.

// Each of these containers is one Tab stop, at its selected or else its slowest part. The arrow
// keys move within a container.
const GROUPS = "tbody, .graph, .lane, .buffers, .states, .topic";
const PARTS = "tr[id], [data-layer], [data-filter]";
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -1e9, End: 1e9 };

let selected; // The index of the selected layer, if there is one.
let reached = null; // The element that has the keyboard's focus. Moving the pointer clears this.

const partsOf = (group) => all(PARTS, group).filter(isShown);

function setTabStop(group, stop) {
  for (const old of all('[tabindex="0"]', group)) old.tabIndex = -1;
  if (stop) stop.tabIndex = 0;
}

function chooseTabStops() {
  const timeOf = (part) => Number(rowOf(layerAt(part))?.cells[3].dataset.value ?? 0);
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

// Replaces the filter in a new history entry, so that Back restores the user's own filter.
function pushFilter(filter) {
  remember();
  // Back then scrolls to the selection, if there is one, in place of the old scroll position.
  history.scrollRestoration = selected === undefined ? "auto" : "manual";
  history.pushState(history.state, "");
  history.scrollRestoration = "auto";
  byId("filter").value = filter;
  filterLayers();
}

// Handles a click on a row of Accuracy or Modes: the layer table shows only that row's layers.
function showLayersOf(row) {
  pushFilter(row.dataset.filter);
  select(undefined);
  remember();
  byId("layers").scrollIntoView();
  partsOf(byId("layers"))[0]?.focus({ preventScroll: true });
}

// Handles a click or Enter. Choosing a shape also scrolls to its layer's row.
function choose(target) {
  if (target.closest("[data-filter]")) return showLayersOf(target.closest("[data-filter]"));
  const layer = layerAt(target);
  if (layer === undefined) return;
  if (rowOf(layer).hidden) {
    selected ??= layer; // If nothing was selected, Back returns to the shape that was clicked.
    pushFilter("");
  }
  select(layer);
  remember();
  if (target.closest("tr")) return;
  rowOf(layer).scrollIntoView({ block: "center" });
  rowOf(layer).focus({ preventScroll: true });
}

// Saves the filter, the zoom and the selection in the current history entry. The inputs have
// autocomplete off, because the browser's own restoring would change them without an event.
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
  } else {
    history.scrollRestoration = "auto"; // A new entry inherits "manual" from the previous one.
  }
  filterLayers();
  zoomTimeline();
  select(state ? state.selected : selected);
  revealRow();
  if (history.scrollRestoration === "manual") {
    all(".graph .selected, tr.selected").findLast(isShown)?.scrollIntoView({ block: "center" });
  }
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
// Scrolling under a resting pointer fires mouseover, which must not replace the keyboard's tooltip.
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
byId("free-matches").addEventListener("click", () => byId("show-free").click());
byId("zoom").addEventListener("input", zoomTimeline);
byId("zoom").addEventListener("change", remember);
addEventListener("pageshow", restore);
addEventListener("popstate", restore);
