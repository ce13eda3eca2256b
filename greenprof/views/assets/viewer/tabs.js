// The viewer itself, and its two ways in: from a widget, and from plain HTML.

import { createChart, drawSpecification } from "./charts.js";
import { element, heading, moveByArrows, unpacked } from "./dom.js";
import { createExplorer } from "./explorer.js";
import { watchPrinting } from "./printing.js";
import { allRows, sorted } from "./rows.js";
import { createTable } from "./table.js";
import { addTooltip } from "./tooltip.js";

const ROWS_OF_A_PLAIN_TABLE = 100;

// Browsers give the clipboard only to secure pages. Elsewhere, the selection is copied.
function addCopyButton(code) {
  async function onclick({ target }) {
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) await navigator.clipboard.writeText(code.textContent);
    getSelection().removeAllRanges();
    target.textContent = "Copied";
    setTimeout(() => (target.textContent = "Copy"), 1500);
  }
  code.previousSibling?.prepend(element("button", { class: "gp-copy", onclick }, "Copy"));
}

function createText(markup) {
  const made = Object.assign(element("div"), { innerHTML: markup });
  made.querySelectorAll("pre").forEach(addCopyButton);
  return made;
}

function createBlock(block, scales) {
  if (block.kind === "explorer") return createExplorer(block, scales);
  if (block.kind === "text") return createText(block.html);
  const view = (order) => ({ ...block, rows: sorted(allRows(block.columns), block.columns, order) });
  return element("div", {}, heading(block.title), createTable(view, scales, null, ROWS_OF_A_PLAIN_TABLE).root);
}

// Neighbouring charts share a grid, which sets them side by side where there is room.
function createPane({ title, blocks }, scales) {
  const pane = element("div", { class: "gp-pane", role: "tabpanel", "aria-label": title }, element("h3", {}, title));
  for (const block of blocks) {
    if (block.kind !== "chart") {
      pane.append(createBlock(block, scales));
      continue;
    }
    if (!pane.lastChild.matches(".gp-charts")) pane.append(element("div", { class: "gp-charts" }));
    pane.lastChild.append(createChart(block));
  }
  return pane;
}

function showTabs(root, { tabs, scales, opens }) {
  const panes = tabs.map((tab) => createPane(tab, scales));
  const buttons = tabs.map(({ title }) => element("button", { role: "tab", onclick: ({ target }) => select(target) }, title));

  function select(chosen) {
    root.dataset.tab = chosen.textContent;
    buttons.forEach((button, place) => {
      button.ariaSelected = button === chosen;
      button.tabIndex = button === chosen ? 0 : -1;
      panes[place].classList.toggle("gp-open", button === chosen);
    });
  }

  const bar = element("div", { class: "gp-tabs", role: "tablist" }, buttons);
  moveByArrows(bar, select);
  const called = (title) => buttons.find((button) => button.textContent === title);
  // A page that is drawn again keeps the reader's tab, unless its answer is now about another.
  select((opens !== root.dataset.opens && called(opens)) || (called(root.dataset.tab) ?? buttons[0]));
  root.dataset.opens = opens;
  root.replaceChildren(bar, ...panes);
  // Otherwise Jupyter takes the arrow keys and letters for its own shortcuts.
  root.setAttribute("data-lm-suppress-shortcuts", "");
  addTooltip(root);
  watchPrinting();
}

function mountAll(place, version) {
  for (const root of place.querySelectorAll(`.gp-viewer[data-script="${version}"][data-packed]`)) {
    unpacked(root.dataset.packed).json().then((content) => showTabs(root, content));
    delete root.dataset.packed;
    root.replaceChildren();
  }
  for (const holder of place.querySelectorAll(".gp-chart[data-spec]")) {
    drawSpecification(holder, JSON.parse(holder.dataset.spec));
  }
  for (const link of place.querySelectorAll("a.gp-data")) {
    unpacked(link.dataset.packed).blob().then((blob) => (link.href = URL.createObjectURL(blob)));
  }
}

export function mountBesideScript(version) {
  const parent = document.currentScript?.parentElement;
  // The classic Notebook runs a copy of the script in the page's head. An untrusted output has no script beside it.
  const places = parent && parent !== document.head ? [parent] : document.querySelectorAll("div:has(>script)");
  for (const place of places) mountAll(place, version);
}

export function renderWidget({ model, el }) {
  const headline = element("div");
  const root = element("div", { class: "gp-viewer" });
  const frame = element("div", { class: "gp tex2jax_ignore mathjax_ignore" }, headline, root);

  async function update() {
    const shown = model.get("content");
    const content = shown.packed && (await unpacked(shown.packed).json());
    if (shown !== model.get("content")) return;
    headline.innerHTML = shown.headline ?? "";
    if (content) showTabs(root, content);
    else root.replaceChildren();
    // This class hides the plain twin, so it comes only when there is something to take its place.
    frame.classList.add("gp-live");
  }

  model.on("change:content", update);
  el.append(frame);
  update();
}
