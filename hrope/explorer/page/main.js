// What the user has chosen, and the requests that follow from it.

import { toSvg } from "./figure.js";
import { readLink, writeLink } from "./link.js";
import { Panel, element } from "./panel.js";

const byId = (id) => document.getElementById(id);
const clearError = () => (byId("error").textContent = "");
const PASTED = "pasted";

let runs = [], panels = [];
const openings = []; // for each run that has been chosen, how its held-out documents begin
let shown = null; // the request that the panels answer: source, control, edits and head
let query = 0, isHeld = false, pinned = null, pointed = null; // the last two are keys: one clicked, one pointed at
let latest = 0, isPointing = false, pointingFault = null, linkTimer;

async function ask(name, request) {
  const options = request && { method: "POST", body: JSON.stringify(request) };
  // The page's URL has the access token. A cookie would also be sent to the servers on all other local ports.
  const response = await fetch(`api/${name}${location.search}`, options).catch(() => {
    throw new Error("The server does not answer. Start hrope-explore again, and open the URL that it prints.");
  });
  const answer = await response.json().catch(() => ({ error: "The server failed. Its terminal says why." }));
  if (answer.error) throw new Error(answer.error);
  return answer;
}

// Shows that the page is busy. Of several tasks at once, only the last may change the page.
async function work(task) {
  const number = ++latest, isLatest = () => number === latest;
  document.body.classList.add("working");
  byId("status").textContent = "Running the model…";
  clearError();
  let note;
  try {
    note = await task(isLatest);
  } catch (error) {
    if (isLatest()) byId("error").textContent = error.message;
  }
  if (isLatest()) {
    if (shown) showChoices(shown);
    document.body.classList.remove("working");
    byId("status").textContent = note || (shown?.edits.length ? `${shown.edits.length} edit(s)` : "");
  }
}

function offer(id, options, chosen) {
  byId(id).replaceChildren(...options.map(([value, textContent]) => element("option", { value, textContent })));
  byId(id).value = chosen;
}

// Sets the menus, also after a refusal, so that they name the runs that the panels show.
function showChoices({ source, control }) {
  byId("run").value = source.run;
  if (byId("control").dataset.run !== `${source.run}`) {
    byId("control").dataset.run = source.run;
    offer("control", [...runs[source.run].controls.map(({ run, label }) => [run, label]), ["", "none"]]);
    offer("document", [[PASTED, "Paste your own…"], ...openings[source.run].entries()]);
  }
  byId("control").value = control ?? "";
  byId("document").value = byId("pasting").hidden ? source.document : PASTED;
}

async function listDocuments(run) {
  return (openings[run] ??= (await ask("documents", { source: { run } })).documents);
}

const focus = () => ({ query, isHeld, key: pinned, showsChange: byId("changes").checked });
const saveLink = () => shown && history.replaceState(null, "", writeLink(runs, shown, focus()));

// If the request fails, the page keeps what it showed. Without a `query`, an early token is chosen, or a task's first wrong answer.
async function load(request, isLatest, wanted = focus()) {
  const view = await ask("view", request), answer = view.answers[Math.max(0, view.models[0].isRight.indexOf(false))];
  const token = wanted.query ?? answer ?? Math.min(80, view.tokens.length - 1);
  const rows = await ask("point", { ...request, token });
  if (!isLatest()) return;
  const { source } = request, isSameText = source === shown?.source, scrolled = panels[0]?.find(".text").scrollTop;
  const focused = panels.findIndex((panel) => panel.root.contains(document.activeElement));
  const focusedHead = document.activeElement.dataset.head;
  [shown, query, isHeld, pinned, pointed] = [request, token, wanted.isHeld ?? false, wanted.key ?? null, null];
  byId("changes").checked = wanted.showsChange ?? true;
  byId("pasting").hidden = source.text === undefined;
  const heldOut = view.answers.length ? `Test set, ${openings[source.run][source.document]}` : `Held-out text ${source.document}`;
  const which = source.text === undefined ? heldOut : "Your text";
  byId("about").textContent = `${which}: ${view.isCut ? "its first " : ""}${view.tokens.length} tokens` +
    `${view.layout ? `, with the boundaries of the layout ${view.layout}` : ""}.${view.tokens.includes("") ? " A dot is a token that holds part of the next character." : ""}`;
  panels = view.models.map((model) => new Panel(view, model, runs[model.run]));
  byId("models").replaceChildren(...panels.map((panel) => panel.root));
  redraw(rows.models);
  for (const panel of panels) {
    const text = panel.find(".text");
    text.scrollTop = isSameText ? scrolled : panel.tokens[token].offsetTop - text.offsetTop - 0.7 * text.clientHeight;
  }
  panels[focused]?.find(focusedHead ? `[data-head="${focusedHead}"]` : ".query").focus({ preventScroll: true });
}

function redraw(rows) {
  panels.forEach((panel, index) => {
    panel.show(shown.head, shown.edits, byId("changes").checked);
    panel.shade(query, rows[index], rows);
  });
  describe();
  saveLink();
}

function describe() {
  const { labels } = panels[0].view;
  panels.forEach((panel) => panel.describePair(isHeld ? (pinned ?? pointed) : null, panels));
  byId("undo").disabled = byId("changes").disabled = !shown.edits.length;
  byId("all").disabled = !shown.head;
  byId("save").disabled = false;
  byId("edit").disabled = !isHeld || !query;
  byId("edit").textContent = `${isHeld && labels[query] !== labels[query - 1] ? "Merge" : "Split"} before the held token`;
  clearTimeout(linkTimer);
  linkTimer = setTimeout(saveLink, 300); // browsers refuse a URL that changes as fast as the pointer moves
}

// One request at a time. When it is back, the next is for wherever the pointer has got to.
async function point(token) {
  query = token;
  if (isPointing) return;
  isPointing = true;
  try {
    while (panels.length && panels[0].query !== query) {
      const [asked, current] = [query, panels], rows = await ask("point", { ...shown, token: asked });
      if (current !== panels) break;
      panels.forEach((panel, index) => panel.shade(asked, rows.models[index], rows.models));
      describe();
      if (byId("error").textContent === pointingFault) clearError();
    }
  } catch (error) {
    byId("error").textContent = pointingFault = error.message;
  }
  isPointing = false;
}

const isWorking = () => document.body.classList.contains("working");
const change = (changes, wanted) => isWorking() || work((isLatest) => load({ ...shown, ...changes }, isLatest, wanted));
const edit = (at) => at > 0 && change({ edits: [...shown.edits, at] }, isHeld && query >= at ? focus() : { ...focus(), query: at, key: null });
const undo = () => shown.edits.length && change({ edits: shown.edits.slice(0, -1) });
const chosenControl = () => (byId("control").value ? Number(byId("control").value) : null);

function chosenText(run) {
  const isPasted = byId("document").value === PASTED;
  if (isPasted) return { run, text: byId("pasted").value, layout: byId("layout").value || null };
  return { run, document: Number(byId("document").value) };
}

const openText = (isLatest) => openModels(chosenText(shown?.source.run ?? Number(byId("run").value)), chosenControl(), isLatest, false);

// The token of the text `to` that begins where token `at` of `from` does, after the same words. Null if there is none.
function counterpart(at, from, to) {
  if (from.slice(0, at + 1).every((piece, index) => piece === to[index])) return at;
  const before = from.slice(0, at).join("");
  let length = 0;
  const found = to.findIndex((piece) => (length += piece.length) - piece.length === before.length);
  return found >= 0 && to.slice(0, found).join("") === before ? found : null;
}

// Keeps the head if the models have it. With `keepsEdits`, the edits and the chosen tokens stay where the text allows.
async function openModels(source, control, isLatest, keepsEdits) {
  const has = (run) => run === null || shown.head.every((number, index) => number < runs[run].shape[index]);
  const request = { source, control, edits: [], head: shown?.head && has(source.run) && has(control) ? shown.head : null };
  if (!shown || !keepsEdits) return load(request, isLatest, {});
  const old = panels[0].view, count = shown.edits.length, view = await ask("view", request);
  const moved = (at) => (at === null ? null : counterpart(at, old.tokens, view.tokens));
  // An edit merges or splits by what it finds, so it must find the same.
  const edits = shown.edits.filter((at) => moved(at) && old.paragraphs.includes(at) === view.paragraphs.includes(moved(at))).map(moved);
  await load({ ...request, edits }, isLatest, moved(query) === null ? {} : { ...focus(), query: moved(query), key: moved(pinned) });
  return edits.length < count && `${count - edits.length} of ${count} edit(s) have no place in this run's text.`;
}

async function openRun(isLatest) {
  const run = Number(byId("run").value), control = runs[run].controls[0]?.run ?? null;
  const { length } = await listDocuments(run), source = shown ? { ...shown.source, run } : { run, document: 0 };
  if (source.document >= length) source.document = 0;
  if (!shown) showChoices({ source, control });
  return openModels(source, control, isLatest, true);
}

async function openLink(isLatest) {
  [shown, panels, byId("about").textContent, byId("run").value] = [null, [], "", ""];
  byId("models").replaceChildren();
  byId("bar").querySelectorAll("button, input").forEach((control) => (control.disabled = true));
  [byId("control").dataset.run, byId("pasting").hidden] = ["", true];
  ["control", "document"].forEach((id) => offer(id, []));
  if (location.hash.length < 2) {
    byId("run").value = Math.max(0, runs.findIndex((run) => run.controls[0]?.isControl));
    return openRun(isLatest);
  }
  try {
    const [request, wanted] = readLink(runs, location.hash);
    await listDocuments(request.source.run);
    [byId("pasted").value, byId("layout").value] = [request.source.text ?? "", request.source.layout ?? ""];
    await load(request, isLatest, wanted);
  } catch (error) {
    throw new Error(`This link cannot be opened. ${error.message} To start afresh, choose a run.`);
  }
}

function saveFigure() {
  const scrolled = panels[0].find(".text").scrollTop;
  byId("view").classList.add("saving");
  const href = URL.createObjectURL(new Blob([toSvg(byId("view"))], { type: "image/svg+xml" }));
  byId("view").classList.remove("saving");
  panels.forEach((panel) => (panel.find(".text").scrollTop = scrolled));
  element("a", { href, download: "attention.svg" }).click();
}

function onToken(event) {
  if (event.target.dataset.token === undefined || isWorking()) return;
  pointed = Number(event.target.dataset.token);
  if (isHeld) describe();
  else point(pointed);
}

// While a token is held, a click on an earlier one pins that as the key. A second click on either lets go of it.
function hold(token) {
  if (isHeld && token < query) {
    pinned = token === pinned ? null : token;
  } else {
    [isHeld, pinned] = [!(isHeld && token === query), null];
    point(token);
  }
  pointed = token;
  describe();
  saveLink();
}

byId("models").addEventListener("pointermove", (event) => event.target.dataset.token !== `${pointed}` && onToken(event));
byId("models").addEventListener("pointerleave", () => {
  pointed = null; // the URL holds only a pinned key, so no other outlasts the pointer
  if (shown) describe();
});
byId("models").addEventListener("focusin", onToken);
byId("models").addEventListener("click", (event) => {
  const { token, at, head } = event.target.dataset;
  if (token && !isWorking()) hold(Number(token));
  if (at) edit(Number(at));
  if (head) change({ head: head === `${shown.head}` ? null : head.split(",").map(Number) });
});
byId("models").addEventListener("keydown", (event) => {
  const panel = panels.find((each) => each.root.contains(event.target)), at = Number(event.target.dataset.token);
  if (Number.isNaN(at) || event.ctrlKey || event.metaKey || event.altKey) return;
  const { sentences } = panel.view, go = (to) => panel.tokens[to]?.focus();
  const action = {
    arrowleft: () => go(at - 1),
    arrowright: () => go(at + 1),
    arrowup: () => go(sentences.findLast((start) => start < at)),
    arrowdown: () => go(sentences.find((start) => start > at)),
    enter: () => hold(at),
    escape: () => isHeld && hold(query),
    e: () => edit(at),
    u: undo,
  }[event.key.toLowerCase()];
  if (action) {
    event.preventDefault();
    action();
  }
});
byId("models").addEventListener("scroll", ({ target }) => {
  if (target.matches(":hover, :focus-within")) panels.forEach((panel) => (panel.find(".text").scrollTop = target.scrollTop));
}, true);

byId("run").onchange = () => work(openRun);
byId("control").onchange = () => work(shown ? (isLatest) => openModels(shown.source, chosenControl(), isLatest, true) : openText);
byId("layout").onchange = () => byId("pasted").value.trim() && work(openText);
byId("pasted").oninput = clearError;
byId("document").onchange = () => {
  clearError();
  byId("pasting").hidden = byId("document").value !== PASTED;
  if (byId("pasting").hidden) work(openText);
  else byId("pasted").focus();
};
byId("choices").onsubmit = (event) => {
  event.preventDefault();
  work(openText);
};
byId("undo").onclick = undo;
byId("edit").onclick = () => edit(query);
byId("all").onclick = () => change({ head: null });
byId("save").onclick = saveFigure;
window.onhashchange = () => runs.length && work(openLink);
byId("changes").onchange = () => redraw(panels.map((panel) => panel.row));

work(async (isLatest) => {
  const listing = await ask("runs");
  runs = listing.runs;
  byId("notices").append(...listing.notices.map((textContent) => element("li", { textContent })));
  offer("run", runs.map((run, index) => [index, run.label]));
  offer("layout", [["", "as the text shows"], ...listing.layouts.map((layout) => [layout, layout])], "");
  await openLink(isLatest);
});
