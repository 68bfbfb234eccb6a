// The Run tab. The server draws its panes from the address; a control only changes the address.

const runs = one(".runs");
let isControlling = false;

const watch = latestOnly(async () => {
  const address = location.hash;
  const answer = await ask("watch", { view: address.slice(1) });
  if (answer.isLost || address !== location.hash) return;
  if (answer.failure) return tellOfRun(answer.failure);
  for (const pane of all("[data-pane]", runs)) setHtml(pane, answer.panes[pane.id] ?? "");
});

function tellOfRun(failure) {
  Object.assign(one("#run-message"), { textContent: failure ?? "", hidden: !failure });
}

function choose({ name, value, type }) {
  tellOfRun();
  const values = type === "checkbox" ? all(`[name=${name}]:checked`, runs).map((box) => box.value) : value;
  setView({ page: [], [name]: values });
  if (name === "run") scrollTo(0, 0);
}

runs.addEventListener("change", ({ target }) => choose(target));

function isConfirmed(button) {
  const dialog = Object.assign(one("#confirm"), { returnValue: "" });
  one("h2", dialog).textContent = `${button.textContent}?`;
  one("p", dialog).textContent = `${button.value}: ${button.dataset.loss}`;
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

// The second click of a double click is meant for the button that was there before.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.matches("[data-control], #confirm button")) return;
  event.preventDefault();
  event.stopPropagation();
}, true);

runs.addEventListener("click", async ({ target }) => {
  for (const menu of all(".menu[open]", runs)) menu.open = menu.contains(target);
  if (target.matches("button[name]")) choose(target);
  if (!target.dataset.control || isControlling) return;
  if (target.dataset.loss && !(await isConfirmed(target))) return;
  isControlling = true;
  tellOfRun((await ask(target.dataset.control, { run: target.value })).failure);
  isControlling = false;
  watch();
});

addEventListener("beat", () => runs.hidden || watch());
