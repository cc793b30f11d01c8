// Back can bring a page out of the browser's cache as it was left, with the choices that led away from it.
// Where the page is loaded again instead, autocomplete="off" stops the browser from putting them back.
addEventListener("pageshow", ({ persisted }) => {
  if (persisted) for (const form of document.querySelectorAll("form[autocomplete=off]")) form.reset();
});
