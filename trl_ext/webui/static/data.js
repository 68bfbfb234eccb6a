// The user's data under Configure: uploading a file, its first rows, and pickers for its columns.

const mostMegabytes = Number(editor.dataset.mostMegabytes);

/** A file's rows follow the form by themselves. Other data may have to be downloaded, and waits for the button. */
const followData = latestOnly(async (isStale) => {
  await pause(MILLISECONDS_OF_REST);
  if (isStale() || !stamp || !one(".preview div") || one(".preview div").stamp === stamp) return;
  showRows(review.has_file ? await ask("preview", { draft: draft() }) : { stamp });
});

function showRows(answer) {
  if (answer.stamp !== stamp) return;
  const pane = Object.assign(one(".preview div"), { stamp });
  setHtml(pane, answer.html ?? (answer.failure ? make("p", answer.failure, "notice error").outerHTML : ""));
  for (const control of all(".field [name$=_column]")) offerColumns(control, answer.columns);
  show();
}

/** Swap the text box for a list of `columns`, or back if there are none. */
function offerColumns(control, columns) {
  if (JSON.stringify(control.columns) === JSON.stringify(columns)) return;
  const box = control.box ?? control;
  if (!columns) return control.replaceWith(box);
  const picker = Object.assign(make("select", ""), { id: box.id, name: box.name, box, columns });
  picker.setAttribute("aria-describedby", box.getAttribute("aria-describedby"));
  picker.append(new Option("", ""), ...columns.map((column) => new Option(column, column)));
  picker.options[0].hidden = !("optional" in box.dataset);
  control.replaceWith(picker);
}

actions.preview = async (button) => {
  setHtml(button.nextElementSibling, make("p", "Reading the data.", "notice busy").outerHTML);
  showRows(await ask("preview", { draft: draft() }));
};

actions.upload = (button) => {
  const [{ name }, edits, input] = [button.closest(".field").dataset, texts(), one("#upload")];
  const tell = (text, tone) => one(`[data-name=${name}] .upload-note`)?.replaceChildren(...(text ? [make("span", text, tone)] : []));
  input.value = "";
  input.onchange = async () => {
    const [file] = input.files;
    if (file.size > mostMegabytes * 1e6) {
      return tell(`${file.name} is over ${mostMegabytes} MB. Copy it to the server, and type its path.`, "fault");
    }
    tell(`Sending ${file.name}.`, "quiet");
    const answer = await post(`upload?name=${encodeURIComponent(file.name)}`, file);
    tell(answer.failure, "fault");
    if (answer.failure) return;
    edits[name] = answer.path;
    edited();
  };
  input.click();
};

/** Pickers above the preview's columns write the lines of one field. Its other lines may be about another file. */
editor.addEventListener("change", ({ target }) => {
  if (!target.dataset.into) return;
  const field = one(`[data-name=${target.dataset.into}]`);
  const isReplaced = (line) => [...target.options].some(({ value }) => value === line) || line.split("=")[0] === target.value.split("=")[0];
  const others = (texts()[target.dataset.into] ?? "").split("\n").filter((line) => !isReplaced(line));
  setText(field, [...others, target.value].filter(Boolean).join("\n"));
});

addEventListener("settings", followData);
