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

export function createChart({ title, caption, svg, spec }) {
  const holder = element("div", { class: "gp-chart", role: "img", "aria-label": title });
  if (spec) drawSpecification(holder, spec);
  else holder.innerHTML = svg;
  // The browser's own tooltips come late, and never on a touch screen.
  for (const tip of holder.querySelectorAll("title")) {
    tip.parentNode.dataset.tip = tip.textContent;
    tip.remove();
  }
  return element("div", {}, heading(title, caption), holder);
}
