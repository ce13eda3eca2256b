// A table with sortable headings. It draws only its first rows, so that a long one stays quick.

import { element } from "./dom.js";
import { cellText } from "./units.js";

const FIRST_ROWS = 20;
const MORE_ROWS = 200;

function cellContent(column, row, scales) {
  const text = cellText(column, row, scales);
  const value = column.values[row];
  if (column.isCode) return element("span", { class: "gp-source" }, text);
  if (column.unit === "share" && typeof value === "number") {
    const fill = element("i", { style: `width:${100 * Math.min(value, 1)}%` });
    return [text, element("span", { class: "gp-bar" }, fill)];
  }
  if (column.isNumeric) return text;
  const pieces = column.tag === "name" ? text.split(/(?<=\.)/).flatMap((piece) => [piece, element("wbr")]) : text;
  return element("span", { class: text.length > 40 ? "gp-long" : text.length <= 24 ? "gp-short" : null }, pieces);
}

// Amounts sort largest first, and text from A. A third click restores the original order.
function nextOrder(order, { tag, isNumeric }) {
  if (order?.tag !== tag) return { tag, isDescending: isNumeric };
  return order.isDescending === isNumeric ? { tag, isDescending: !isNumeric } : null;
}

// `view(order, isWhole)` gives the `columns`, the `rows` in order, a `footer`, and maybe a way to make a `firstCell`.
export function createTable(view, scales, order = null, firstRows = FIRST_ROWS) {
  const scroller = element("div", { class: "gp-scroll" });
  const foot = element("div", { class: "gp-foot" });
  const root = element("div", { class: "gp-table" }, scroller, foot);
  let limit = firstRows;

  function headingCell(column) {
    const sort = () => {
      order = nextOrder(order, column);
      redraw(`sort ${column.tag}`);
    };
    const direction = order?.tag !== column.tag ? null : order.isDescending ? "descending" : "ascending";
    const button = element("button", { onclick: sort, "data-key": `sort ${column.tag}` }, column.label);
    return element("th", { class: column.isNumeric ? "gp-n" : null, "aria-sort": direction }, button);
  }

  function showMore() {
    limit += MORE_ROWS;
    redraw("more");
  }

  function draw(isWhole = false) {
    const { columns, rows, footer, firstCell } = view(order, isWhole);
    const shown = isWhole || rows.length <= limit + 5 ? rows : rows.slice(0, limit);
    const cell = (row, column, place) => {
      const content = place === 0 && firstCell ? firstCell(row) : cellContent(column, row, scales);
      return element("td", { class: column.isNumeric ? "gp-n" : null }, content);
    };
    const lines = shown.map((row) => element("tr", {}, columns.map((column, place) => cell(row, column, place))));
    const head = element("thead", {}, element("tr", {}, columns.map(headingCell)));
    scroller.replaceChildren(element("table", {}, head, element("tbody", {}, lines)));

    foot.replaceChildren();
    if (!rows.length) foot.append(element("div", { class: "gp-dim" }, "No row matches."));
    if (shown !== rows) {
      const count = element("span", { class: "gp-dim" }, `${shown.length} of ${rows.length.toLocaleString("en-US")} rows`);
      const more = element("button", { class: "gp-more", onclick: showMore, "data-key": "more" }, "Show more");
      foot.append(element("div", {}, count, more));
    }
    if (footer) foot.append(element("div", { class: "gp-dim" }, footer));
  }

  // Drawing replaces the button that was pressed, so the focus goes to its successor.
  function redraw(key) {
    draw();
    root.querySelector(`[data-key="${key}"]`)?.focus({ preventScroll: true });
  }

  function reset(newOrder = order) {
    order = newOrder;
    limit = firstRows;
    draw();
  }

  root.addEventListener("gp-print", (event) => draw(event.detail));
  draw();
  return { root, redraw, reset };
}
