// On paper, tables show every row and folded results are open. The style sheet shows every tab.

export function watchPrinting() {
  if (window.greenprofWatchesPrinting) return;
  window.greenprofWatchesPrinting = true;
  let isPrinting = false;
  let opened = [];

  function switchTo(wanted) {
    if (wanted === isPrinting) return;
    isPrinting = wanted;
    if (wanted) opened = document.querySelectorAll(".gp-result details:not([open]), .gp details:not([open])");
    for (const folded of opened) folded.open = wanted;
    for (const table of document.querySelectorAll(".gp-table")) {
      table.dispatchEvent(new CustomEvent("gp-print", { detail: wanted }));
    }
  }

  addEventListener("beforeprint", () => switchTo(true));
  addEventListener("afterprint", () => switchTo(false));
  matchMedia("print").addEventListener("change", ({ matches }) => switchTo(matches));
}
