// Turns wheel, pointer and key events on the canvas into the explorer's actions.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});
  const TAP_PIXELS = 5;
  const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
  const KEYS = { "+": "in", "=": "in", "-": "out", 0: "fit", w: "worst", n: "next", p: "previous", Escape: "unpin" };

  const pointOf = (event) => [event.offsetY, event.offsetX];
  const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

  function watchPointers(canvas, explorer) {
    const down = new Map();
    let travelled = 0;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button) return;
      canvas.setPointerCapture(event.pointerId);
      travelled = down.size ? Infinity : 0;
      down.set(event.pointerId, pointOf(event));
    });
    canvas.addEventListener("pointermove", (event) => {
      const [before, now] = [down.get(event.pointerId), pointOf(event)];
      if (!before) return explorer.hover(now);
      down.set(event.pointerId, now);
      travelled += distance(before, now);
      const other = [...down].find(([id]) => id !== event.pointerId)?.[1];
      if (other) explorer.zoomBy(distance(now, other) / Math.max(1, distance(before, other)), other);
      else if (travelled > TAP_PIXELS) explorer.panBy(before.map((x, axis) => x - now[axis]));
    });
    canvas.addEventListener("pointerup", (event) => {
      if (down.delete(event.pointerId) && travelled <= TAP_PIXELS) explorer.pinAt(pointOf(event));
    });
    canvas.addEventListener("pointercancel", (event) => down.delete(event.pointerId));
    canvas.addEventListener("pointerleave", () => explorer.hover(null));
    canvas.addEventListener("dblclick", (event) => explorer.zoomBy(4, pointOf(event)));
  }

  function onWheel(event, explorer) {
    const { camera } = explorer;
    const pixels = event.deltaY * (event.deltaMode ? 32 : 1);
    // With nothing left to zoom out of, the wheel scrolls the page.
    if (!camera.holds(pointOf(event)) || (!camera.zoomed && (pixels > 0 || camera.closest))) return;
    event.preventDefault();
    // A pinch on a touchpad arrives as a small turn of the wheel, with the control key.
    explorer.zoomBy(2 ** X.clamp(-pixels / (event.ctrlKey ? 50 : 150), -1.5, 1.5), pointOf(event));
    explorer.hover(pointOf(event));
  }

  function onKey(event, explorer) {
    if (event.ctrlKey || event.metaKey || event.altKey || !(event.key in ARROWS || event.key in KEYS)) return;
    event.preventDefault();
    if (event.key in KEYS) explorer.act(KEYS[event.key]);
    else explorer.moveCursor(ARROWS[event.key].map((step) => step * (event.shiftKey ? 16 : 1)));
  }

  X.watchGestures = (canvas, explorer) => {
    watchPointers(canvas, explorer);
    canvas.addEventListener("wheel", (event) => onWheel(event, explorer), { passive: false });
    canvas.addEventListener("keydown", (event) => onKey(event, explorer));
  };
}
