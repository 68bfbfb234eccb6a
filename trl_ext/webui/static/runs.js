// The Run tab. The server draws its panes from the address; a control only changes the address.

const runs = one(".runs");
let isControlling = false;

const watch = latestOnly(async () => {
  const address = location.hash;
  const answer = await ask("watch", { view: address.slice(1) });
  if (answer.isLost || address !== location.hash) return;
  if (answer.failure) return tellOfRun(answer.failure);
  for (const pane of all("[data-pane]:not(#paired)", runs)) setHtml(pane, answer.panes[pane.id] ?? "");
  compare();
});

/** The form's process answers this, so the other panes do not wait for it. */
const compare = latestOnly(async () => {
  const [address, run] = [location.hash, one("#run")?.value];
  const others = view().getAll("with").filter((name) => name !== run);
  const answer = run && others.length ? await ask("compare", { run, others }) : { html: "" };
  if (answer.isLost || address !== location.hash) return;
  setHtml(one("#paired"), answer.html?.trim() ?? make("p", answer.failure, "notice error").outerHTML);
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
