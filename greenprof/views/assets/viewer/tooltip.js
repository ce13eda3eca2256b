// Shows the `data-tip` of whatever is under the pointer, or has the keyboard's focus.

import { element } from "./dom.js";

export function addTooltip(root) {
  const tip = element("div", { class: "gp-tip", hidden: "" });

  function show(target, x, y) {
    const text = target.closest("[data-tip]")?.dataset.tip;
    tip.hidden = !text;
    if (!text) return;
    tip.textContent = text;
    tip.style.left = 0;
    const frame = root.getBoundingClientRect();
    tip.style.left = `${Math.max(0, Math.min(x - frame.left + 10, frame.width - tip.offsetWidth - 1))}px`;
    tip.style.top = `${Math.max(0, y - frame.top - tip.offsetHeight - 10)}px`;
  }

  root.onpointermove = root.onpointerdown = (event) => show(event.target, event.clientX, event.clientY);
  root.onkeyup = ({ target }) => show(target, target.getBoundingClientRect().left, target.getBoundingClientRect().top);
  root.onpointerleave = root.onkeydown = () => (tip.hidden = true);
  root.append(tip);
}
