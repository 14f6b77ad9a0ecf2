// Highlights a layer in every picture, and scrolls its shapes into view.

const CLOSE_ZOOM = 8; // From this zoom on, the timeline shows minor ticks and the bars' outlines.

const rowOf = (layer) => byId(`layer-${layer}`);

function layerAt(target) {
  const row = target.closest("tr[id]");
  return row ? row.id.replace("layer-", "") : target.closest("[data-layer]")?.dataset.layer;
}

// Adds a CSS class to a layer's row and shapes, and removes the class from every other element.
function mark(className, layer) {
  for (const old of all(`.${className}`)) old.classList.remove(className);
  if (layer === undefined) return;
  for (const part of all(`[data-layer="${layer}"], [data-also~="${layer}"], #layer-${layer}`)) {
    part.classList.add(className);
  }
}

// Scrolls the layer table, but not the page, to the selected row.
function revealRow() {
  const row = all("#layers tr.selected").find(isShown)?.getBoundingClientRect();
  if (!row) return;
  const view = document.querySelector("#layers .scroll");
  const frame = view.getBoundingClientRect();
  view.scrollTop += (row.top + row.bottom - frame.top - frame.bottom) / 2;
}

function revealBox() {
  const box = document.querySelector(".graph .selected")?.getBoundingClientRect();
  if (!box) return;
  const view = document.querySelector(".graph");
  const frame = view.getBoundingClientRect();
  view.scrollLeft += (box.left + box.right - frame.left - frame.right) / 2;
  view.scrollTop += (box.top + box.bottom - frame.top - frame.bottom) / 2;
}

// Scrolls the timeline to centre the selected layer's tasks, or to their start if they do not fit.
// For a layer with no tasks, its host steps are used.
function revealBars() {
  const onCores = all(".lane .selected:not(.host, .packing)");
  const bars = (onCores.length ? onCores : all(".lane .selected")).map((bar) =>
    bar.getBoundingClientRect(),
  );
  if (!bars.length) return;
  const view = byId("tracks").parentNode;
  const left = document.querySelector(".track > div").getBoundingClientRect().right;
  const room = view.getBoundingClientRect().right - left;
  const start = Math.min(...bars.map((bar) => bar.left));
  const length = Math.max(...bars.map((bar) => bar.right)) - start;
  view.scrollLeft += start - left - Math.max(0, (room - length) / 2);
}

// Applies the zoom slider. The selected layer stays in view; with none, the view keeps its centre.
function zoomTimeline() {
  const tracks = byId("tracks");
  const view = tracks.parentNode;
  const middle = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
  const scale = 2 ** byId("zoom").value;
  tracks.style.width = `${100 * scale}%`;
  tracks.classList.toggle("close", scale >= CLOSE_ZOOM);
  view.scrollLeft = middle * view.scrollWidth - view.clientWidth / 2;
  revealBars();
}
