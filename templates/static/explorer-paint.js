// Draws a scene: cells, their figures, the tile grid, ticks, profiles and the cursor.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});

  // Reads the colours from the style sheet, so that the canvas follows the page's theme.
  X.themeOf = (root) => {
    const canvas = root.querySelector("canvas");
    const style = getComputedStyle(canvas);
    const theme = { marks: {}, font: `${style.fontSize} ${style.fontFamily}` };
    for (const token of ["quiet", "text", "line", "panel", "failed"]) {
      canvas.style.color = `var(--${token})`;
      theme[token] = style.color;
    }
    for (const item of root.querySelectorAll("[data-mark]")) {
      theme.marks[item.dataset.mark] = getComputedStyle(item.firstChild).backgroundColor.match(/[\d.]+/g).map(Number);
    }
    return { ...theme, dark: matchMedia("(prefers-color-scheme: dark)").matches };
  };

  function line(context, ...points) {
    context.beginPath();
    for (const [x, y] of points) context.lineTo(x, y);
    context.stroke();
  }

  // A light edge and a dark one, so that the shape shows on any colour.
  function outlined(context, theme, width, trace) {
    context.beginPath();
    trace();
    for (const [colour, extra] of [[theme.panel, 2], [theme.text, 0]]) {
      Object.assign(context, { strokeStyle: colour, lineWidth: width + extra });
      context.stroke();
    }
    context.lineWidth = 1;
  }

  function paintCells(context, image) {
    const stage = new OffscreenCanvas(image.width, image.height);
    stage.getContext("2d").putImageData(image, 0, 0);
    context.imageSmoothingEnabled = false;
    context.drawImage(stage, 0, 0);
  }

  // A severity just above 1 would round to 1, and look accepted.
  function cellFigure(value, view) {
    if (view === "allowance" && value > 1 && value < 1.05) return ">1";
    return X.figure(value, view === "values" || (view === "ulp" && value < 1000) ? 3 : 2);
  }

  function paintLabels(context, { camera, theme, view }, labels) {
    Object.assign(context, { textAlign: "center", textBaseline: "middle" });
    for (const { row, column, colour, value, glyph, rejected } of labels) {
      const [width, height] = [column.end - column.start, row.end - row.start];
      const lightness = 0.3 * (colour & 255) + 0.59 * ((colour >> 8) & 255) + 0.11 * ((colour >> 16) & 255);
      context.fillStyle = context.strokeStyle = lightness > 128 ? "#000" : "#fff";
      const text = glyph || (camera.scale[1] >= 50 && !Number.isNaN(value) ? cellFigure(value, view) : "");
      context.fillText(text, column.start + width / 2, row.start + height / 2 + 1, width - 4);
      if (rejected && view !== "allowance") {
        context.beginPath();
        context.roundRect(column.start + 1.5, row.start + 1.5, width - 4, height - 4, 8);
        context.stroke();
      }
      context.fillStyle = theme.panel;
      context.fillRect(column.end - 1, row.start, 1, height);
      context.fillRect(column.start, row.end - 1, width, 1);
    }
  }

  function multiples(camera, axis, step) {
    const [first, last] = camera.visible[axis];
    const start = Math.ceil(first / step);
    return Array.from({ length: Math.max(0, Math.floor(last / step) - start + 1) }, (_, n) => (start + n) * step);
  }

  X.gridIsVisible = (camera, grid, axis) => grid[axis] * camera.scale[axis] >= 4;

  function paintGrid(context, { camera, theme, grid }) {
    const [height, width] = camera.size;
    Object.assign(context, { strokeStyle: theme.text, globalAlpha: 0.45 });
    for (const axis of [0, 1].filter((each) => X.gridIsVisible(camera, grid, each))) {
      for (const position of multiples(camera, axis, grid[axis])) {
        const at = Math.round(camera.pixel(axis, position)) - 0.5;
        line(context, ...(axis ? [[at, 0], [at, height]] : [[0, at], [width, at]]));
      }
    }
    context.globalAlpha = 1;
  }

  // Powers of two, so that ticks fall on the edges of a kernel's tiles.
  function paintTicks(context, { camera, theme, tickLabel }, axis) {
    const widest = context.measureText(tickLabel(axis, camera.visible[axis][1])).width;
    const step = 2 ** Math.max(0, Math.ceil(Math.log2((axis ? widest + 20 : 28) / camera.scale[axis])));
    Object.assign(context, { fillStyle: theme.quiet, strokeStyle: theme.quiet });
    Object.assign(context, { textAlign: axis ? "center" : "right", textBaseline: axis ? "bottom" : "middle" });
    for (const position of multiples(camera, axis, step)) {
      const at = Math.floor(camera.pixel(axis, position + 0.5)) + 0.5;
      if (at < 0 || at > camera.size[axis]) continue;
      line(context, ...(axis ? [[at, -4], [at, 0]] : [[-4, at], [0, at]]));
      context.fillText(tickLabel(axis, position), ...(axis ? [at, -5] : [-7, at]));
    }
  }

  // A line over a pale fill, since solid bars would pass for more of the tensor.
  function paintProfile(context, { camera, theme, scale }, axis, bars) {
    const { gap, depth } = X.PROFILE;
    const edge = camera.size[1 - axis] + gap;
    const box = (along, length, out, reach) =>
      context.fillRect(...(axis ? [along, edge + out, length, reach] : [edge + out, along, reach, length]));
    const reaches = bars.map(({ height, bad }) => Math.max(bad ? 4 : 0, Math.round(height * depth)));
    bars.forEach(({ bad }, at) => {
      const beside = Math.min(reaches[at], reaches[at - 1] ?? depth, reaches[at + 1] ?? depth);
      Object.assign(context, { fillStyle: bad ? theme.failed : theme.quiet, globalAlpha: 0.12 });
      box(at, 1, 0, reaches[at]);
      context.globalAlpha = 1;
      box(at, 1, beside, reaches[at] - beside + 1);
    });
    Object.assign(context, { fillStyle: theme.quiet, textAlign: "center", textBaseline: axis ? "top" : "bottom" });
    for (let at = 0; scale.limit && at < bars.length; at += 6) box(at, 2, Math.round((scale.limit / 255) * depth), 1);
    context.save();
    if (!axis) context.rotate(Math.PI / 2);
    context.fillText(axis ? "column max" : "row max", bars.length / 2, (axis ? 1 : -1) * (edge + depth + 4));
    context.restore();
  }

  function paintCursor(context, { camera, theme }, position, width) {
    const [height, across] = camera.scale.map((pixels) => Math.max(pixels, 8));
    const [y, x] = position.map((at, axis) => camera.pixel(axis, at + 0.5));
    outlined(context, theme, width, () => context.rect(x - across / 2, y - height / 2, across, height));
  }

  // An arrow at the pane's edge, towards a position that is out of sight.
  function paintArrow(context, { camera, theme }, position) {
    const far = position.map((at, axis) => camera.pixel(axis, at + 0.5));
    const [y, x] = far.map((pixels, axis) => X.clamp(pixels, 12, camera.size[axis] - 12));
    context.save();
    context.translate(x, y);
    context.rotate(Math.atan2(far[0] - y, far[1] - x));
    outlined(context, theme, 2, () => [[-4, -8], [8, 0], [-4, 8]].forEach((corner) => context.lineTo(...corner)));
    context.restore();
  }

  function paintRings(context, { camera, theme, size }, rings, chosen) {
    const small = rings.filter(({ row, column }) => Math.min(row.end - row.start, column.end - column.start) < 14);
    const centres = [];
    outlined(context, theme, 1.25, () => {
      if (chosen && size > 1) {
        const [y, x] = chosen.map((at, axis) => camera.pixel(axis, at + 0.5));
        const [down, across] = camera.scale.map((pixels) => Math.max(10, 0.71 * pixels + 3));
        centres.push([x, y]);
        context.ellipse(x, y, across, down, 0, 0, 2 * Math.PI);
      }
      for (const { row, column } of small) {
        const [x, y] = [(column.from + column.to) / 2, (row.from + row.to) / 2];
        // Neighbours share one ring, since overlapping rings would hide them.
        if (centres.some((centre) => Math.hypot(x - centre[0], y - centre[1]) < 8)) continue;
        centres.push([x, y]);
        context.moveTo(x + 10, y);
        context.arc(x, y, 10, 0, 2 * Math.PI);
      }
    });
  }

  function clipped(context, [height, width], margin, paint) {
    context.save();
    context.beginPath();
    context.rect(-margin, -margin, width + 2 * margin, height + 2 * margin);
    context.clip();
    paint();
    context.restore();
  }

  function paintPane(context, scene, pane, { pinned, hovered, chosen }) {
    const { camera, theme, rasters } = scene;
    const { image, labels, rings, profiles } = rasters[pane];
    clipped(context, camera.size, 0, () => {
      paintCells(context, image);
      paintLabels(context, scene, labels);
      if (scene.grid) paintGrid(context, scene);
    });
    context.strokeStyle = theme.line;
    context.strokeRect(-0.5, -0.5, camera.size[1] + 1, camera.size[0] + 1);
    if (camera.plane.lengths[1] > 1) paintTicks(context, scene, 1);
    if (!pane && camera.plane.lengths[0] > 1) paintTicks(context, scene, 0);
    if (camera.plane.lengths[1] > 1) paintProfile(context, scene, 1, profiles[1]);
    if (pane === rasters.length - 1 && camera.plane.lengths[0] > 1) paintProfile(context, scene, 0, profiles[0]);
    if (rasters.length > 1) {
      Object.assign(context, { fillStyle: theme.text, textAlign: "center", textBaseline: "bottom" });
      context.fillText(pane ? "expected" : "actual", camera.size[1] / 2, -22);
    }
    clipped(context, camera.size, 3, () => {
      paintRings(context, scene, rings, chosen);
      if (hovered) paintCursor(context, scene, hovered, 1);
      if (pinned && camera.shows(pinned)) paintCursor(context, scene, pinned, 2);
      else if (pinned) paintArrow(context, scene, pinned);
    });
  }

  X.paint = (canvas, scene, cursors) => {
    const { camera, theme } = scene;
    canvas.style.height = `${camera.height}px`;
    [canvas.width, canvas.height] = [canvas.clientWidth, camera.height].map((x) => Math.round(x * devicePixelRatio));
    const context = canvas.getContext("2d");
    context.font = theme.font;
    camera.lefts.forEach((left, pane) => {
      context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
      context.translate(left, camera.top);
      paintPane(context, scene, pane, cursors);
    });
  };
}
