// A button that stays down until the kernel has done its work, so that no click is queued behind another.
function render({ model, el }) {
  const button = document.createElement("button");
  button.type = "button";
  button.textContent = model.get("label");
  button.className = model.get("is_main") ? "gp-button gp-main" : "gp-button";
  button.addEventListener("click", (event) => {
    const isSecondOfDoubleClick = event.detail > 1;
    if (isSecondOfDoubleClick || button.ariaDisabled) return;
    button.ariaDisabled = "true"; // `disabled` would drop the keyboard's focus
    model.send({});
  });
  model.on("msg:custom", () => (button.ariaDisabled = null));
  el.append(button);
}

export default { render };
