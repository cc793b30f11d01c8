// The matrices that the explorer draws. This must match ulpwatch/html/explorer/planes.py.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});

  X.TILE_CELLS = 256;
  X.clamp = (value, low, high) => Math.max(low, Math.min(high, value));
  X.product = (lengths) => lengths.reduce((total, length) => total * length, 1);
  X.longAxes = (shape) => [...shape.keys()].filter((axis) => shape[axis] > 1);

  const stride = (shape, axis) => X.product(shape.slice(axis + 1));
  X.flatIndexOf = (shape, index) => index.reduce((total, position, axis) => total + position * stride(shape, axis), 0);
  X.unravel = (shape, flatIndex) => shape.map((length, axis) => Math.floor(flatIndex / stride(shape, axis)) % length);

  const levelsFor = (length) => Math.max(0, Math.ceil(Math.log2(length / X.TILE_CELLS)));

  X.Plane = class Plane {
    constructor([rows, columns, rowStep, columnStep, first]) {
      Object.assign(this, { lengths: [rows, columns], steps: [rowStep, columnStep], first });
      this.key = [rows, columns, rowStep, columnStep, first].join();
      this.topLevel = levelsFor(Math.max(rows, columns));
    }

    static slice(shape, axes, index) {
      const first = X.flatIndexOf(shape, index.map((position, axis) => (axes.includes(axis) ? 0 : position)));
      return new Plane([...axes.map((axis) => shape[axis]), ...axes.map((axis) => stride(shape, axis)), first]);
    }

    cell(level) {
      return this.lengths.map((length) => 2 ** Math.min(level, levelsFor(length)));
    }

    flatIndexAt([row, column]) {
      return this.first + row * this.steps[0] + column * this.steps[1];
    }

    // Null if the element lies in another slice.
    positionOf(flatIndex) {
      const [slow, fast] = this.steps[0] >= this.steps[1] ? [0, 1] : [1, 0];
      const position = [];
      position[slow] = Math.floor((flatIndex - this.first) / this.steps[slow]);
      position[fast] = ((flatIndex - this.first) % this.steps[slow]) / this.steps[fast];
      return position.every((x, axis) => Number.isInteger(x) && x >= 0 && x < this.lengths[axis]) ? position : null;
    }
  };
}
