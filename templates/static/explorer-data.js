// Loads the explorer's data from the page or the server. A sheet is a rectangle of cells with a layer for each
// measure of error, and a tile is a sheet fetched from the server. See ulpwatch/html/explorer/embedding.py.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});
  const MAX_CACHED_TILES = 96;
  const MAX_CONCURRENT_FETCHES = 3;

  X.MARKS = { nan: 1, infinity: 2, unwritten: 4, rejected: 8 };
  X.keyLayer = (view) => (view === "values" ? "absolute" : view);
  // The server writes non-finite numbers as words.
  X.parseNumber = (text) => Number(String(text).replace(/inf(inity)?/i, "Infinity"));

  function inflate(packed) {
    const bytes = Uint8Array.from(atob(packed), (letter) => letter.charCodeAt(0));
    return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")));
  }

  async function unpack(sheet) {
    const layers = {};
    for (const [name, packed] of Object.entries(sheet.layers)) {
      layers[name] = new (name === "marks" ? Uint8Array : Float32Array)(await inflate(packed).arrayBuffer());
    }
    const readouts = sheet.readouts && (await inflate(sheet.readouts).json());
    return { ...sheet, plane: new X.Plane(sheet.plane), corner: [sheet.row, sheet.col], layers, readouts };
  }

  // The offset in a sheet's layers of the cell that holds `position`, or -1.
  X.cellIn = (sheet, position) => {
    const at = position?.map((x, axis) => Math.floor((x - sheet.corner[axis]) / sheet.cell[axis]));
    return at?.every((x, axis) => x >= 0 && x < sheet.shape[axis]) ? at[0] * sheet.shape[1] + at[1] : -1;
  };

  function projectOnto(sheet, plane) {
    const [rows, columns] = plane.lengths;
    const flatIndexOf = (_, cell) => plane.flatIndexAt([Math.floor(cell / columns), cell % columns]);
    const numbers = Array.from({ length: rows * columns }, flatIndexOf);
    const layers = {};
    for (const [name, layer] of Object.entries(sheet.layers)) {
      layers[name] = layer.constructor.from(numbers, (number) => layer[number]);
    }
    return { plane, corner: [0, 0], cell: [1, 1], shape: plane.lengths, layers };
  }

  X.Source = class Source {
    tiles = new Map();
    loading = new Set();
    lastComplete = {};
    failed = false;

    static async open(data, onArrival) {
      return Object.assign(new Source(), { data, onArrival, embeddedSheets: await Promise.all(data.sheets.map(unpack)) });
    }

    isRemote(view) {
      return Boolean(this.data.remote?.views.includes(view));
    }

    embedded(view) {
      const sheets = this.embeddedSheets.filter((sheet) => (view === "values" ? "actual" : view) in sheet.layers);
      return sheets.filter((sheet) => sheet.plane.key === sheets[0].plane.key);
    }

    // The only plane that a view can be drawn in, or null if all elements are available and so any plane will do.
    fixedPlane(view) {
      if (this.isRemote(view)) return null;
      const [first] = this.embedded(view);
      const complete = X.product(first.cell) === 1 && X.product(first.shape) >= X.product(this.data.shape);
      return complete ? null : first.plane;
    }

    // The sheets that can be drawn now, coarsest first. `visible` has the first and last position on each axis.
    sheets(plane, view, level, visible) {
      if (this.isRemote(view)) return this.remoteSheets(plane, view, level, visible);
      const sheets = this.embedded(view);
      if (this.fixedPlane(view)) return sheets;
      const key = `${plane.key} ${view}`;
      if (this.lastComplete.key !== key) this.lastComplete = { key, sheets: [projectOnto(sheets.at(-1), plane)] };
      return this.lastComplete.sheets;
    }

    remoteSheets(plane, view, level, visible) {
      const span = plane.cell(level).map((extent) => extent * X.TILE_CELLS);
      const [rows, columns] = visible.map((ends, axis) => ends.map((x) => Math.floor(x / span[axis])));
      const wanted = [];
      for (let row = rows[0]; row <= rows[1]; row++) {
        for (let col = columns[0]; col <= columns[1]; col++) wanted.push(this.tile(plane, view, level, row, col));
      }
      const key = `${plane.key} ${view}`;
      const ready = wanted.filter(Boolean);
      if (ready.length === wanted.length) return (this.lastComplete = { key, sheets: ready }).sheets;
      const top = this.tile(plane, view, plane.topLevel, 0, 0);
      return [top, ...(this.lastComplete.key === key ? this.lastComplete.sheets : []), ...ready].filter(Boolean);
    }

    // A cached tile, or else undefined after starting to fetch it. Each arrival redraws, which asks for the rest.
    tile(...wanted) {
      const address = this.address("tile", ...wanted);
      if (!this.tiles.has(address) && !this.loading.has(address) && !this.failed) {
        if (this.loading.size < MAX_CONCURRENT_FETCHES) this.load(address);
      }
      const tile = this.tiles.get(address);
      if (this.tiles.delete(address)) this.tiles.set(address, tile);
      return tile;
    }

    async load(address) {
      this.loading.add(address);
      const sheet = await this.fetchJson(address);
      if (sheet) this.tiles.set(address, await unpack(sheet));
      if (this.tiles.size > MAX_CACHED_TILES) this.tiles.delete(this.tiles.keys().next().value);
      this.failed ||= !sheet;
      this.loading.delete(address);
      this.onArrival();
    }

    fetchJson(address) {
      return fetch(address).then((response) => (response.ok ? response.json() : null)).catch(() => null);
    }

    address(kind, plane, view, level, row, col) {
      const { url, query } = this.data.remote;
      return `${url}/${kind}?${new URLSearchParams({ ...query, plane: plane.key, view, level, row, col })}`;
    }

    // The worst element of the cell at `position`, or null if its elements were not kept.
    async element(plane, view, level, position) {
      if (!this.data.remote) return this.embeddedElement(plane.flatIndexAt(position));
      const at = position.map((x, axis) => Math.floor(x / plane.cell(level)[axis]));
      return this.fetchJson(this.address("element", plane, this.isRemote(view) ? view : "absolute", level, ...at));
    }

    embeddedElement(number) {
      const sheet = this.embeddedSheets.find((each) => each.readouts);
      const cell = sheet ? X.cellIn(sheet, sheet.plane.positionOf(number)) : -1;
      if (cell < 0) return null;
      const { marks, allowance, relative } = sheet.layers;
      const texts = Object.fromEntries(Object.entries(sheet.readouts).map(([name, all]) => [name, all[cell]]));
      return { number, ...texts, marks: marks[cell], allowance: allowance?.[cell], relative: relative[cell] };
    }
  };
}
