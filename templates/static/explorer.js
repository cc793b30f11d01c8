// The heatmap explorer: holds the state, and redraws when it changes.
//
// The explorer-*.js files add their parts to one shared object, X. They cannot import each other, because an offline
// page holds them inline. Throughout, an `index` has a number for each of the tensor's axes, a `position` is a
// [row, column] in the plane that is drawn, and a `point` is a [y, x] in pixels on the canvas.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});
  const CLOSE_ZOOM = 56;
  const NEIGHBOURS_IN_SIGHT = 5;
  const SNAP_PIXELS = 12;
  // Above this zoom an element is large enough to point at.
  const SNAP_BELOW_ZOOM = 6;
  const JITTER_PIXELS = 4;

  const ringOn = (element) => ({ position: element.map((x) => x + 0.5), cell: [1, 1] });

  class Explorer {
    pointer = null;
    // The target that successive turns of the wheel zoom towards, and where the pointer was.
    anchor = null;

    async start(root) {
      const data = JSON.parse(root.querySelector("script").textContent);
      const views = [...root.querySelectorAll("[data-view]")].map((button) => button.dataset.view);
      const source = await X.Source.open(data, () => this.redraw());
      Object.assign(this, { root, data, views, source, canvas: root.querySelector("canvas") });
      this.readout = new X.Readout(root.querySelector(".explorer-readout"), data, source);
      this.state = X.readState(location.search, data, views);
      root.querySelector(".explorer-live").hidden = false;
      this.updateCamera();
      if (this.state.at && X.asksForElement(location.search)) this.jumpTo(this.state.at);
      this.draw();
      X.watchGestures(this.canvas, this);
      X.watchControls(root, this);
      new ResizeObserver(() => this.redraw()).observe(this.canvas);
      matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.redraw());
    }

    get sliced() {
      return X.longAxes(this.data.shape).length > 2 && !this.state.folded && !this.source.fixedPlane(this.state.view);
    }

    get plane() {
      const { state, data } = this;
      if (this.sliced) return X.Plane.slice(data.shape, state.axes, state.slice);
      return this.source.fixedPlane(state.view) ?? new X.Plane(data.whole);
    }

    // A wrapped vector's rows are labelled with their first element.
    tickLabel(plane, axis, position) {
      const wrapped = X.longAxes(this.data.shape).length === 1 && Math.min(...plane.lengths) > 1;
      return wrapped ? (axis ? `+${position}` : String(position * plane.lengths[1])) : String(position);
    }

    updateCamera() {
      const [plane, panes] = [this.plane, this.state.view === "values" ? 2 : 1];
      const left = 12 + 8 * this.tickLabel(plane, 0, plane.lengths[0] - 1).length;
      const frame = { width: this.canvas.clientWidth, left, top: panes > 1 ? 40 : 22, panes };
      this.camera = new X.Camera(plane, frame, this.state.zoom, this.state.centre);
    }

    change(changes) {
      Object.assign(this.state, { outOfRange: null }, changes);
      this.anchor = null;
      this.updateCamera();
      // Rounded here, so that the URL gives the very same picture.
      this.state.zoom = this.camera.zoomed ? Number(this.camera.zoom.toPrecision(5)) : null;
      this.state.centre = this.camera.centre.map((x) => Number(x.toFixed(3)));
      this.source.failed = false;
      this.redraw();
      // Browsers refuse more than a few changes of address a second.
      clearTimeout(this.addressTimer);
      this.addressTimer = setTimeout(() => history.replaceState(null, "", X.urlOf(this)), 150);
    }

    redraw() {
      this.root.dataset.busy = "";
      this.frame ??= requestAnimationFrame(() => this.draw());
    }

    draw() {
      this.frame = null;
      this.updateCamera();
      const { camera, state: { view, grid }, data, root } = this;
      const [theme, sheets] = [X.themeOf(root), this.source.sheets(camera.plane, view, camera.level, camera.visible)];
      const scene = { camera, theme, sheets, view, grid: X.parseGrid(grid), size: X.product(data.shape) };
      scene.scale = X.scaleOf(view, data, sheets, theme.dark);
      scene.tickLabel = (axis, position) => this.tickLabel(camera.plane, axis, position);
      scene.rasters = (view === "values" ? ["actual", "expected"] : [view]).map((layer) => X.rasterise(scene, layer));
      this.scene = scene;
      X.showScale(root, scene.scale);
      X.showControls(root, this);
      this.showCursors();
      root.toggleAttribute("data-busy", this.source.loading.size > 0);
    }

    // The pinned element, or else the worst. It has a ring at any zoom.
    get chosen() {
      return this.positionOf(this.state.at) ?? this.positionOf(this.data.worst[0]?.index);
    }

    // A point near a ring snaps to the ringed cell, which may be too small to hit.
    snapTarget(point) {
      const { camera, chosen } = this;
      const position = camera.positionAt(point);
      const away = (ring) => Math.hypot(...position.map((x, axis) => (x - ring.position[axis]) * camera.scale[axis]));
      const rings = [...(chosen ? [ringOn(chosen)] : []), ...this.scene.rasters[0].rings];
      const [nearest] = rings.toSorted((a, b) => away(a) - away(b));
      const snaps = nearest && camera.zoom < SNAP_BELOW_ZOOM && away(nearest) <= SNAP_PIXELS;
      return snaps ? this.refineRing(nearest) : { position, cell: [0, 0] };
    }

    // Finds a finer ring inside a coarse one, whose middle may be far from the rejected element.
    refineRing(ring) {
      const known = [this.state.at, ...this.data.worst.map(({ index }) => index)].map((index) => this.positionOf(index));
      const inside = ({ position, cell }) =>
        X.product(cell) < X.product(ring.cell) && position.every((x, axis) => Math.abs(x - ring.position[axis]) <= ring.cell[axis] / 2);
      return [...known.filter(Boolean).map(ringOn), ...this.scene.rasters[0].rings].find(inside) ?? ring;
    }

    // The element under a point of the canvas, if there is one.
    elementAt(point) {
      if (!point || !this.camera.holds(point)) return null;
      const { plane } = this.camera;
      const position = this.snapTarget(point).position.map((x, axis) => Math.min(Math.floor(x), plane.lengths[axis] - 1));
      return plane.flatIndexAt(position) < this.scene.size ? position : null;
    }

    positionOf(index) {
      return index && this.camera.plane.positionOf(X.flatIndexOf(this.data.shape, index));
    }

    hover(point) {
      this.pointer = point;
      if (!this.frame) this.showCursors();
    }

    showCursors() {
      const { camera, state, data, chosen } = this;
      const [hovered, pinned] = [this.elementAt(this.pointer), this.positionOf(state.at)];
      X.paint(this.canvas, this.scene, { hovered, pinned, chosen });
      this.readout.show(this.scene, hovered ?? chosen ?? [0, 0], hovered && data.remote ? camera.level : 0);
    }

    async pinAt(point) {
      const [position, { plane, level }] = [this.elementAt(point), this.camera];
      const found = position && level ? await this.source.element(plane, this.state.view, level, position) : null;
      const at = position && X.unravel(this.data.shape, found?.number ?? plane.flatIndexAt(position));
      this.change({ at, slice: at ?? this.state.slice });
    }

    jumpTo(index) {
      Object.assign(this.state, { at: index, slice: index });
      this.pointer = null;
      this.updateCamera();
      const zoom = Math.min(CLOSE_ZOOM, this.camera.room[1] / NEIGHBOURS_IN_SIGHT);
      this.change({ zoom: Math.max(zoom, this.camera.zoom), centre: this.positionOf(index).map((x) => x + 0.5) });
    }

    zoomBy(factor, point) {
      const before = this.camera;
      const pinned = this.positionOf(this.state.at);
      if (!point) return this.change({ zoom: before.zoom * factor, centre: pinned?.map((x) => x + 0.5) ?? before.centre });
      // Keep the first target while the pointer rests, since at the plane's edge the target slides away from it.
      const held = this.anchor?.point.every((x, axis) => Math.abs(x - point[axis]) <= JITTER_PIXELS);
      const [ring, pane] = held ? [this.refineRing(this.anchor.ring), this.anchor.pane] : [this.snapTarget(point), before.paneAt(point[1])];
      this.change({ zoom: before.zoom * factor });
      this.change({ centre: this.camera.centreFor(ring.position, point, pane) });
      this.anchor = { point, ring, pane };
    }

    panBy(pixels) {
      const { centre, scale } = this.camera;
      this.change({ centre: centre.map((x, axis) => x + pixels[axis] / scale[axis]) });
    }

    // Moves the pinned element by whole cells, and scrolls to keep it in sight.
    moveCursor(steps) {
      const { plane, level, centre, visible } = this.camera;
      const from = this.positionOf(this.state.at);
      const moved = from?.map((x, axis) => x + steps[axis] * plane.cell(level)[axis]) ?? centre.map(Math.floor);
      const inside = moved.map((x, axis) => X.clamp(x, 0, plane.lengths[axis] - 1));
      const follow = (x, axis) => x + inside[axis] - X.clamp(inside[axis], visible[axis][0] + 1, visible[axis][1] - 1);
      const number = Math.min(plane.flatIndexAt(inside), this.scene.size - 1);
      this.pointer = null;
      const at = X.unravel(this.data.shape, number);
      this.change({ at, slice: at, centre: centre.map(follow) });
    }

    act(action) {
      const { worst } = this.data;
      const rank = worst.findIndex(({ index }) => index.join() === this.state.at?.join());
      const ranks = { worst: 0, next: (rank + 1) % worst.length, previous: Math.max(rank, 0) - 1 };
      if (action in ranks && worst.length) this.jumpTo(worst.at(ranks[action]).index);
      else if (action === "fit") this.change({ zoom: null });
      else if (action === "unpin") this.change({ at: null });
      else if (action === "in" || action === "out") this.zoomBy(action === "in" ? 2 : 0.5);
    }
  }

  const root = document.getElementById("explorer");
  if (root) new Explorer().start(root);
}
