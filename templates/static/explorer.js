// The heatmap explorer: holds the state, and redraws when it changes.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});
  const CLOSE_ZOOM = 56;
  const NEIGHBOURS_IN_SIGHT = 5;
  const SNAP_PIXELS = 12;
  // Above this zoom an element is large enough to point at.
  const SNAPS_BELOW = 6;
  const TREMOR_PIXELS = 4;

  const ringOn = (element) => ({ place: element.map((x) => x + 0.5), cell: [1, 1] });

  class Explorer {
    pointer = null;
    // What successive turns of the wheel close in on, and where the pointer was.
    anchor = null;

    async start(root) {
      const data = JSON.parse(root.querySelector("script").textContent);
      const views = [...root.querySelectorAll("[data-view]")].map((button) => button.dataset.view);
      const source = await X.Source.open(data, () => this.redraw());
      Object.assign(this, { root, data, views, source, canvas: root.querySelector("canvas") });
      this.readout = new X.Readout(root.querySelector(".explorer-readout"), data, source);
      this.state = X.stateFrom(location.search, data, views);
      root.querySelector(".explorer-live").hidden = false;
      this.aim();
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

    // A wrapped line's rows are labelled with their first element.
    tickLabel(plane, axis, place) {
      const wrapped = X.longAxes(this.data.shape).length === 1 && Math.min(...plane.lengths) > 1;
      return wrapped ? (axis ? `+${place}` : String(place * plane.lengths[1])) : String(place);
    }

    aim() {
      const [plane, panes] = [this.plane, this.state.view === "values" ? 2 : 1];
      const left = 12 + 8 * this.tickLabel(plane, 0, plane.lengths[0] - 1).length;
      const frame = { width: this.canvas.clientWidth, left, top: panes > 1 ? 40 : 22, panes };
      this.camera = new X.Camera(plane, frame, this.state.zoom, this.state.centre);
    }

    change(changes) {
      Object.assign(this.state, { outOfRange: null }, changes);
      this.anchor = null;
      this.aim();
      // Rounded here, so that the URL gives the very same picture.
      this.state.zoom = this.camera.zoomed ? Number(this.camera.zoom.toPrecision(5)) : null;
      this.state.centre = this.camera.centre.map((x) => Number(x.toFixed(3)));
      this.source.failed = false;
      this.redraw();
      // Browsers refuse more than a few changes of address a second.
      clearTimeout(this.addressTimer);
      this.addressTimer = setTimeout(() => history.replaceState(null, "", X.addressOf(this)), 150);
    }

    redraw() {
      this.root.dataset.busy = "";
      this.frame ??= requestAnimationFrame(() => this.draw());
    }

    draw() {
      this.frame = null;
      this.aim();
      const { camera, state: { view, grid }, data, root } = this;
      const [theme, sheets] = [X.themeOf(root), this.source.sheets(camera.plane, view, camera.level, camera.seen)];
      const scene = { camera, theme, sheets, view, grid: X.gridOf(grid), size: X.product(data.shape) };
      scene.scale = X.scaleOf(view, data, sheets, theme.dark);
      scene.tickLabel = (axis, place) => this.tickLabel(camera.plane, axis, place);
      scene.rasters = (view === "values" ? ["actual", "expected"] : [view]).map((layer) => X.rasterise(scene, layer));
      this.scene = scene;
      X.showScale(root, scene.scale);
      X.showControls(root, this);
      this.showCursors();
      root.toggleAttribute("data-busy", this.source.loading.size > 0);
    }

    // The element that has a ring at any zoom.
    get chosen() {
      return this.placeOf(this.state.at) ?? this.placeOf(this.data.worst[0]?.index);
    }

    // A point near a ring means what is in the ring, which may be too small to hit.
    aimedAt(point) {
      const { camera, chosen } = this;
      const place = camera.placeAt(point);
      const away = (ring) => Math.hypot(...place.map((x, axis) => (x - ring.place[axis]) * camera.scale[axis]));
      const rings = [...(chosen ? [ringOn(chosen)] : []), ...this.scene.rasters[0].rings];
      const [nearest] = rings.toSorted((a, b) => away(a) - away(b));
      const snaps = nearest && camera.zoom < SNAPS_BELOW && away(nearest) <= SNAP_PIXELS;
      return snaps ? this.narrowed(nearest) : { place, cell: [0, 0] };
    }

    // A coarse cell's middle may be many elements from the rejected one, and out of sight at a close zoom.
    narrowed(ring) {
      const known = [this.state.at, ...this.data.worst.map(({ index }) => index)].map((index) => this.placeOf(index));
      const inside = ({ place, cell }) =>
        X.product(cell) < X.product(ring.cell) && place.every((x, axis) => Math.abs(x - ring.place[axis]) <= ring.cell[axis] / 2);
      return [...known.filter(Boolean).map(ringOn), ...this.scene.rasters[0].rings].find(inside) ?? ring;
    }

    // The element under a point of the canvas, if there is one.
    elementAt(point) {
      if (!point || !this.camera.holds(point)) return null;
      const { plane } = this.camera;
      const place = this.aimedAt(point).place.map((x, axis) => Math.min(Math.floor(x), plane.lengths[axis] - 1));
      return plane.numberAt(place) < this.scene.size ? place : null;
    }

    placeOf(index) {
      return index && this.camera.plane.placeOf(X.numberOf(this.data.shape, index));
    }

    hover(point) {
      this.pointer = point;
      if (!this.frame) this.showCursors();
    }

    showCursors() {
      const { camera, state, data, chosen } = this;
      const [hovered, pinned] = [this.elementAt(this.pointer), this.placeOf(state.at)];
      X.paint(this.canvas, this.scene, { hovered, pinned, chosen });
      this.readout.show(this.scene, hovered ?? chosen ?? [0, 0], hovered && data.remote ? camera.level : 0);
    }

    async pinAt(point) {
      const [place, { plane, level }] = [this.elementAt(point), this.camera];
      const found = place && level ? await this.source.element(plane, this.state.view, level, place) : null;
      const at = place && X.indexOf(this.data.shape, found?.number ?? plane.numberAt(place));
      this.change({ at, slice: at ?? this.state.slice });
    }

    jumpTo(index) {
      Object.assign(this.state, { at: index, slice: index });
      this.pointer = null;
      this.aim();
      const zoom = Math.min(CLOSE_ZOOM, this.camera.room[1] / NEIGHBOURS_IN_SIGHT);
      this.change({ zoom: Math.max(zoom, this.camera.zoom), centre: this.placeOf(index).map((x) => x + 0.5) });
    }

    zoomBy(factor, point) {
      const before = this.camera;
      const pinned = this.placeOf(this.state.at);
      if (!point) return this.change({ zoom: before.zoom * factor, centre: pinned?.map((x) => x + 0.5) ?? before.centre });
      // At the plane's edge the view cannot follow, and what was under the pointer slides away from it.
      const held = this.anchor?.point.every((x, axis) => Math.abs(x - point[axis]) <= TREMOR_PIXELS);
      const [ring, pane] = held ? [this.narrowed(this.anchor.ring), this.anchor.pane] : [this.aimedAt(point), before.paneAt(point[1])];
      this.change({ zoom: before.zoom * factor });
      this.change({ centre: this.camera.centreFor(ring.place, point, pane) });
      this.anchor = { point, ring, pane };
    }

    panBy(pixels) {
      const { centre, scale } = this.camera;
      this.change({ centre: centre.map((x, axis) => x + pixels[axis] / scale[axis]) });
    }

    // By cells. The view follows a cursor that would leave it.
    moveCursor(steps) {
      const { plane, level, centre, seen } = this.camera;
      const from = this.placeOf(this.state.at);
      const moved = from?.map((x, axis) => x + steps[axis] * plane.cell(level)[axis]) ?? centre.map(Math.floor);
      const inside = moved.map((x, axis) => X.clamp(x, 0, plane.lengths[axis] - 1));
      const follow = (x, axis) => x + inside[axis] - X.clamp(inside[axis], seen[axis][0] + 1, seen[axis][1] - 1);
      const number = Math.min(plane.numberAt(inside), this.scene.size - 1);
      this.pointer = null;
      const at = X.indexOf(this.data.shape, number);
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
