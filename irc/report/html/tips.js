// Shows the tooltip, either at the pointer or beside the element that has the keyboard's focus.

const TIP_MARGIN = 14; // The gap, in pixels, from the pointer and from the window's edge.

function element(name, ...children) {
  const made = document.createElement(name);
  made.append(...children);
  return made;
}

// Builds a layer's tooltip from its table row, so that the page stores each figure only once.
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

// Builds the tooltip of a source node that compiled to several layers, with a line for each layer.
function describeNode(layers) {
  const rows = layers.sort((a, b) => a - b).map(rowOf);
  const lines = rows.map(({ cells: [number, name, route, time] }) => {
    const operator = name.querySelector("small").textContent.split(" ")[0];
    const what = `#${number.textContent} ${operator}, ${route.firstChild.textContent}`;
    return element("small", `${what}: ${time.textContent}`);
  });
  return [element("p", rows[0].querySelector(".name").cloneNode(true), ...lines)];
}

function showTip(target) {
  const shape = target.closest("[data-layer], [data-tip]");
  const { tip, also, layer = target.matches("tr:focus") && layerAt(target) } = shape?.dataset ?? {};
  const parts = tip ? [element("p", tip)] : [];
  const isNode = layer && also && shape.matches(".node");
  if (isNode) parts.push(...describeNode([layer, ...also.split(" ")]));
  else if (layer) parts.push(...describe(rowOf(layer)));
  byId("tip").replaceChildren(...parts);
  byId("tip").hidden = parts.length === 0;
}

// Places the tooltip below `bottom` if there is room, and otherwise above `top`.
function placeTip(x, top, bottom = top) {
  const tip = byId("tip");
  if (tip.hidden) return;
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - TIP_MARGIN;
  const below = Math.max(0, bottom + TIP_MARGIN);
  const above = Math.max(0, Math.min(top, innerHeight) - TIP_MARGIN - tip.offsetHeight);
  tip.style.left = `${Math.max(0, Math.min(x + TIP_MARGIN, rightmost))}px`;
  tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : above}px`;
}

function showTipBeside(part) {
  const { left, top, bottom } = part.getBoundingClientRect();
  showTip(part);
  if (bottom < 0 || top > innerHeight) byId("tip").hidden = true;
  placeTip(left, top, bottom);
}
