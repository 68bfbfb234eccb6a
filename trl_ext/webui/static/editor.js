// The Configure tab. It keeps the edited texts and shows the server's review of them. It knows no option by name.

const VERSION = 1;
const STORAGE_KEY = `trl_ext.form.${VERSION}`;
const FILE_NAMES = { yaml: "config.yaml", bash: "train.sh", powershell: "train.ps1", verl: "verl.sh" };
const MOST_FILE_BYTES = 200_000;
const MOST_UNDOS = 30;
const MILLISECONDS_OF_REST = 250;
const UNREVIEWED = { errors: [], faults: {}, warnings: [], arithmetic: [], panel_notes: {}, exports: {}, waiting: {} };

const editor = one(".editor");
const controlOf = (field) => one("[name]", field);
const listInto = (list, texts) => list.replaceChildren(...texts.map((text) => make("li", text)));

// All tabs share the drafts. Each has its own recipe, panel and undos, and a new one starts with the latest.
const storedDrafts = () => recall(localStorage, STORAGE_KEY)?.drafts ?? {};
const kept = {
  ...{ recipe: "summarize", undos: [], panel: "Data", format: "yaml" },
  ...(recall(sessionStorage, STORAGE_KEY) ?? recall(localStorage, STORAGE_KEY)),
  drafts: storedDrafts(),
};
let lastStored = storedDrafts();
const texts = () => (kept.drafts[kept.recipe] ??= {});
const draft = () => ({ format_version: VERSION, recipe: kept.recipe, texts: texts() });

/** The server's name for the present settings, and null until it has seen them. Each answer has that of its own. */
let stamp = null;
let review = null;
let rehearsal = null;
/** The recipe whose fields have come from the trainers themselves. */
let opened = null;
let isStarting = false;

/** Make in `edits` the changes that lead from `before` to `after`, except in fields that have been edited since. */
function carryOver(edits, before = {}, after = {}) {
  for (const name of Object.keys({ ...before, ...after })) {
    if (edits[name] !== before[name]) continue;
    if (name in after) edits[name] = after[name];
    else delete edits[name];
  }
}

function takeEditsOfOtherTabs() {
  const latest = storedDrafts();
  for (const recipe of Object.keys(latest)) carryOver((kept.drafts[recipe] ??= {}), lastStored[recipe], latest[recipe]);
  lastStored = latest;
}

/** Only JSON has keys. In a prompt, "token:" is a word. */
function holdsSecret(name, text) {
  const { secretInJson, loginInUrl, jsonFields } = editor.dataset;
  const patterns = jsonFields.split(" ").includes(name) ? [loginInUrl, secretInJson] : [loginInUrl];
  return typeof text === "string" && patterns.some((pattern) => new RegExp(pattern, "im").test(text));
}

/** The browser stores this in a file, so a field that holds a token is left out. */
function remember() {
  takeEditsOfOtherTabs();
  const json = JSON.stringify(kept, (name, value) => (holdsSecret(name, value) ? undefined : value));
  try {
    for (const storage of [localStorage, sessionStorage]) storage.setItem(STORAGE_KEY, json);
  } catch {
    // Storage is full. The form still works until the page is closed.
  }
  lastStored = storedDrafts();
}

// Asking the server

function setStamp(latest) {
  stamp = latest;
  editor.ariaBusy = String(!stamp);
  announce("settings");
}

function edited() {
  remember();
  setStamp(null);
  askForReview();
}

const askForReview = latestOnly(async (isStale) => {
  const { recipe } = kept;
  const answer = await ask(opened === recipe ? "review" : "open", { draft: draft() });
  if (isStale() || recipe !== kept.recipe) return;
  if (answer.failure) return showFailure(answer.failure);
  opened = recipe;
  review = answer.review;
  setStamp(answer.stamp);
  if (answer.form) showForm(answer.form);
  else show();
  askForRehearsal();
});

/** The server builds the trainer, which takes a moment. */
const askForRehearsal = latestOnly(async (isStale) => {
  await pause(MILLISECONDS_OF_REST);
  if (isStale() || !stamp || review.errors.length || rehearsal?.stamp === stamp) return;
  const answer = await ask("rehearse", { draft: draft() });
  rehearsal = answer.failure ? { ...UNREVIEWED, stamp: answer.stamp, unchecked: answer.failure } : answer;
  show();
});

/** A file that the form names may have changed, or the server may be a new one. */
const askForStamp = latestOnly(async () => {
  const before = stamp;
  const answer = await ask("stamp", { draft: draft() });
  if (answer.stamp && stamp === before && stamp !== answer.stamp && (stamp || review?.has_failed)) edited();
});

/** The server draws a stored outline at once, even while it is still importing the trainers. */
async function openRecipe(recipe) {
  kept.recipe = recipe;
  setStamp(null);
  const answer = opened === recipe ? {} : await ask("outline", { draft: draft() });
  if (recipe !== kept.recipe) return;
  if (answer.form) {
    opened = null;
    review = { ...UNREVIEWED, ...answer.review, edited: Object.keys(texts()) };
    showForm(answer.form);
  } else if (!review && !answer.failure && recipe !== "summarize") {
    return openRecipe("summarize"); // another release had that recipe
  }
  edited();
}

/** Replace a recipe's edits, and offer to undo it. Returns the reason if nothing changed. */
async function load(action, text, title) {
  const answer = await ask(action, { text, draft: draft() });
  if (answer.failure) return answer.failure;
  const { recipe, texts: loaded } = answer.draft;
  const heading = title + (action === "verl" && answer.notes.length ? " Not carried over:" : "");
  const undo = { heading, notes: answer.notes, from: kept.recipe, recipe, texts: kept.drafts[recipe] ?? {}, loaded };
  kept.undos = [...kept.undos, undo].slice(-MOST_UNDOS);
  kept.drafts[recipe] = { ...loaded };
  await openRecipe(recipe);
}

async function importText(action, title) {
  const failure = await load(action, one("#import-text").value, title);
  Object.assign(one("dialog .notice"), { textContent: failure ?? "", hidden: !failure });
  if (!failure) one(".editor dialog").close();
}

// Showing

const isRehearsed = () => stamp !== null && rehearsal?.stamp === stamp;
const findings = () => (isRehearsed() && !review.errors.length ? rehearsal : review);

function showForm(html) {
  const query = one("#search")?.value ?? "";
  setHtml(one(".form-host"), html, () => {
    one("#search").value = query;
    show();
  });
}

function show() {
  editor.classList.remove("loading");
  for (const field of all(".field")) showField(field);
  for (const panel of all(".panel")) one(".panel-note", panel).textContent = review.panel_notes[panel.ariaLabel] ?? "";
  showMessages(findings().errors);
  const withheld = Object.keys(texts()).filter((name) => holdsSecret(name, texts()[name]));
  listInto(one(".warnings"), [...review.warnings, ...withheld.map((name) => `${name} seems to hold a token or a password, so a reload will not keep it.`)]);
  one(".arithmetic").hidden = !review.arithmetic.length;
  one(".arithmetic dl").replaceChildren(...review.arithmetic.flatMap(([term, sum]) => [make("dt", term), make("dd", sum)]));
  showUndo();
  showPanels();
  showExport();
}

/** What was said of earlier settings goes too. */
function showFailure(failure) {
  if (!review) return showMessages([failure]);
  review = { ...review, ...UNREVIEWED, errors: [failure], has_failed: true };
  show();
}

function showUndo() {
  const undo = kept.undos.at(-1);
  one(".loaded").hidden = !undo;
  one(".loaded strong").textContent = undo?.heading;
  listInto(one(".loaded ul"), undo?.notes ?? []);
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
    if (![...control.options].some((option) => option.value === text)) {
      control.add(Object.assign(new Option(control.columns ? `${text} (not in the file)` : text, text), { hidden: true }));
    }
    if (control.value !== text) control.value = text;
  } else {
    if (control.value !== text.replace(/\r\n?/g, "\n")) control.value = text;
    if (control.placeholder !== placeholder) control.placeholder = placeholder;
    const rows = Math.min(text.split("\n").length, 8);
    if (control.rows && control.rows !== rows) control.rows = rows;
  }
  const isFaulty = name in findings().faults;
  one(":scope > .fault", field).textContent = findings().faults[name] ?? "";
  field.classList.toggle("edited", review.edited.includes(name) || (isFaulty && name in texts()));
  field.classList.toggle("faulty", isFaulty);
  control.ariaInvalid = isFaulty ? "true" : null;
  for (const chip of all(".chips button", field)) chip.ariaPressed = String(text.split("\n").includes(chip.textContent));
}

function showPanels() {
  const query = one("#search").value.trim().toLowerCase();
  const waiting = Object.entries(review.waiting).filter(([name]) => query && name.includes(query));
  const switches = waiting.flatMap(([, { options }]) => options);
  const matches = (field) => switches.includes(field.dataset.name) || `${field.dataset.name} ${one(".help", field).textContent}`.toLowerCase().includes(query);
  const byNeed = Map.groupBy(waiting, ([, { needs }]) => needs);
  listInto(one(".waiting"), [...byNeed].map(([needs, group]) => `${group.map(([name]) => name).join(", ")}: hidden, having no effect without ${needs}.`));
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
    if (query || one(".faulty", folded)) folded.open = true;
    tabs[index].ariaSelected = String(isChosen);
    tabs[index].classList.toggle("faulty", Boolean(one(".faulty:not([hidden])", panel)));
    one("span", tabs[index]).textContent = all(".edited", panel).length || "";
  });
  editor.classList.toggle("searching", query !== "");
  one(".no-match").hidden = Boolean(one(".panel:not([hidden])")) || waiting.length > 0;
}

function showMessages(errors) {
  const [text, tone] = isRehearsed() ? ["The config is valid.", "good"] : [opened ? "Checking." : isStarting ? "The run starts once the checks are loaded." : "Loading the checks.", "busy"];
  const messages = errors.map((error) => make("p", error, "notice error"));
  one(".messages").replaceChildren(...(errors.length ? messages : [make("p", text, `notice ${tone}`)]));
  one(".unchecked").textContent = isRehearsed() && !errors.length ? rehearsal.unchecked : "";
  for (const start of all("[data-do=start]")) start.disabled = errors.length > 0 || isStarting;
}

function showExport() {
  const lacking = review.errors.length ? "Mend the config first." : "It shows once the checks are loaded. You can fill the form in meanwhile.";
  const { text, notes } = review.exports[kept.format] ?? { text: "", notes: [lacking] };
  for (const tab of all("[data-format]")) tab.ariaSelected = String(tab.dataset.format === kept.format);
  setHtml(one(".export pre"), make("p", text).innerHTML);
  for (const button of all("[data-do=copy], [data-do=download]")) button.disabled = !text;
  listInto(one(".export .notes"), notes);
}

// Listening

function setText(field, text) {
  for (const name of [field.dataset.name, field.dataset.rival]) delete texts()[name];
  texts()[field.dataset.name] = text; // the latest edit comes last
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
    const undo = kept.undos.pop();
    const edits = (kept.drafts[undo.recipe] ??= {});
    carryOver(edits, undo.loaded ?? { ...edits }, undo.texts);
    openRecipe(undo.from);
  },
  dismiss() {
    kept.undos = [];
    remember();
    showUndo();
  },
  import: () => one(".editor dialog").showModal(),
  close: () => one(".editor dialog").close(),
  yaml: () => importText("yaml", "The YAML is loaded."),
  verl: () => importText("verl", "The verl command is converted."),
  /** It need not wait for a review, since the server checks the draft before it starts a run. */
  async start(button) {
    isStarting = true;
    showMessages([]);
    const answer = await ask("start", { draft: draft() });
    isStarting = false;
    showMessages(answer.failure ? [`Not started. ${answer.failure}`] : findings().errors);
    if (!answer.failure) setView({ tab: "run", run: answer.run, page: [] });
    button.disabled = findings().errors.length > 0;
  },
};

editor.addEventListener("click", ({ target }) => {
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

editor.addEventListener("input", ({ target }) => {
  if (target.id === "search") showPanels();
  else if (target.name) setText(target.closest(".field"), target.type === "checkbox" ? String(target.checked) : target.value);
});

editor.addEventListener("keydown", (event) => {
  const isOneLine = event.target.matches(".field textarea:not([data-lines])");
  if (event.key === "Enter" && isOneLine && !event.isComposing) event.preventDefault();
});

editor.addEventListener("change", async ({ target }) => {
  if (target.id === "recipe") {
    one("#search").value = "";
    openRecipe(target.value);
  }
  if (target.id === "preset") {
    const [{ value, text }] = target.selectedOptions;
    target.value = "";
    const failure = await load("preset", value, `Preset: ${text}`);
    if (failure) showMessages([failure]);
  }
  if (target.matches("dialog input") && target.files.length) readFile(target.files[0]).finally(() => (target.value = ""));
});

/** The browser reads the file, so that a page without uploads can import too. */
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

addEventListener("storage", () => {
  const before = JSON.stringify(texts());
  takeEditsOfOtherTabs();
  if (JSON.stringify(texts()) === before) return;
  setStamp(null);
  askForReview();
});

addEventListener("beat", askForStamp);
openRecipe(kept.recipe);
