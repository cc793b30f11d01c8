// Reads and writes the explorer's state in the URL's query. An invalid value there is ignored.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});

  const parseNumbers = (text, separator = ",") => (text ? text.split(separator).map(Number) : []);

  X.parseIndex = (shape, text) => {
    const index = parseNumbers(text);
    const inside = index.every((position, axis) => Number.isInteger(position) && position >= 0 && position < shape[axis]);
    return typeof text === "string" && inside && index.length === shape.length ? index : null;
  };

  // The nearest slice that exists, and the first axis on which the wanted one was out of range.
  X.clampSlice = (shape, wanted) => {
    const slice = wanted.map((position, axis) => X.clamp(Math.round(position), 0, shape[axis] - 1));
    const axis = slice.findIndex((position, each) => position !== wanted[each]);
    return { slice, outOfRange: axis < 0 ? null : axis };
  };

  X.parseGrid = (text) => {
    const sides = parseNumbers(text, "x");
    const valid = [1, 2].includes(sides.length) && sides.every((side) => Number.isInteger(side) && side > 0);
    return valid ? [sides[0], sides.at(-1)] : null;
  };

  X.readState = (search, data, views) => {
    const query = new URLSearchParams(search);
    const long = X.longAxes(data.shape);
    const [axes, centre, zoom] = [parseNumbers(query.get("axes")), parseNumbers(query.get("centre")), Number(query.get("zoom"))];
    const at = X.parseIndex(data.shape, query.get("at"));
    const slice = parseNumbers(query.get("slice"));
    const readable = slice.length === data.shape.length && !slice.some(Number.isNaN);
    const chosen = axes.length === 2 && axes[0] !== axes[1] && axes.every((axis) => long.includes(axis));
    return {
      view: views.includes(query.get("view")) ? query.get("view") : views[0],
      folded: query.get("axes") === "all",
      axes: chosen ? axes : long.slice(-2),
      ...X.clampSlice(data.shape, readable ? slice : (at ?? data.worst[0]?.index ?? data.shape.map(() => 0))),
      zoom: zoom > 0 ? zoom : null,
      centre: centre.length === 2 && centre.every(Number.isFinite) ? centre : null,
      grid: X.parseGrid(query.get("grid")) ? query.get("grid") : "",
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

  X.urlOf = (explorer) => {
    const address = new URL(location);
    X.writeState(address.searchParams, explorer);
    address.search = address.search.replaceAll("%2C", ",");
    return address;
  };
}
