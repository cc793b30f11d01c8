// The buttons and fields around the canvas, and its caption.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});

  function onSlice(field, explorer) {
    const { data, state } = explorer;
    const near = X.clampSlice(data.shape, state.slice.with(field.dataset.axis, field.valueAsNumber));
    if (near.outOfRange !== null) field.value = near.slice[field.dataset.axis];
    explorer.change(near);
  }

  function onField(field, explorer) {
    const [{ name, value, checked, dataset }, { axes }] = [field, explorer.state];
    const whole = { zoom: null, centre: null };
    if (name === "grid") explorer.change({ grid: value });
    else if (name === "folded") explorer.change({ folded: checked, ...whole });
    else if (dataset.axis && value) onSlice(field, explorer);
    else if (name === "down" || name === "across") {
      const [side, axis] = [name === "down" ? 0 : 1, Number(value)];
      const chosen = axes.includes(axis) && axes[side] !== axis ? axes.toReversed() : axes.with(side, axis);
      explorer.change({ axes: chosen, ...whole });
    }
  }

  function onLink(event, root, explorer) {
    const index = X.parseIndex(explorer.data.shape, event.target.closest("a[data-element]")?.dataset.element);
    if (!index || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    explorer.jumpTo(index);
    root.scrollIntoView({ block: "nearest" });
    root.querySelector("canvas").focus({ preventScroll: true });
  }

  X.watchControls = (root, explorer) => {
    root.addEventListener("click", ({ target: { dataset } }) => {
      if (dataset.view) explorer.change({ view: dataset.view });
      if (dataset.action) explorer.act(dataset.action);
    });
    root.addEventListener("input", (event) => onField(event.target, explorer));
    // A field that was left empty shows its slice again.
    root.addEventListener("focusout", ({ target }) => target.dataset.axis && explorer.redraw());
    document.querySelector("#what-if form")?.addEventListener("formdata", ({ formData }) => X.writeState(formData, explorer));
    document.addEventListener("click", (event) => onLink(event, root, explorer));
  };

  function showAxes(bar, { state, data, source }) {
    bar.hidden = X.longAxes(data.shape).length < 3 || Boolean(source.fixedPlane(state.view));
    bar.querySelector('[name="folded"]').checked = state.folded;
    bar.querySelectorAll("select").forEach((select, side) => {
      select.value = state.axes[side];
      select.parentNode.hidden = state.folded;
    });
    for (const field of bar.querySelectorAll("[data-axis]")) {
      field.parentNode.hidden = state.folded || state.axes.includes(Number(field.dataset.axis));
      if (field !== document.activeElement) field.value = state.slice[field.dataset.axis];
    }
  }

  function describeLayout({ state, data, camera, sliced }) {
    const [long, [rows, columns]] = [X.longAxes(data.shape), camera.plane.lengths];
    if (sliced) return `Slice [${state.slice.map((x, axis) => (state.axes.includes(axis) ? ":" : x)).join(", ")}].`;
    if (long.length > 2) return "The rows run over all axes but the last.";
    return long.length === 1 && rows > 1 && columns > 1 ? `The line is wrapped in rows of ${columns}.` : "";
  }

  function caption(explorer) {
    const { camera, source, scene, data, state: { at, outOfRange } } = explorer;
    const pinned = explorer.positionOf(at);
    const cell = scene.sheets.at(-1)?.cell ?? [1, 1];
    return [
      source.failed && "The server did not answer. Move the view to try again.",
      outOfRange !== null && `Axis ${outOfRange} runs from 0 to ${data.shape[outOfRange] - 1}.`,
      describeLayout(explorer),
      pinned && !camera.shows(pinned) && "The arrow points to the pinned element.",
      X.product(cell) > 1 && `A cell is the worst of ${cell.join(" × ")} elements.`,
      scene.size > 1 && `The profiles show the worst in sight${scene.scale.limit ? ", with the limit dotted" : ""}.`,
      scene.grid && ![0, 1].every((axis) => X.gridIsVisible(camera, scene.grid, axis)) && "Zoom in to see the grid.",
    ].filter(Boolean).join(" ");
  }

  X.showControls = (root, explorer) => {
    const { state, data, source, camera } = explorer;
    const find = (selector) => root.querySelector(selector);
    for (const button of root.querySelectorAll("[data-view]")) {
      button.setAttribute("aria-pressed", button.dataset.view === state.view);
    }
    const grids = find('[name="grid"]');
    if (![...grids.options].some((option) => option.value === state.grid)) grids.add(new Option(state.grid));
    grids.value = state.grid;
    showAxes(find('[data-part="axes"]'), explorer);
    const scalar = X.product(data.shape) === 1;
    for (const part of [grids.parentNode, find('[aria-label="Zoom"]'), find("#explorer-keys")]) part.hidden = scalar;
    find('[data-part="worst"]').hidden = scalar || !data.worst.length;
    for (const step of ["previous", "next"]) find(`[data-action="${step}"]`).hidden = data.worst.length < 2;
    find('[data-mark="absent"]').hidden = !data.sampled && !source.fixedPlane(state.view);
    // A report's own heatmap does not distinguish these marks.
    const hasMarks = source.isRemote(state.view) || source.embedded(state.view).some((sheet) => sheet.readouts);
    for (const mark of ["nan", "infinity", "unwritten"]) find(`[data-mark="${mark}"]`).hidden = !hasMarks;
    find('[data-mark="zero"]').hidden = state.view === "values";
    find('[data-part="caption"]').textContent = caption(explorer);
    find("canvas").classList.toggle("zoomed", camera.zoomed);
  };
}
