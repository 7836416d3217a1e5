// What the user has chosen, and the requests that follow from it.

import { Panel, element } from "./panel.js";

const byId = (id) => document.getElementById(id);
const PASTED = "pasted";

let runs = [], panels = [];
let shown = null; // the request that the panels answer: source, control, edits and head
let query = 0, key = null, isHeld = false;
let latest = 0, isPointing = false;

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
  byId("error").textContent = "";
  try {
    await task(isLatest);
  } catch (error) {
    if (isLatest()) byId("error").textContent = error.message;
  }
  if (isLatest()) {
    document.body.classList.remove("working");
    byId("status").textContent = shown?.edits.length ? `${shown.edits.length} edit(s)` : "";
  }
}

function offer(id, options) {
  byId(id).replaceChildren(...options.map(([value, textContent]) => element("option", { value, textContent })));
}

// If the request fails, the page keeps what it showed.
async function load(request, isLatest, pointAt = query) {
  const view = await ask("view", request), token = Math.min(pointAt, view.tokens.length - 1);
  const rows = await ask("point", { ...request, token });
  if (!isLatest()) return;
  const isSameText = request.source === shown?.source;
  const scrolled = isSameText ? panels[0].find(".text").scrollTop : 0;
  const focused = panels.findIndex((panel) => panel.root.contains(document.activeElement));
  const focusedHead = document.activeElement.dataset.head;
  [shown, query, key, isHeld] = [request, token, null, isHeld && isSameText];
  panels = view.models.map((model) => new Panel(view, model, runs[model.run]));
  byId("models").replaceChildren(...panels.map((panel) => panel.root));
  panels.forEach((panel) => (panel.find(".text").scrollTop = scrolled));
  redraw(rows.models);
  panels[focused]?.find(focusedHead ? `[data-head="${focusedHead}"]` : ".query").focus({ preventScroll: true });
}

function redraw(rows) {
  panels.forEach((panel, index) => {
    panel.show(shown.head, shown.edits.length > 0, byId("changes").checked);
    panel.shade(query, rows[index], rows);
  });
  describe();
}

function describe() {
  const { labels } = panels[0].view;
  panels.forEach((panel) => panel.describePair(isHeld ? key : null));
  byId("undo").disabled = byId("changes").disabled = !shown.edits.length;
  byId("all").disabled = !shown.head;
  byId("edit").disabled = !isHeld || !query;
  byId("edit").textContent = `${isHeld && labels[query] !== labels[query - 1] ? "Merge" : "Split"} before the held token`;
}

// One request at a time. When it is back, the next is for wherever the pointer has got to.
async function point(token) {
  query = token;
  if (isPointing) return;
  isPointing = true;
  try {
    while (panels[0].query !== query) {
      const [asked, current] = [query, panels], rows = await ask("point", { ...shown, token: asked });
      if (current !== panels) break;
      panels.forEach((panel, index) => panel.shade(asked, rows.models[index], rows.models));
      describe();
    }
  } catch (error) {
    byId("error").textContent = error.message;
  }
  isPointing = false;
}

const isWorking = () => document.body.classList.contains("working");
const change = (changes, pointAt) => isWorking() || work((isLatest) => load({ ...shown, ...changes }, isLatest, pointAt));
const edit = (at) => at > 0 && change({ edits: [...shown.edits, at] }, isHeld && query >= at ? query : at);
const undo = () => shown.edits.length && change({ edits: shown.edits.slice(0, -1) });
const chosenControl = () => (byId("control").value ? Number(byId("control").value) : null);

async function openText(isLatest) {
  const run = Number(byId("run").value), isPasted = byId("document").value === PASTED;
  const text = isPasted ? { text: byId("pasted").value, layout: byId("layout").value } : { document: Number(byId("document").value) };
  await load({ source: { run, ...text }, control: chosenControl(), edits: [], head: null }, isLatest, 80);
}

async function openRun(isLatest) {
  const run = Number(byId("run").value), before = byId("document").value;
  offer("control", [...runs[run].controls.map((control) => [control.run, control.label]), ["", "none"]]);
  const { documents, layout } = await ask("documents", { source: { run } });
  if (!isLatest()) return;
  offer("document", [[PASTED, "Paste your own…"], ...documents.entries()]);
  byId("document").value = before === PASTED || !documents.length ? PASTED : Number(before) % documents.length;
  byId("pasting").hidden = byId("document").value !== PASTED;
  if (!byId("pasted").value) byId("layout").value = layout;
  await openText(isLatest);
}

function onToken(event) {
  if (event.target.dataset.token === undefined || isWorking()) return;
  key = Number(event.target.dataset.token);
  if (isHeld) describe();
  else point(key);
}

// A finger cannot point without clicking, so its click on an earlier token chooses the key.
function hold(token, isTouch) {
  if (isTouch && isHeld && token < query) return;
  isHeld = !(isHeld && token === query);
  key = token;
  point(token);
  describe();
}

byId("models").addEventListener("pointermove", (event) => event.target.dataset.token !== `${key}` && onToken(event));
byId("models").addEventListener("focusin", onToken);
byId("models").addEventListener("click", (event) => {
  const { token, at, head } = event.target.dataset;
  if (token && !isWorking()) hold(Number(token), event.pointerType === "touch");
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
byId("control").onchange = () => {
  const isShown = shown?.source.run === Number(byId("run").value);
  work(isShown ? (isLatest) => load({ ...shown, control: chosenControl(), head: null }, isLatest) : openText);
};
byId("document").onchange = () => {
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
byId("changes").onchange = () => redraw(panels.map((panel) => panel.row));

work(async (isLatest) => {
  const listing = await ask("runs");
  runs = listing.runs;
  byId("notices").append(...listing.notices.map((textContent) => element("li", { textContent })));
  offer("run", runs.map((run, index) => [index, run.label]));
  byId("run").value = Math.max(0, runs.findIndex((run) => run.controls.length));
  await openRun(isLatest);
});
