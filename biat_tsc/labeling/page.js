// Names are inserted only as text nodes. The page advances only once the server has saved the annotation.

const getElement = (id) => document.getElementById(id);
const formatPercent = (value) => `${value.toFixed(1)}%`;
const formatCount = (value) => value.toLocaleString("en");
const normalizeName = (name) => name.normalize("NFKC").toLowerCase().replace(/[\p{P}\p{Z}]/gu, "") || name;
const getImageUrl = (index) => `image/${index}${location.search}`;

// This tab's undo history and audit switch survive a reload.
const tab = JSON.parse(sessionStorage.getItem(location.search)) ?? { history: [], audit: false };
let state, isBusy = false, isReplacing = false;

async function postJson(action, fields = {}) {
  const response = await fetch(action + location.search, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ audit: tab.audit, ...fields }),
  }).catch(() => {
    throw new Error("The server is unreachable. Earlier annotations are saved: run `biat-tsc label` again.");
  });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

function showMessage(text, hasFailed = false) {
  getElement("message").textContent = text;
  getElement("message").classList.toggle("failed", hasFailed);
}

// Input is ignored until the next image is displayed, so that no unseen image is annotated.
async function sendAction(action, fields, onSuccess = () => {}) {
  if (isBusy) return;
  document.body.ariaBusy = isBusy = true;
  try {
    state = await postJson(action, fields);
    isReplacing = false;
    onSuccess();
    sessionStorage.setItem(location.search, JSON.stringify(tab));
    await renderPage();
  } catch (error) {
    isReplacing = error.status === 409;
    showMessage(`Not saved. ${error.message}`, true);
  } finally {
    document.body.ariaBusy = isBusy = false;
  }
}

function annotateImage(label) {
  const { row } = state.question;
  sendAction("answer", { row, label, replacing: isReplacing }, () => {
    tab.history.push({ row, label: state.label, replaced: state.replaced });
    showMessage(`Saved: ${state.label === state.none ? "none of these" : state.label}`);
  });
}

function skipImage() {
  const { row } = state.question;
  sendAction("skip", { row }, () => {
    tab.history.push({ row });
    showMessage("Skipped.");
  });
}

function undoAction() {
  sendAction("undo", tab.history.at(-1), () => showMessage(`Undone: ${tab.history.pop().label ?? "the skip"}`));
}

async function renderPage() {
  const { question: query } = state, image = getElement("image");
  if (query) {
    image.src = getImageUrl(query.row);
    await image.decode().catch(() => showMessage("This image has changed since the run, or cannot be read: skip it.", true));
  } else {
    showMessage("No images are left to annotate in this mode.");
  }
  for (const index of state.then) new Image().src = getImageUrl(index);
  image.hidden = getElement("question").hidden = !query;
  getElement("path").textContent = getElement("path").title = query?.path ?? "";
  getElement("undo").disabled = !tab.history.length;
  getElement("search").value = "";
  document.activeElement.blur();
  renderChoices();
  renderStatistics();
}

function createChoice(key, text, label) {
  const button = document.createElement("button"), keyHint = document.createElement("kbd");
  keyHint.textContent = key;
  button.append(keyHint, text);
  button.onclick = () => annotateImage(label);
  return button;
}

function renderChoices() {
  const typed = getElement("search").value.trim(), normalized = normalizeName(typed);
  // Classes such as A and A- have one normalized spelling, so an exact match ranks first.
  const spellings = [(x) => x, (x) => x.toLowerCase(), normalizeName];
  const rank = (name) => {
    const index = spellings.findIndex((spell) => spell(name) === spell(typed));
    return index < 0 ? normalizeName(name).indexOf(normalized) : index - spellings.length;
  };
  const names = typed
    ? state.classes.filter((name) => normalizeName(name).includes(normalized)).sort((a, b) => rank(a) - rank(b))
    : (state.question?.likeliest ?? []);
  const key = (n) => (typed ? (n ? "" : "↵") : n + 1);
  getElement("choices").replaceChildren(...names.slice(0, 9).map((x, n) => createChoice(key(n), x, x)));
  if (typed && !names.some((name) => normalizeName(name) === normalized)) offerNewClass(typed);
}

// Enter never creates a class, so that a typo cannot.
function offerNewClass(typed) {
  const button = createChoice("+", `New class “${typed}”`, typed);
  button.className = "new";
  getElement("choices").append(button);
  postJson("nearest", { label: typed }).then(({ name }) => button.lastChild.appendData(` (nearest: ${name})`), () => {});
}

function renderStatistics() {
  const { audit, audited, estimates, audit_sizes: [minSize, defaultSize] } = state;
  const precision = `${+(100 * state.precision).toFixed(2)}%`;
  const texts = {
    accuracy: formatPercent(audit?.accuracy ?? estimates.at(-1)),
    measure: audit ? "of all labels, with annotations applied" : "estimated accuracy",
    estimate: audit
      ? `Between ${audit.interval.map(formatPercent).join(" and ")}, with 90% confidence. `
        + `The model alone was right on ${formatCount(audit.correct)} of ${formatCount(audit.labeled)} audited images (${formatPercent(audit.sample_accuracy)}).`
      : `${estimates.length > 1 ? `${estimates.slice(-5).map(formatPercent).join(" → ")}. ` : ""}`
        + `Next update in ${state.due} ${state.due > 1 ? "annotations" : "annotation"}.`,
    counts: `${formatCount(state.answers)} of ${formatCount(state.images)} images annotated; `
      + `${formatCount(state.accepted)} accepted, for a precision of ${precision}.`,
    caveat: audit
      ? `The accuracy and the acceptance threshold are tested on ${formatCount(audit.images)} random annotations${audit.images < defaultSize ? `; ${defaultSize} are advised` : ""}.`
      : "The accuracy and the acceptance threshold are both estimates. An audit tests them"
        + (tab.audit ? `, from ${minSize} random annotations on: ${audited} so far.` : "."),
  };
  for (const [id, text] of Object.entries(texts)) getElement(id).textContent = text;
}

async function finishSession() {
  try {
    await postJson("finish");
    for (const id of ["question", "controls", "finish"]) getElement(id).hidden = true;
    showMessage("Finished. The terminal shows the update; this tab can be closed.");
  } catch (error) {
    showMessage(error.message, true);
  }
}

function handleKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat || event.isComposing) return;
  const search = getElement("search"), choices = getElement("choices").querySelectorAll(":not(.new, kbd)");
  if (event.target === search) {
    if (event.key === "Enter" && search.value.trim()) choices[0]?.click();
    if (event.key === "Escape") search.blur();
    return;
  }
  const key = event.key.toLowerCase();
  const control = getElement({ 0: "none", s: "skip", u: "undo", "/": "search" }[key]) ?? choices[key - 1];
  if (!control?.checkVisibility()) return;
  event.preventDefault();
  if (control === search) search.focus();
  else control.click();
}

getElement("none").onclick = () => annotateImage(state.none);
getElement("skip").onclick = skipImage;
getElement("undo").onclick = undoAction;
getElement("finish").onclick = finishSession;
getElement("search").oninput = renderChoices;
getElement("audit").checked = tab.audit;
getElement("audit").onclick = (event) => {
  if (isBusy) return event.preventDefault();
  tab.audit = event.target.checked;
  sendAction("next");
};
document.onkeydown = handleKey;
sendAction("next");
