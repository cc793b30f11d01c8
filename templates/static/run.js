// Shortcuts for the run page's forms, which also work without JavaScript.

// Arrow keys change a closed select one option at a time, so only a choice made with a pointer is sent at once.
let pointing = false;
addEventListener("pointerdown", () => (pointing = true));
addEventListener("keydown", (event) => {
  pointing = false;
  if (event.key === "/" && !event.ctrlKey && !event.metaKey && !event.target.matches("input, select")) {
    event.preventDefault();
    document.querySelector("#search input").select();
  }
});
addEventListener("change", ({ target }) => {
  if (pointing && target.matches("main select")) target.form.requestSubmit();
});

const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
addEventListener("keydown", (event) => {
  const cell = event.target.closest(".grid td");
  if (!cell || !(event.key in STEPS) || event.altKey) return;
  event.preventDefault();
  const [down, across] = STEPS[event.key];
  const row = cell.closest("table").rows[cell.parentNode.rowIndex + down];
  row?.cells[cell.cellIndex + across]?.querySelector("a")?.focus();
});

// Keeps the address short enough to read and share.
addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
});
