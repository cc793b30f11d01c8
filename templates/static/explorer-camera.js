// Zoom and pan: maps between positions in a plane and pixels on the canvas. Every pair is [vertical, horizontal].
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});
  const MAX_HEIGHT = 512;
  const ROOM_TO_ZOOM = 320;
  const LARGEST_CELL = 80;
  const SMALLEST_CELL = 2;
  const STRETCHED_CELL = 40;
  const PANE_GAP = 12;
  X.PROFILE = { gap: 10, depth: 28 };
  // Room for a profile, which is the bar chart of each row's or column's worst error, and for its title.
  const MARGIN = X.PROFILE.gap + X.PROFILE.depth + 20;

  X.Camera = class Camera {
    // `zoom` is in pixels for each element. With none, the whole plane fits.
    constructor(plane, { width, left, top, panes }, zoom, centre) {
      const across = Math.floor((width - left - MARGIN - (panes - 1) * PANE_GAP) / panes);
      const room = [Math.min(MAX_HEIGHT, Math.max(across, 240)), Math.max(across, 16)];
      this.plane = plane;
      this.fit = Math.min(LARGEST_CELL, ...room.map((pixels, axis) => pixels / plane.lengths[axis]));
      // The short side of a very oblong plane is stretched, or it would be a sliver.
      this.minScale = plane.lengths.map((length) => Math.min(STRETCHED_CELL, (0.6 * Math.min(...room)) / length));
      const [fitted, closest] = [Math.max(this.fit, this.minScale[0]), LARGEST_CELL].map((x) => x * plane.lengths[0]);
      this.room = [Math.ceil(Math.min(room[0], closest, Math.max(fitted, Math.min(ROOM_TO_ZOOM, room[1])))), room[1]];
      this.setView(zoom, centre);
      const used = panes * this.size[1] + (panes - 1) * PANE_GAP;
      const start = left + Math.floor((width - left - MARGIN - used) / 2);
      this.top = top + Math.floor((this.room[0] - this.size[0]) / 2);
      this.lefts = Array.from({ length: panes }, (_, pane) => start + pane * (this.size[1] + PANE_GAP));
      this.height = top + this.room[0] + MARGIN;
    }

    setView(zoom, centre) {
      const { lengths } = this.plane;
      this.zoom = X.clamp(zoom ?? 0, this.fit, LARGEST_CELL);
      this.scale = this.minScale.map((minScale) => Math.max(minScale, this.zoom));
      this.size = lengths.map((length, axis) => Math.min(this.room[axis], Math.ceil(length * this.scale[axis] - 1e-6)));
      const half = this.size.map((pixels, axis) => Math.min(pixels / this.scale[axis], lengths[axis]) / 2);
      this.centre = half.map((x, axis) => X.clamp(centre?.[axis] ?? 0, x, lengths[axis] - x));
      this.origin = this.centre.map((x, axis) => x - half[axis]);
    }

    get zoomed() {
      return this.zoom > this.fit * 1.0001;
    }

    get closest() {
      return this.zoom >= LARGEST_CELL;
    }

    get level() {
      return X.clamp(Math.ceil(Math.log2(SMALLEST_CELL / this.zoom) - 1e-6), 0, this.plane.topLevel);
    }

    // The first and last place in sight, on each axis.
    get visible() {
      return this.origin.map((x, axis) => {
        const end = Math.min(this.plane.lengths[axis], Math.ceil(x + this.size[axis] / this.scale[axis]));
        return [Math.floor(x), end - 1];
      });
    }

    shows(position) {
      return this.visible.every(([first, last], axis) => position[axis] >= first && position[axis] <= last);
    }

    // The distance in pixels from a pane's edge to a position.
    pixel(axis, position) {
      return (position - this.origin[axis]) * this.scale[axis];
    }

    paneAt(x) {
      return Math.max(0, this.lefts.findLastIndex((left) => left <= x));
    }

    // A point of the canvas, relative to the corner of its pane.
    inPane([y, x]) {
      return [y - this.top, x - this.lefts[this.paneAt(x)]];
    }

    holds(point) {
      return this.inPane(point).every((pixels, axis) => pixels >= 0 && pixels < this.size[axis]);
    }

    positionAt(point) {
      return this.inPane(point).map((pixels, axis) => this.origin[axis] + pixels / this.scale[axis]);
    }

    // The centre that puts `position` under a point of the canvas.
    centreFor(position, [y, x], pane) {
      const pixels = [y - this.top, x - this.lefts[pane]];
      return position.map((at, axis) => at + (this.size[axis] / 2 - pixels[axis]) / this.scale[axis]);
    }
  };
}
