// A chart comes as SVG, or in a report as a specification for the page's one copy of Vega.

import { element, heading } from "./dom.js";

let drawing = Promise.resolve();

// One at a time, with a pause between, so that a report with many charts answers clicks meanwhile.
export function drawSpecification(holder, spec) {
  drawing = drawing.then(async () => {
    try {
      await vegaEmbed(holder, spec, { mode: "vega-lite", actions: false, renderer: "svg" });
    } catch (error) {
      holder.replaceChildren(element("div", { class: "gp-dim" }, `This chart cannot be drawn (${error.message}).`));
    }
    await new Promise((resolve) => setTimeout(resolve));
  });
}

// A chart in a tab has a width only once that tab is open, and is drawn again when the width changes.
function drawToFit(holder, spec) {
  const inner = holder.appendChild(element("div"));
  let drawnPx = 0;
  const draw = (width) => {
    if (!width || Math.abs(width - drawnPx) < 20) return;
    drawnPx = width;
    drawSpecification(inner, { ...spec, width, autosize: { type: "fit-x", contains: "padding" } });
  };
  new ResizeObserver(() => draw(holder.clientWidth)).observe(holder);
  draw(420); // for a tab that is printed without having been opened
}

export function createChart({ title, caption, svg, wideSvg = "", spec }) {
  const holder = element("div", { class: "gp-chart", role: "img", "aria-label": title });
  if (spec) drawToFit(holder, spec);
  else holder.innerHTML = svg + wideSvg;
  // The browser's own tooltips come late, and never on a touch screen.
  for (const tip of holder.querySelectorAll("title")) {
    tip.parentNode.dataset.tip = tip.textContent;
    tip.remove();
  }
  return element("div", {}, heading(title, caption), holder);
}
