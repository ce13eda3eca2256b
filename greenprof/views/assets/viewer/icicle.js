// A tree as nested bars: width is time, and a row's children lie under it. A click zooms in.

import { element, moveByArrows } from "./dom.js";
import { childrenOf, stepLabel } from "./rows.js";
import { quantity } from "./units.js";

const LEVEL_PX = 21;
const MOST_LEVELS = 20;
const THINNEST = 0.003;
const NEUTRAL = "#8a939d";
const FORWARD = "#2e9e6b";
const BACKWARD = "#4a8fdb";

export function createIcicle(tree, scales) {
  const values = (wanted) => tree.columns.find(({ tag }) => tag === wanted)?.values;
  const [names, types, times, shares, backward] = ["name", "type", "time_s", "share", "backward_s"].map(values);
  const children = childrenOf(tree.parents);
  const root = element("div", { class: "gp-icicle", role: "group", "aria-label": tree.title });
  const zoomOut = element("button", { class: "gp-zoom-out", onclick: () => zoom(null, null) }, "Zoom out");
  const time = (value) => quantity(value, "s", scales);
  const timeOf = (rows) => rows.reduce((sum, row) => sum + times[row], 0);

  function fill(row) {
    const colour = (tree.coloursParents || !children.get(row).length) && tree.colours[row];
    if (!backward) return colour ? `${colour}a6` : `${NEUTRAL}4d`;
    const edge = 100 * (1 - (backward[row] ?? 0) / (times[row] || 1));
    return `linear-gradient(90deg,${FORWARD}8c ${edge}%,${BACKWARD}8c ${edge}%)`;
  }

  function describe(row) {
    const lines = [`${names[row]} (${types[row]})`, `${time(times[row])}, ${quantity(shares[row], "share", scales)}`];
    if (backward?.[row]) lines.push(`Forward ${time(times[row] - backward[row])}, backward ${time(backward[row])}`);
    return lines.join("\n");
  }

  // The style sheet hides whichever part of a label its box is too narrow for.
  function label(row) {
    return [element("span", {}, stepLabel(tree, row)), element("span", {}, time(times[row]))];
  }

  function zoom(top, focused) {
    const boxes = [];
    let levels = 0;

    function add(level, left, width, parts, tip, background, target) {
      const style = `top:${level * LEVEL_PX}px;left:${100 * left}%;width:${100 * width}%;background:${background}`;
      const onclick = () => zoom(target, target ?? top);
      boxes.push(element("button", { style, onclick, tabindex: -1, "data-tip": tip, "aria-label": tip }, element("div", {}, parts)));
      levels = Math.max(levels, level + 1);
      return boxes.at(-1);
    }

    const path = [];
    for (let row = top; row !== null; row = tree.parents[row]) path.unshift(row);
    const placed = new Map();
    path.forEach((row, level) => {
      // The module that fills the width zooms back out, and those above it zoom to themselves.
      const target = row === top ? tree.parents[row] : row;
      placed.set(row, add(level, 0, 1, label(row), describe(row), fill(row), target));
    });

    const whole = (top === null ? timeOf(children.get(null)) : times[top]) || 1;
    const queue = [[top, 0, path.length]];
    for (let [parent, left, level] of queue) {
      if (level - path.length >= MOST_LEVELS) break;
      const thin = children.get(parent).filter((row) => times[row] / whole < THINNEST);
      for (const row of children.get(parent).filter((row) => times[row] / whole >= THINNEST)) {
        const width = times[row] / whole;
        placed.set(row, add(level, left, width, label(row), describe(row), fill(row), row));
        queue.push([row, left, level + 1]);
        left += width;
      }
      const width = timeOf(thin) / whole;
      const text = `${thin.length.toLocaleString("en-US")} smaller · ${time(timeOf(thin))}`;
      if (width >= THINNEST) add(level, left, width, element("span", {}, text), text, `${NEUTRAL}33`, parent);
    }

    zoomOut.hidden = top === null;
    root.replaceChildren(...boxes);
    root.style.height = `${levels * LEVEL_PX}px`;
    const stop = placed.get(focused) ?? boxes[0];
    if (stop) stop.tabIndex = 0;
    if (focused !== undefined) stop?.focus({ preventScroll: true });
  }

  moveByArrows(root);
  zoom(null);
  return element("div", {}, root, zoomOut);
}
