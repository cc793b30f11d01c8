// The Compare page: dropping and swapping files. The script posts the form itself, so that an error keeps the files.
const REFERENCE_WORDS = ["ref", "reference", "expect", "expected", "gold", "golden", "want", "wanted"];
const DEVICE_WORDS = ["gpu", "cuda", "rocm", "hip", "opencl", "metal", "vulkan", "npu", "tpu", "device"];

// Guesses from two files' names which is the reference. Only whole words count, so "prefill" does not match "ref".
// "cpu" counts only if the other name has a device.
function guessReference(files) {
  const words = files.map(({ name }) => name.replace(/([a-z])([A-Z])/g, "$1 $2").toLowerCase().split(/\P{L}+/u));
  const has = (side, wanted) => words[side].some((word) => wanted.includes(word));
  const named = [0, 1].filter((side) => has(side, REFERENCE_WORDS));
  const onCpu = [0, 1].filter((side) => has(side, ["cpu"]) && has(1 - side, DEVICE_WORDS));
  const [side, rival] = named.length ? named : onCpu;
  return rival === undefined && !(side in words && has(side, ["actual"])) ? files[side] : undefined;
}

function enhance(form) {
  const { actual, expected, bound, rule } = form.elements;
  const [swap, hint, refusal, send] = ["swap", "hint", "refusal", "send"].map((id) => document.getElementById(id));
  const advice = { textContent: hint.textContent, className: hint.className };

  function setFile(input, file) {
    Object.assign(hint, advice);
    const transfer = new DataTransfer();
    if (file) transfer.items.add(file);
    input.files = transfer.files;
  }

  function showError(message) {
    refusal.textContent = message;
    refusal.hidden = !message;
  }

  function acceptDrop(files, box) {
    showError(files.length > 2 ? `Drop one file or two, not ${files.length}.` : "");
    if (files.length === 1) setFile(box ?? (actual.files.length ? expected : actual), files[0]);
    if (files.length !== 2) return;
    const reference = guessReference(files);
    if (reference === files[0]) files.reverse();
    setFile(actual, files[0]);
    setFile(expected, files[1]);
    hint.className = reference ? "note" : "note warning";
    hint.textContent = reference
      ? `Going by its name, ${reference.name} is the reference.`
      : "The names do not say which file is the reference. Check the boxes, and swap if need be.";
  }

  function showBound() {
    bound.disabled = bound.parentNode.hidden = !("bound" in rule.selectedOptions[0].dataset);
    bound.required = !bound.disabled;
  }

  async function post() {
    const limit = Number(form.dataset.limit);
    const body = new FormData(form);
    if ([...body.values()].reduce((total, field) => total + (field.size ?? 0), 0) > limit) {
      return showError(`Together the files are over the limit of ${limit.toLocaleString("en")} bytes.`);
    }
    const response = await fetch(form.action, { method: "POST", body });
    if (response.redirected) return location.assign(response.url);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    showError(errorMessageIn(page) || `The server answered ${response.status}.`);
  }

  swap.hidden = hint.hidden = false;
  showBound();
  rule.addEventListener("change", showBound);
  swap.addEventListener("click", () => {
    const [first, second] = [actual.files[0], expected.files[0]];
    setFile(actual, second);
    setFile(expected, first);
  });
  for (const kind of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(kind, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      form.classList.toggle("dragging", kind === "dragover");
      if (kind === "drop") acceptDrop([...event.dataTransfer.files], event.target.closest(".drop, #bound")?.control);
    });
  }
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    showError("");
    Object.assign(send, { disabled: true, textContent: "Comparing…" });
    await post().catch(() => showError("The files could not be sent. Has one changed, or the server stopped?"));
    Object.assign(send, { disabled: false, textContent: "Compare" });
  });
}

// The error's message, in a response that is either this form again or an error page.
function errorMessageIn(page) {
  return (page.querySelector("#refusal") ?? page.querySelector("main p"))?.textContent;
}

document.querySelectorAll("form#compare").forEach(enhance);
