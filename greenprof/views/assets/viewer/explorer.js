// A long table with a filter, which can also be seen as a tree or grouped.

import { element, heading } from "./dom.js";
import { createIcicle } from "./icicle.js";
import { childrenOf, grouped, matching, sorted, stepLabel } from "./rows.js";
import { createTable } from "./table.js";

const ROWS_OPEN_AT_FIRST = 14;

// The costliest modules start open, for as long as the table stays short.
function openAtFirst(tree, children) {
  const open = new Set();
  let shown = children.get(null).length;
  for (const row of sorted([...tree.parents.keys()], tree.columns, { tag: "time_s", isDescending: true })) {
    const parent = tree.parents[row];
    const count = children.get(row).length;
    if (parent === null || (open.has(parent) && shown + count <= ROWS_OPEN_AT_FIRST)) {
      open.add(row);
      shown += count;
    }
  }
  return open;
}

// Gives a function from the filter's text to a table's view.
function treeView(tree, redraw) {
  const children = childrenOf(tree.parents);
  const usuallyOpen = openAtFirst(tree, children);
  const closedInSearch = new Set();

  return (query, order, isWhole) => {
    const kept = new Set();
    for (let row of matching(tree.columns, query)) {
      for (; row !== null && !kept.has(row); row = tree.parents[row]) kept.add(row);
    }
    if (!query) closedInSearch.clear();
    const isOpen = (row) => isWhole || (query ? !closedInSearch.has(row) : usuallyOpen.has(row));
    const keptUnder = (row) => children.get(row).filter((child) => kept.has(child));
    const depths = new Map();
    const visit = (parent, depth) => {
      for (const row of sorted(keptUnder(parent), tree.columns, order)) {
        depths.set(row, depth);
        if (isOpen(row)) visit(row, depth + 1);
      }
    };
    visit(null, 0);

    function firstCell(row) {
      const toggle = () => {
        const chosen = query ? closedInSearch : usuallyOpen;
        if (!chosen.delete(row)) chosen.add(row);
        redraw(`row ${row}`);
      };
      const step = stepLabel(tree, row);
      const name = keptUnder(row).length
        ? element("button", { onclick: toggle, "aria-expanded": isOpen(row), "data-key": `row ${row}` }, step)
        : element("span", {}, step);
      const style = `--gp-depth:${depths.get(row)}`;
      return element("div", { class: "gp-step", style, "data-tip": tree.columns[0].values[row] }, name);
    }
    return { columns: tree.columns, rows: [...depths.keys()], footer: tree.footer, firstCell };
  };
}

export function createExplorer({ list, tree, groups, order }, scales) {
  const views = new Map();
  if (tree) views.set("Tree", treeView(tree, (key) => table.redraw(key)));
  views.set("List", (query, order) => ({ ...list, rows: sorted(matching(list.columns, query), list.columns, order) }));
  if (groups) {
    views.set(`By ${groups[0].label.toLowerCase()}`, (query, order) => {
      const columns = grouped(matching(list.columns, query), list.columns, groups);
      return { ...list, columns, rows: sorted(matching(columns, ""), columns, order) };
    });
  }

  let [view] = views.values();
  const filter = element("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput: () => table.reset() });
  const buttons = [...views].map(([title, chosen]) => {
    const onclick = ({ target }) => {
      view = chosen;
      for (const button of buttons) button.ariaPressed = button === target;
      table.reset(firstOrder); // the views' columns mean different things, so a sort does not carry over
    };
    return element("button", { onclick, "aria-pressed": view === chosen }, title);
  });
  const firstOrder = order ? { tag: order, isDescending: true } : null;
  // A printed page has no filter box, so it gets every row.
  const filtered = (order, isWhole) => view(isWhole ? "" : filter.value.trim(), order, isWhole);
  const table = createTable(filtered, scales, firstOrder);
  const choices = views.size > 1 && element("div", { class: "gp-choices" }, buttons);
  const top = tree ? [heading(tree.title, tree.caption), createIcicle(tree, scales)] : heading(list.title);
  return element("div", { class: "gp-explorer" }, top, element("div", { class: "gp-controls" }, filter, choices), table.root);
}
