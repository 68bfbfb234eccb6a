// The Rewards tab. A result is shown only while the settings and texts that produced it are the present ones.

const PROBES_KEY = "trl_ext.rewards.1";
const WAITING = {
  score: "Scoring. The tokenizer and a reward's model are loaded the first time.",
  check: "Checking. It loads the model, which can take a minute.",
};

const boxes = all(".rewards textarea");
const probes = recall(sessionStorage, PROBES_KEY) ?? { texts: [], results: {} };
const inputsOf = (probe) => (probe === "score" ? boxes.map((box) => box.value) : []);

function showResults() {
  for (const button of all("[data-probe]")) {
    const { probe } = button.dataset;
    const result = probes.results[probe];
    const isCurrent = result?.stamp === stamp && JSON.stringify(result?.texts) === JSON.stringify(inputsOf(probe));
    let html = "";
    if (button.disabled) html = make("p", WAITING[probe], "notice busy").outerHTML;
    else if (isCurrent) html = result.html ?? make("p", result.failure, "notice error").outerHTML;
    else if (result) html = make("p", "There is no result for the present settings.", "notice").outerHTML;
    setHtml(one(`#${probe}`), html);
  }
}

function keepProbes() {
  showResults();
  sessionStorage[PROBES_KEY] = JSON.stringify({ ...probes, texts: inputsOf("score") });
}

one(".rewards").addEventListener("click", async ({ target }) => {
  const { probe } = target.dataset;
  if (!probe) return;
  const texts = inputsOf(probe);
  target.disabled = true;
  showResults();
  probes.results[probe] = { stamp, texts, ...(await ask(probe, { draft: draft(), texts })) };
  target.disabled = false;
  keepProbes();
});

one(".rewards").addEventListener("input", keepProbes);
addEventListener("settings", showResults);
boxes.forEach((box, index) => (box.value = probes.texts[index] ?? ""));
