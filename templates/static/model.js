// A model's layers: the table's filter, and the chart's readout, which takes its figures from the table.
for (const panel of document.querySelectorAll(".layers")) {
  const [box, chart, pointer, readout, controls] = [".scrolls", ".chart", ".pointer", "output", ".controls"].map((x) => panel.querySelector(x));
  const [search, kind, count] = ["input", "select", "[role=status]"].map((x) => controls.querySelector(x));
  const rows = [...box.querySelector("tbody").rows];
  const nameOf = (row) => row.cells[1].firstChild.textContent;
  const texts = rows.map((row) => `${nameOf(row)} ${row.cells[2].textContent}`.toLowerCase());
  const scrollTo = (row) => (box.scrollTop = row ? row.offsetTop - (box.clientHeight - row.offsetHeight) / 2 : 0);

  const filter = () => {
    const words = search.value.toLowerCase().split(/\s+/);
    rows.forEach((row, number) => {
      row.hidden = !words.every((word) => texts[number].includes(word)) || Boolean(kind.value && !row.querySelector(kind.value));
    });
    const shown = rows.filter((row) => !row.hidden).length;
    count.textContent = shown < rows.length ? `${shown.toLocaleString("en")} of ${rows.length.toLocaleString("en")} layers` : "";
  };
  controls.addEventListener("input", filter);

  // With several layers to a pixel, a marked one within a few pixels is the one that was meant.
  const marked = rows.flatMap((row, number) => (row.querySelector(".status:is(.failed, .drift)") ? [number] : []));
  const numberAt = (event) => {
    const { left, width } = chart.getBoundingClientRect();
    const at = ((event.clientX - left) / width) * rows.length - 0.5;
    const nearest = marked.reduce((best, number) => (Math.abs(number - at) < Math.abs(best - at) ? number : best), Infinity);
    return (Math.abs(nearest - at) * width) / rows.length <= 4 ? nearest : Math.max(0, Math.min(rows.length - 1, Math.round(at)));
  };
  chart.addEventListener("pointermove", (event) => {
    const number = numberAt(event);
    const [status, own, used, builtUp] = [...rows[number].cells].slice(3).map((cell) => cell.textContent);
    readout.textContent = `${nameOf(rows[number])}: ${status}, own error ${own}, tolerance used ${used}, built-up error ${builtUp}`;
    for (const end of ["x1", "x2"]) pointer.setAttribute(end, `${(100 * (number + 0.5)) / rows.length}%`);
    pointer.setAttribute("visibility", "visible");
  });
  chart.addEventListener("pointerleave", () => pointer.setAttribute("visibility", "hidden"));
  chart.addEventListener("click", (event) => {
    const row = rows[numberAt(event)];
    search.value = kind.value = "";
    filter();
    for (const other of rows) other.classList.toggle("found", other === row);
    scrollTo(row);
    row.cells[1].querySelector("a")?.click();
  });

  controls.hidden = readout.hidden = false;
  scrollTo(box.querySelector("[aria-current]") ?? box.querySelector(".status.failed")?.closest("tr"));
}
