// Keeps the page current until the server stops including this script, which it does once nothing is waiting.
// If an element has data-pulse, that cheap URL is polled, and the whole page is fetched only when the answer changes.
(() => {
  const INTERVAL_MS = 1000;
  // A page that is slow to make is asked for less often, so that it takes a tenth of the server's time at most.
  const BACKOFF_FACTOR = 10;
  let pulse = document.querySelector("[data-pulse]")?.cloneNode(true);
  let stale = true;
  let notBefore = 0;

  const stylesOf = (page) => [...page.querySelectorAll("link[rel=stylesheet]")].map((link) => link.getAttribute("href")).join();

  async function fetchPage(address) {
    const response = await fetch(address, { cache: "no-store" });
    // A redirect means that the session has expired.
    if (response.redirected) location.reload();
    if (!response.ok || response.redirected) throw new Error(response.statusText);
    return new DOMParser().parseFromString(await response.text(), "text/html");
  }

  // Changes only what differs, so that focus, typed text, open groups and scroll positions stay.
  function patch(current, fresh) {
    if (current.isEqualNode(fresh) || (current === document.activeElement && current.matches("input, select"))) return;
    if (current.nodeType !== Node.ELEMENT_NODE) {
      current.nodeValue = fresh.nodeValue;
      return;
    }
    for (const name of new Set([...current.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || value === current.getAttribute(name)) continue;
      if (value === null) current.removeAttribute(name);
      else current.setAttribute(name, value);
    }
    patchChildren(current, [...fresh.childNodes]);
  }

  function patchChildren(parent, children) {
    const kind = (node) => `${node.nodeName}#${node.id ?? ""}`;
    const spare = Map.groupBy(parent.childNodes, kind);
    const pairs = children.map((fresh) => [spare.get(kind(fresh))?.shift(), fresh]);
    for (const node of [...spare.values()].flat()) node.remove();
    let next = parent.firstChild;
    for (const [current, fresh] of pairs) {
      // Moving a node would take its focus away, so what stands before it is moved instead.
      if (current?.contains(document.activeElement)) next = current;
      if (current && current === next) next = next.nextSibling;
      else parent.insertBefore(current ?? fresh, next);
      if (current) patch(current, fresh);
    }
  }

  async function pollPulse() {
    const fresh = (await fetchPage(pulse.dataset.pulse)).querySelector("[data-pulse]");
    if (fresh.isEqualNode(pulse)) return;
    [pulse, stale] = [fresh.cloneNode(true), true];
    if ("ended" in fresh.dataset) notBefore = 0;
    patch(document.querySelector("[data-pulse]"), fresh);
  }

  // Returns whether there is more to wait for.
  async function refresh() {
    if (pulse) await pollPulse();
    // A tab in the background still gets the verdict, for its title.
    if (document.hidden && pulse?.dataset.ended === undefined) return true;
    const started = performance.now();
    if (!stale || started < notBefore) return true;
    const page = await fetchPage(location.href);
    [stale, notBefore] = [!pulse, started + BACKOFF_FACTOR * (performance.now() - started)];
    if (page.querySelector("[data-reload]") || stylesOf(page) !== stylesOf(document)) {
      location.reload();
      return false;
    }
    patch(document.querySelector("main"), page.querySelector("main"));
    document.title = page.title;
    return page.querySelector('script[src^="/static/live.js"]') !== null;
  }

  async function poll() {
    // Keep polling after an error, since the server may be restarting.
    if (await refresh().catch(() => true)) setTimeout(poll, INTERVAL_MS);
  }

  setTimeout(poll, INTERVAL_MS);
})();
