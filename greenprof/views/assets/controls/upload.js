// Sends the chosen files to the kernel in one message.
const MOST_BYTES = 9e6; // a Jupyter server drops the connection on a message of 10 MiB

function render({ model, el }) {
  const input = document.createElement("input");
  Object.assign(input, { type: "file", hidden: true, accept: model.get("accept"), multiple: model.get("multiple") });
  input.addEventListener("change", async () => {
    const files = [...input.files];
    input.value = ""; // or choosing the same file again would be no change
    if (!files.length) return;
    const fits = files.reduce((sum, file) => sum + file.size, 0) <= MOST_BYTES;
    const contents = fits ? await Promise.all(files.map((file) => file.arrayBuffer())) : [];
    model.send({ names: files.map((file) => file.name), fits }, undefined, contents);
  });

  const button = document.createElement("button");
  Object.assign(button, { type: "button", className: "gp-button", textContent: model.get("label") });
  button.addEventListener("click", () => input.click());
  el.append(button, input);
}

export default { render };
