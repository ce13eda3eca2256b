// A checkbox for each option. Unlike a list box, it needs no Ctrl key, and a row can have columns.
const MOST_CHIPS = 12;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The kernel may be in another time zone than its user.
function localTime(iso) {
  const time = new Date(iso);
  if (isNaN(time)) return "";
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday ? time.toLocaleTimeString() : time.toLocaleDateString(undefined, { dateStyle: "medium" });
}

function row({ name, details, created }) {
  const texts = created ? [...details, localTime(created)] : details;
  return element(
    "label",
    {},
    element("input", { type: "checkbox", value: name }),
    element("span", { className: "gp-option" }, name),
    element("span", { className: "gp-details" }, ...texts.map((text) => element("span", {}, text))),
  );
}

function render({ model, el }) {
  const list = element("div", { className: "gp-options" });
  const group = element("fieldset", {}, element("legend", {}, model.get("label")), list);
  const boxes = () => [...list.querySelectorAll("input")];

  function tick() {
    const ticked = new Set(model.get("value"));
    for (const box of boxes()) box.checked = ticked.has(box.value);
    group.disabled = model.get("disabled");
  }
  function fill() {
    const options = model.get("options");
    const hasDetails = options.some((option) => option.details.length);
    list.replaceChildren(...options.map(row));
    list.classList.toggle("gp-detailed", hasDetails);
    list.classList.toggle("gp-long", !hasDetails && options.length > MOST_CHIPS);
    group.hidden = !options.length;
    tick();
  }

  list.addEventListener("change", () => {
    model.set("value", boxes().flatMap((box) => (box.checked ? [box.value] : [])));
    model.save_changes();
  });
  model.on("change:options", fill);
  model.on("change:value", tick);
  model.on("change:disabled", tick);
  fill();
  el.append(group);
}

export default { render };
