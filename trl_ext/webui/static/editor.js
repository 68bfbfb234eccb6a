// The Configure tab. Gradio runs this once, with `element`, `server` and `trigger` in scope.
// It keeps the edited texts and shows the server's review of them. It knows no option by name.

const VERSION = 1;
const STORAGE_KEY = `trl_ext.form.${VERSION}`;
const FILE_NAMES = { yaml: "config.yaml", bash: "train.sh", powershell: "train.ps1", verl: "verl.sh" };
const MOST_FILE_BYTES = 200_000;

const one = (selector, within = element) => within.querySelector(selector);
const all = (selector, within = element) => [...within.querySelectorAll(selector)];
const controlOf = (field) => one("[name]", field);
const make = (tag, text, className = "") => Object.assign(document.createElement(tag), { textContent: text, className });
const listInto = (list, texts) => list.replaceChildren(...texts.map((text) => make("li", text)));

const kept = { recipe: "summarize", drafts: {}, panel: "Data", format: "yaml", ...recall() };
const texts = () => (kept.drafts[kept.recipe] ??= {});
const draft = () => ({ format_version: VERSION, recipe: kept.recipe, texts: texts() });
window.trlExtDraft = draft;

let review = null;
let beforeLoading = null;
let edits = 0;
let isReviewing = false;

function recall() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

/** The browser stores this in a file, so a field that holds a token is left out. */
function remember() {
  const secret = new RegExp(one(".editor").dataset.secret, "i");
  const withoutSecrets = (_, value) => (typeof value === "string" && secret.test(value) ? undefined : value);
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(kept, withoutSecrets));
  } catch {
    // Storage is full or forbidden. The form still works until the page is closed.
  }
}

async function ask(action, text = "", about = draft()) {
  const answer = await server.ask({ action, text, draft: about }).catch(() => null);
  return answer ?? { failure: "The server does not answer. Start it again, and reload: your edits are kept." };
}

// Asking the server

/** One request at a time. Edits that come meanwhile are sent together, and only the latest answer is shown. */
async function edited() {
  edits += 1;
  remember();
  if (isReviewing) return;
  isReviewing = true;
  one(".editor").ariaBusy = "true";
  let sent, answer;
  do {
    sent = edits;
    answer = await ask("review");
  } while (sent !== edits);
  isReviewing = false;
  one(".editor").ariaBusy = "false";
  if (answer.failure) showMessages([answer.failure]);
  else show(answer.review);
}

/** Replace the form. With a title, say so and offer to undo it. Returns the reason if nothing changed. */
async function load(action, text, title, about = draft()) {
  const answer = await ask(action, text, about);
  if (answer.failure) return answer.failure;
  const focused = document.activeElement?.id;
  beforeLoading = structuredClone({ recipe: kept.recipe, drafts: kept.drafts });
  edits += 1;
  kept.recipe = answer.draft.recipe;
  kept.drafts[kept.recipe] = answer.draft.texts;
  one(".form-host").innerHTML = answer.form;
  one(".editor").classList.remove("loading");
  one(".loaded").hidden = !title;
  one(".loaded strong").textContent = title + (action === "verl" && answer.notes.length ? " Not carried over:" : "");
  listInto(one(".loaded ul"), answer.notes);
  show(answer.review);
  remember();
  if (focused) document.getElementById(focused)?.focus();
}

async function open(recipe) {
  const failure = await load("open", "", "", { ...draft(), recipe, texts: kept.drafts[recipe] ?? {} });
  if (failure) showMessages([failure]);
  return failure;
}

async function importText(action, title) {
  const failure = await load(action, one("#import-text").value, title);
  Object.assign(one("dialog .notice"), { textContent: failure ?? "", hidden: !failure });
  if (!failure) one("dialog").close();
}

// Showing

function show(latest) {
  review = latest;
  for (const field of all(".field")) showField(field);
  for (const panel of all(".panel")) one(".panel-note", panel).textContent = review.panel_notes[panel.ariaLabel] ?? "";
  showMessages(review.errors);
  listInto(one(".warnings"), review.warnings);
  one(".arithmetic").hidden = !review.arithmetic.length;
  one(".arithmetic dl").replaceChildren(...review.arithmetic.flatMap(([term, sum]) => [make("dt", term), make("dd", sum)]));
  showPanels();
  showExport();
}

function showField(field) {
  const { name } = field.dataset;
  const control = controlOf(field);
  const text = texts()[name] ?? review.texts[name] ?? "";
  const placeholder = review.placeholders[name] ?? "not set";
  if (control.type === "checkbox") {
    control.checked = text === "true";
    control.indeterminate = text === "";
  } else if (control.tagName === "SELECT") {
    if (control.options[0].text !== placeholder) control.options[0].text = placeholder;
    if (![...control.options].some((option) => option.value === text)) control.add(new Option(text, text));
    if (control.value !== text) control.value = text;
  } else {
    if (control.value !== text.replace(/\r\n?/g, "\n")) control.value = text;
    if (control.placeholder !== placeholder) control.placeholder = placeholder;
    const rows = Math.min(text.split("\n").length, 8);
    if (control.rows && control.rows !== rows) control.rows = rows;
  }
  const isFaulty = review.faulty.includes(name);
  field.classList.toggle("edited", review.edited.includes(name) || (isFaulty && name in texts()));
  field.classList.toggle("faulty", isFaulty);
  control.ariaInvalid = isFaulty ? "true" : null;
  for (const chip of all(".chips button", field)) chip.ariaPressed = String(text.split("\n").includes(chip.textContent));
}

function showPanels() {
  const query = one("#search").value.trim().toLowerCase();
  const matches = (field) => `${field.dataset.name} ${one(".help", field).textContent}`.toLowerCase().includes(query);
  const tabs = all("[data-panel]");
  if (!tabs.some((tab) => tab.dataset.panel === kept.panel)) kept.panel = tabs[0].dataset.panel;
  for (const field of all(".field")) {
    field.toggleAttribute("hidden", review.hidden.includes(field.dataset.name) || (query !== "" && !matches(field)));
  }
  all(".panel").forEach((panel, index) => {
    const isChosen = !query && panel.ariaLabel === kept.panel;
    const folded = one("details", panel);
    panel.toggleAttribute("hidden", query ? !one(".field:not([hidden])", panel) : !isChosen);
    folded.toggleAttribute("hidden", !one(".field:not([hidden])", folded));
    if (query || one(".faulty.edited", folded)) folded.open = true;
    tabs[index].ariaSelected = String(isChosen);
    tabs[index].classList.toggle("faulty", Boolean(one(".faulty:not([hidden])", panel)));
    one("span", tabs[index]).textContent = all(".edited", panel).length || "";
  });
  one(".editor").classList.toggle("searching", query !== "");
  one(".no-match").hidden = Boolean(one(".panel:not([hidden])"));
}

function showMessages(errors) {
  const messages = errors.map((text) => make("p", text, "notice error"));
  one(".messages").replaceChildren(...(errors.length ? messages : [make("p", "The config is valid.", "notice good")]));
  for (const start of all("[data-do=start]")) start.disabled = errors.length > 0;
}

function showExport() {
  const { text, notes } = review.exports[kept.format];
  for (const tab of all("[data-format]")) tab.ariaSelected = String(tab.dataset.format === kept.format);
  Object.assign(one(".export pre"), { textContent: text, hidden: !text });
  for (const button of all("[data-do=copy], [data-do=download]")) button.disabled = !text;
  listInto(one(".export .notes"), notes);
}

// Listening

function setText(field, text) {
  texts()[field.dataset.name] = text;
  delete texts()[field.dataset.rival];
  edited();
}

const actions = {
  reset(button) {
    delete texts()[button.closest(".field").dataset.name];
    edited();
  },
  item(button) {
    const field = button.closest(".field");
    const items = new Set(controlOf(field).value.split("\n").filter((item) => item && item !== "none"));
    if (!items.delete(button.textContent)) items.add(button.textContent);
    controlOf(field).value = [...items].join("\n");
    setText(field, controlOf(field).value);
  },
  async preview(button) {
    const pane = button.nextElementSibling;
    pane.replaceChildren(make("p", "Reading the data.", "notice busy"));
    const answer = await ask("preview");
    if (answer.failure) pane.replaceChildren(make("p", answer.failure, "notice error"));
    else pane.innerHTML = answer.html;
  },
  async copy(button) {
    try {
      await navigator.clipboard.writeText(review.exports[kept.format].text);
      button.textContent = "Copied";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    } catch {
      getSelection().selectAllChildren(one(".export pre")); // plain http has no clipboard, but Ctrl-C works
    }
  },
  download() {
    // Without a byte-order mark, Windows PowerShell reads a script in the local code page.
    const text = (kept.format === "powershell" ? "\ufeff" : "") + review.exports[kept.format].text.replace(/\n?$/, "\n");
    const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
    Object.assign(document.createElement("a"), { href, download: FILE_NAMES[kept.format] }).click();
    URL.revokeObjectURL(href);
  },
  undo() {
    kept.drafts = beforeLoading.drafts;
    open(beforeLoading.recipe);
  },
  dismiss: () => (one(".loaded").hidden = true),
  import: () => one("dialog").showModal(),
  close: () => one("dialog").close(),
  yaml: () => importText("yaml", "The YAML is loaded."),
  verl: () => importText("verl", "The verl command is converted."),
  start: () => trigger("submit"),
};

element.addEventListener("click", ({ target }) => {
  if (target.matches(".help")) target.classList.toggle("whole");
  const button = target.closest("button");
  if (!button || !review) return;
  const { do: action, panel, format } = button.dataset;
  if (action) return actions[action](button);
  if (panel) one("#search").value = "";
  Object.assign(kept, panel ? { panel } : { format });
  remember();
  showPanels();
  showExport();
});

element.addEventListener("input", ({ target }) => {
  if (target.id === "search") showPanels();
  else if (target.name) setText(target.closest(".field"), target.type === "checkbox" ? String(target.checked) : target.value);
});

element.addEventListener("keydown", (event) => {
  const isOneLine = event.target.matches(".field textarea:not([data-lines])");
  if (event.key === "Enter" && isOneLine && !event.isComposing) event.preventDefault();
});

element.addEventListener("change", async ({ target }) => {
  if (target.id === "recipe") open(target.value);
  if (target.id === "preset") {
    const failure = await load("preset", target.value, `Preset: ${target.selectedOptions[0].text}`);
    if (failure) showMessages([failure]);
  }
  if (target.type === "file" && target.files.length) readFile(target.files[0]).finally(() => (target.value = ""));
});

/** The browser reads the file, so that the server needs no uploads. */
async function readFile(file) {
  if (file.size > MOST_FILE_BYTES) {
    Object.assign(one("dialog .notice"), { textContent: `${file.name} is too large to be a config.`, hidden: false });
    return;
  }
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { 0xff: "utf-16le", 0xfe: "utf-16be" }[bytes[0]] ?? "utf-8";
  try {
    one("#import-text").value = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    Object.assign(one("dialog .notice"), { textContent: `${file.name} is not UTF-8. Save it as that.`, hidden: false });
    return;
  }
  await (/\.ya?ml$/i.test(file.name) ? actions.yaml() : actions.verl());
}

open(kept.recipe).then((failure) => failure && open("summarize"));
