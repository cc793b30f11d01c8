// The readout panel, with the values and bits of one element, and the colour bar.
"use strict";
{
  const X = (globalThis.ulpwatchExplorer ??= {});
  const MARK_WORDS = { unwritten: "unwritten", nan: "NaN", infinity: "infinity" };

  function element(tag, children, className = "") {
    const made = Object.assign(document.createElement(tag), className && { className });
    made.append(...[children].flat());
    return made;
  }

  const row = (name, value, className) => [element("dt", name), element("dd", value, className)];
  const indexText = (index) => (index.length ? `[${index.join(", ")}]` : "scalar");
  const binary = (hex) => [...hex].map((digit) => parseInt(digit, 16).toString(2).padStart(4, "0")).join("");

  // Sign, exponent and fraction, or for an integer its bytes. Bits that differ from `other` stand out.
  function bitFields(hex, other, widths) {
    let count = 0;
    const ends = widths.map((width) => (count += width));
    const [bits, others] = [hex, other].map((word) => binary(word).slice(-count));
    return [...bits].flatMap((bit, at) => [ends.includes(at) ? " " : "", bit === others[at] ? bit : element("b", bit)]);
  }

  function bitRows(name, words, others, data) {
    const [own, other] = [words.split(" "), others.split(" ")];
    const drawn = own.map((word, part) => element("dd", bitFields(word, other[part], data.bit_fields), "explorer-bits"));
    return [...row(name, own.map((word) => `0x${word}`).join(" ")), ...drawn];
  }

  function allowanceRow(share) {
    if (share === undefined || Number.isNaN(share)) return [];
    const digits = share > 1 && share < 1.001 ? 8 : 4;
    return row("over allowance", `${X.figure(share, digits)} ${share > 1 ? "rejected" : "accepted"}`, share > 1 ? "bad" : "");
  }

  function elementReadout(data, found, remark) {
    const remarks = [remark, MARK_WORDS[X.markName(found.marks)]].filter(Boolean).join(", ");
    const rows = [
      ...row("actual", found.actual),
      ...row("expected", found.expected),
      ...row("error", found.error.replace("inf", "∞").replace("nan", "NaN")),
      ...row("relative", X.figure(X.parseNumber(found.relative), 4)),
      ...row("ULPs", found.ulps.replace("inf", "∞")),
      ...allowanceRow(found.allowance === undefined ? undefined : X.parseNumber(found.allowance)),
      ...bitRows("actual bits", found.actual_bits, found.expected_bits, data),
      ...bitRows("expected bits", found.expected_bits, found.actual_bits, data),
    ];
    return [element("h3", [indexText(X.unravel(data.shape, found.number)), element("span", remarks)]), element("dl", rows)];
  }

  // The readout of a cell whose elements were not kept. The report still has the values of the worst few.
  function cellReadout(data, { first, last, view, value, listed }) {
    const [from, to] = [first, last].map((number) => indexText(X.unravel(data.shape, number)));
    const rows = listed ? [...row("actual", listed.actual), ...row("expected", listed.expected)] : [];
    if (view === "allowance") rows.push(...allowanceRow(listed ? X.parseNumber(listed.severity) : value));
    else if (!listed && !Number.isNaN(value)) rows.push(...row(X.keyLayer(view), X.figure(value, 4)));
    const title = listed ? indexText(listed.index) : first === last ? from : `${from} to ${to}`;
    const missing = data.sampled && !rows.length ? "No element here was sampled." : "Values were not kept here.";
    const note = data.remote ? "The server did not answer." : listed ? "From the report's list of the worst." : missing;
    return [element("h3", title), element("dl", rows), element("p", note, "quiet")];
  }

  // What the finest sheet that holds `position` says about it.
  function cellAt(data, { camera: { plane }, sheets, view, size }, position) {
    const sheet = sheets.findLast((each) => X.cellIn(each, position) >= 0);
    const cell = sheet?.cell ?? [1, 1];
    const corner = position.map((x, axis) => x - (x % cell[axis]));
    const end = corner.map((x, axis) => Math.min(x + cell[axis], plane.lengths[axis]) - 1);
    const isAt = ({ index }) => X.flatIndexOf(data.shape, index) === plane.flatIndexAt(position);
    const value = sheet?.layers[X.keyLayer(view)][X.cellIn(sheet, position)] ?? NaN;
    const [first, last] = [corner, end].map((at) => Math.min(plane.flatIndexAt(at), size - 1));
    return { first, last, view, value, listed: data.worst.find(isAt) };
  }

  // Keeps one request in flight. When it ends, only the latest element that was wanted meanwhile is fetched.
  X.Readout = class Readout {
    constructor(panel, data, source) {
      Object.assign(this, { panel, data, source });
    }

    async show(scene, position, level) {
      const cell = position.map((x, axis) => Math.floor(x / scene.camera.plane.cell(level)[axis]));
      this.wanted = { scene, position, level, key: [scene.camera.plane.key, scene.view, level, cell].join() };
      if (this.fetching) return;
      this.fetching = true;
      while (this.shown !== this.wanted.key) {
        const { wanted } = this;
        this.panel.replaceChildren(...(await this.content(wanted)));
        this.shown = wanted.key;
      }
      this.fetching = false;
    }

    async content({ scene, position, level }) {
      const { data, source } = this;
      const { plane } = scene.camera;
      const found = await source.element(plane, scene.view, level, position);
      if (!found) return cellReadout(data, cellAt(data, scene, position));
      const rank = data.worst.findIndex(({ index }) => X.flatIndexOf(data.shape, index) === found.number);
      const listed = rank < 0 ? "" : rank ? `no. ${rank + 1} of the worst` : "the worst";
      return elementReadout(data, found, listed || (level ? "worst of its cell" : ""));
    }
  };

  X.showScale = (root, scale) => {
    const stops = scale.colours.map((rgb, shade) => `rgb(${rgb}) ${shade / 2.56}% ${(shade + 1) / 2.56}%`);
    root.querySelector('[data-part="title"]').textContent = scale.title;
    root.querySelector(".explorer-ramp").style.background = `linear-gradient(to right, ${stops})`;
    const ticks = scale.ticks.map(([share, label]) => {
      const tick = element("span", label);
      tick.style.left = `${100 * share}%`;
      return tick;
    });
    root.querySelector(".explorer-ticks").replaceChildren(...ticks);
  };
}
