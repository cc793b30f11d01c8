// Rasterises sheets of cells. Where cells share a pixel the worst wins, so that no failure can vanish.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});
  const MAX_RINGS = 48;
  const GLYPHS = { unwritten: "U", nan: "N", infinity: "∞" };
  // A pixel shows the cell of highest rank: by its sheet's depth, then a mark, then rejection, then its error.
  const [REJECTED_RANK, MARKED_RANK, DEPTH_RANK] = [256, 512, 1024];

  const packRgb = ([red, green, blue]) => (255 << 24) | (blue << 16) | (green << 8) | red;
  X.markName = (marks) => Object.keys(GLYPHS).find((name) => marks & X.MARKS[name]);

  // The cells of one axis that are in sight, each as its number, its first pixel and the pixel after it.
  function spans(camera, sheet, axis) {
    const [extent, corner, size] = [sheet.cell[axis], sheet.corner[axis], camera.size[axis]];
    const [first, last] = camera.visible[axis].map((position) => Math.floor((position - corner) / extent));
    const found = [];
    for (let cell = Math.max(0, first); cell <= Math.min(last, sheet.shape[axis] - 1); cell++) {
      const [start, end] = [cell, cell + 1].map((x) => Math.round(camera.pixel(axis, corner + x * extent)));
      const from = X.clamp(start, 0, size - 1);
      found.push({ cell, start, end, from, to: X.clamp(end, from + 1, size) });
    }
    return found;
  }

  // In the side-by-side view, each pane marks its own NaN or infinity, and not that of the other pane.
  function markOfValue(value, mark) {
    if (Number.isFinite(value)) return undefined;
    return mark === "unwritten" ? mark : Number.isNaN(value) ? "nan" : "infinity";
  }

  function colourFunction({ scale, theme }, showsErrors) {
    const shades = scale.colours.map(packRgb);
    const named = Object.fromEntries(Object.entries(theme.marks).map(([name, rgb]) => [name, packRgb(rgb)]));
    return (value, mark) => {
      if (mark || Number.isNaN(value)) return named[mark ?? "absent"];
      return value === 0 && showsErrors ? named.zero : shades[scale.shade(value)];
    };
  }

  class Raster {
    labels = [];
    rings = [];

    constructor(scene, layer) {
      const [height, width] = scene.camera.size;
      Object.assign(this, { scene, layer, width, key: X.keyLayer(scene.view), image: new ImageData(width, height) });
      this.pixels = new Int32Array(this.image.data.buffer).fill(packRgb(scene.theme.marks.absent));
      this.ranks = new Uint16Array(width * height);
      this.colourOf = colourFunction(scene, layer === this.key);
    }

    // A deeper sheet has finer cells, and covers the coarser ones.
    add(sheet, depth, deeper) {
      const { camera, scale, size } = this.scene;
      const { marks, [this.key]: keys, [this.layer]: values } = sheet.layers;
      const columns = spans(camera, sheet, 1);
      const labelled = X.product(sheet.cell) === 1 && Math.min(...camera.scale) >= 14;
      for (const row of spans(camera, sheet, 0)) {
        const rowStart = camera.plane.flatIndexAt([sheet.corner[0] + row.cell * sheet.cell[0], sheet.corner[1]]);
        for (const column of columns) {
          const cell = row.cell * sheet.shape[1] + column.cell;
          const mark = marks[cell] ? X.markName(marks[cell]) : undefined;
          const rejected = marks[cell] & X.MARKS.rejected;
          const height = mark ? 255 : keys[cell] ? Math.max(1, scale.height(keys[cell])) : 0;
          const rank = depth * DEPTH_RANK + (mark ? MARKED_RANK : 0) + (rejected ? REJECTED_RANK : 0) + height;
          // The last row of a wrapped vector may be short.
          const exists = rowStart + column.cell * sheet.cell[1] * camera.plane.steps[1] < size;
          const shown = this.layer === this.key ? mark : markOfValue(values[cell], mark);
          const colour = exists ? this.colourOf(values[cell], shown) : 0;
          this.fill(row, column, rank, colour);
          if (rejected && this.rings.length <= MAX_RINGS) this.ring(sheet, row, column, deeper);
          if (labelled && exists) this.labels.push({ row, column, colour, rejected, glyph: GLYPHS[shown], value: values[cell] });
        }
      }
    }

    fill(row, column, rank, colour) {
      for (let y = row.from; y < row.to; y++) {
        for (let at = y * this.width + column.from, end = y * this.width + column.to; at < end; at++) {
          if (rank < this.ranks[at]) continue;
          this.ranks[at] = rank;
          this.pixels[at] = colour;
        }
      }
    }

    ring(sheet, row, column, deeper) {
      const position = [row, column].map(({ cell }, axis) => sheet.corner[axis] + (cell + 0.5) * sheet.cell[axis]);
      if (deeper.every((other) => X.cellIn(other, position) < 0)) this.rings.push({ row, column, position, cell: sheet.cell });
    }
  }

  X.rasterise = (scene, layer) => {
    const raster = new Raster(scene, layer);
    const grain = (sheet) => X.product(sheet.cell);
    const grains = [...new Set(scene.sheets.map(grain))].sort((a, b) => b - a);
    for (const sheet of new Set(scene.sheets)) {
      raster.add(sheet, 1 + grains.indexOf(grain(sheet)), scene.sheets.filter((other) => grain(other) < grain(sheet)));
    }
    const { image, labels, rings, ranks, width } = raster;
    return { image, labels, rings: rings.length > MAX_RINGS ? [] : rings, profiles: profiles(ranks, width) };
  };

  // The worst pixel of each row of pixels, and of each column.
  function profiles(ranks, width) {
    const [rows, columns] = [new Uint16Array(ranks.length / width), new Uint16Array(width)];
    for (let y = 0, at = 0; at < ranks.length; y++) {
      for (let x = 0; x < width; x++, at++) {
        const rank = ranks[at] % DEPTH_RANK;
        if (rank > rows[y]) rows[y] = rank;
        if (rank > columns[x]) columns[x] = rank;
      }
    }
    const bar = (rank) => ({ height: (rank % REJECTED_RANK) / 255, bad: rank >= REJECTED_RANK });
    return [rows, columns].map((worst) => Array.from(worst, bar));
  }
}
