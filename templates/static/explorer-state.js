// What is being looked at, and its place in the URL. A value that makes no sense there is left out.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});

  const numbers = (text, separator = ",") => (text ? text.split(separator).map(Number) : []);

  X.indexIn = (shape, text) => {
    const index = numbers(text);
    const inside = index.every((place, axis) => Number.isInteger(place) && place >= 0 && place < shape[axis]);
    return typeof text === "string" && inside && index.length === shape.length ? index : null;
  };

  // The nearest slice that exists, and the first axis on which it is not the wanted one.
  X.sliceNear = (shape, wanted) => {
    const slice = wanted.map((place, axis) => X.clamp(Math.round(place), 0, shape[axis] - 1));
    const axis = slice.findIndex((place, each) => place !== wanted[each]);
    return { slice, outOfRange: axis < 0 ? null : axis };
  };

  X.gridOf = (text) => {
    const sides = numbers(text, "x");
    const valid = [1, 2].includes(sides.length) && sides.every((side) => Number.isInteger(side) && side > 0);
    return valid ? [sides[0], sides.at(-1)] : null;
  };

  X.stateFrom = (search, data, views) => {
    const query = new URLSearchParams(search);
    const long = X.longAxes(data.shape);
    const [axes, centre, zoom] = [numbers(query.get("axes")), numbers(query.get("centre")), Number(query.get("zoom"))];
    const at = X.indexIn(data.shape, query.get("at"));
    const slice = numbers(query.get("slice"));
    const readable = slice.length === data.shape.length && !slice.some(Number.isNaN);
    const chosen = axes.length === 2 && axes[0] !== axes[1] && axes.every((axis) => long.includes(axis));
    return {
      view: views.includes(query.get("view")) ? query.get("view") : views[0],
      folded: query.get("axes") === "all",
      axes: chosen ? axes : long.slice(-2),
      ...X.sliceNear(data.shape, readable ? slice : (at ?? data.worst[0]?.index ?? data.shape.map(() => 0))),
      zoom: zoom > 0 ? zoom : null,
      centre: centre.length === 2 && centre.every(Number.isFinite) ? centre : null,
      grid: X.gridOf(query.get("grid")) ? query.get("grid") : "",
      at,
    };
  };

  // A link with `at` and no `zoom` asks for a close look at that element.
  X.asksForElement = (search) => new URLSearchParams(search).has("at") && !new URLSearchParams(search).has("zoom");

  // Writes the view into URLSearchParams or FormData.
  X.writeState = (query, { state, data, views }) => {
    const sliced = X.longAxes(data.shape).length > 2;
    const values = {
      view: state.view !== views[0] && state.view,
      axes: sliced && (state.folded ? "all" : state.axes.join()),
      slice: sliced && state.slice.join(),
      zoom: state.zoom ?? (state.at && "fit"),
      centre: state.zoom && state.centre.join(),
      grid: state.grid,
      at: state.at?.join(),
    };
    for (const [name, value] of Object.entries(values)) {
      query.delete(name);
      if (value) query.append(name, value);
    }
  };

  X.addressOf = (explorer) => {
    const address = new URL(location);
    X.writeState(address.searchParams, explorer);
    address.search = address.search.replaceAll("%2C", ",");
    return address;
  };
}
