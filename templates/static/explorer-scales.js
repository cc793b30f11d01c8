// The colour scale of each view. Every ramp changes in lightness, so that colour-blind readers can follow it.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});
  const DECADES = 8;
  const RAMPS = {
    light: {
      cool: ["e8eff7", "c6d8ec", "96b8db"],
      warm: ["f08214", "d6301f", "800026"],
      size: ["eef3f8", "b5cfe6", "5d9bcf", "2b5aa6", "1c1f66"],
      below: ["14307a", "4a8cc9", "e6eef7"],
      above: ["faeee0", "e88a2a", "7f2704"],
    },
    dark: {
      cool: ["1a2330", "243850", "33567c"],
      warm: ["e0552b", "fa9f3a", "ffe98a"],
      size: ["1a2330", "27496f", "3f7fb8", "7db9e3", "c4e4f7"],
      below: ["b5dcfa", "3f7fb8", "1a2330"],
      above: ["2a211b", "c26a1c", "ffd894"],
    },
  };

  X.figure = (value, digits = 3) => {
    if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞").replace("-", "−");
    const rounded = Number(value.toPrecision(digits));
    const plain = rounded === 0 || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e4);
    return (plain ? String(rounded) : rounded.toExponential().replace("+", "")).replace(/^-/, "−");
  };

  function ramp(stops, count) {
    const channels = stops.map((hex) => hex.match(/../g).map((pair) => parseInt(pair, 16)));
    return Array.from({ length: count }, (_, step) => {
      const position = (step / (count - 1)) * (stops.length - 1);
      const low = Math.min(Math.floor(position), stops.length - 2);
      return channels[low].map((x, channel) => Math.round(x + (channels[low + 1][channel] - x) * (position - low)));
    });
  }

  const step = (share, count = 256) => X.clamp(Math.floor(share * count), 0, count - 1);
  const topDecade = (largest) => X.clamp(Math.ceil(Math.log10(X.parseNumber(largest) || 1)), -30, 38);

  // `shade` picks one of 256 colours. `height` says how bad a value is, in the same range.
  function logarithmic(title, ramps, low, high) {
    const shade = (value) => step((Math.log10(value) - low) / (high - low));
    const ticks = [];
    for (let decade = high; decade >= low; decade -= Math.ceil((high - low) / 4)) {
      ticks.push([(decade - low) / (high - low), X.figure(10 ** decade)]);
    }
    return { title, colours: ramp(ramps.size, 256), shade, height: shade, ticks };
  }

  function allowance(ramps) {
    const shade = (value) => (value > 1 ? 128 : 0) + step(Math.log10(value) / 4 + (value > 1 ? 0 : 1), 128);
    const ticks = [-4, -2, 0, 2, 4].map((decade) => [decade / 8 + 0.5, X.figure(10 ** decade)]);
    const colours = [...ramp(ramps.cool, 128), ...ramp(ramps.warm, 128)];
    return { title: "Error over allowance: above 1 is rejected", colours, shade, height: shade, ticks, limit: 128 };
  }

  function signed(ramps, absolute, top) {
    const height = (value) => absolute.height(Math.abs(value));
    const shade = (value) => (value < 0 ? 127 - (height(value) >> 1) : 128 + (height(value) >> 1));
    const label = (side) => X.figure(Math.sign(side) * 10 ** (top - DECADES * (1 - Math.abs(side))));
    const ticks = [-1, -0.5, 0, 0.5, 1].map((side) => [side / 2 + 0.5, label(side)]);
    const colours = [...ramp(ramps.below, 128), ...ramp(ramps.above, 128)];
    return { title: "Actual − expected", colours, shade, height, ticks };
  }

  // The range is the reference's, since one wild output would leave no colours for the rest.
  function values(ramps, absolute, sheets, complex) {
    let [low, high] = [Infinity, -Infinity];
    for (const sheet of sheets) {
      for (const x of sheet.layers.expected) {
        if (Number.isFinite(x)) [low, high] = [Math.min(low, x), Math.max(high, x)];
      }
    }
    if (!(low < high)) [low, high] = low === high ? [Math.min(0, 2 * low), Math.max(0, 2 * low) || +!low] : [0, 1];
    const both = low < 0 && high > 0;
    if (both) [low, high] = [Math.min(low, -high), Math.max(-low, high)];
    return {
      title: `${complex ? "Modulus" : "Value"}, over the range of expected`,
      colours: both ? [...ramp(ramps.below, 128), ...ramp(ramps.above, 128)] : ramp(ramps.size, 256),
      shade: (value) => step((value - low) / (high - low)),
      height: absolute.height,
      ticks: [0, 0.5, 1].map((share) => [share, X.figure(low + share * (high - low))]),
    };
  }

  X.scaleOf = (view, data, sheets, dark) => {
    const ramps = RAMPS[dark ? "dark" : "light"];
    const { max_abs, max_rel, max_ulp } = data.largest;
    const below = (title, largest) => logarithmic(title, ramps, topDecade(largest) - DECADES, topDecade(largest));
    const absolute = below("|actual − expected|", max_abs);
    if (view === "allowance") return allowance(ramps);
    if (view === "signed") return signed(ramps, absolute, topDecade(max_abs));
    if (view === "relative") return below("|actual − expected| / |expected|", max_rel);
    if (view === "values") return values(ramps, absolute, sheets, data.dtype.startsWith("complex"));
    if (view === "ulp") return logarithmic("ULPs from the rounded reference", ramps, -0.5, Math.max(1, topDecade(max_ulp)));
    return absolute;
  };
}
