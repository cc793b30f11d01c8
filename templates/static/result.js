// Copy buttons, and a hint of the chosen rule's parameters.
for (const button of document.querySelectorAll("[data-copy]")) {
  button.hidden = false;
  button.addEventListener("click", async () => {
    const code = button.previousElementSibling;
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      // Over plain HTTP there is no clipboard to write to.
      getSelection().selectAllChildren(code);
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

for (const select of document.querySelectorAll("select[name=rule]")) {
  const { settings } = select.form.elements;
  const hint = () => {
    const names = select.selectedOptions[0].dataset.params.split(" ").filter(Boolean);
    settings.placeholder = names.map((name) => `${name}=…`).join(", ") || "none";
  };
  select.addEventListener("change", () => {
    settings.value = "";
    hint();
  });
  hint();
}
