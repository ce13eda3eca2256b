// Making elements. Strings become text nodes, so a user's names are never read as HTML.

export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else if (value != null) made.setAttribute(name, value);
  }
  for (const child of children.flat()) {
    if (child) made.append(child);
  }
  return made;
}

export function heading(title, caption = "") {
  if (!title && !caption) return null;
  const parts = [element("b", {}, title), " ", element("span", { class: "gp-dim" }, caption)];
  return element("div", { class: "gp-heading" }, parts);
}

export function unpacked(packed) {
  const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

// Lets the arrow keys move among a parent's children, which then take one stop of the Tab key.
export function moveByArrows(parent, onMove = () => {}) {
  parent.addEventListener("keydown", (event) => {
    const items = [...parent.children];
    const here = items.indexOf(event.target);
    const steps = { ArrowLeft: here - 1, ArrowUp: here - 1, ArrowRight: here + 1, ArrowDown: here + 1 };
    const place = { ...steps, Home: 0, End: -1 }[event.key];
    if (place === undefined) return;
    event.preventDefault();
    const next = items.at(place % items.length);
    for (const item of items) item.tabIndex = item === next ? 0 : -1;
    next.focus();
    onMove(next);
  });
}
