// The view as the fragment of the page's URL, which a browser sends to no server.

const KEYS = ["document", "text", "layout", "edits", "head", "query", "held", "key", "shade", "control", "run"];

// The run comes last, so that a link that has been cut short is noticed.
export function writeLink(runs, { source, control, edits, head }, { query, isHeld, key, showsChange }) {
  const fields = {
    ...source, edits: edits.join("-") || null, head: head?.join("-"), [isHeld ? "held" : "query"]: query, key,
    shade: showsChange ? null : "attention", control: runs[control]?.id, run: runs[source.run].id,
  };
  return `#${new URLSearchParams(KEYS.map((name) => [name, fields[name]]).filter(([, value]) => value != null))}`;
}

export function readLink(runs, fragment) {
  const fields = new URLSearchParams(fragment.slice(1));
  const check = (isSound, fault) => {
    if (!isSound) throw new Error(fault);
  };
  const numbers = (name, pattern, what) => {
    check(!fields.has(name) || pattern.test(fields.get(name)), `Its "${name}" should be ${what}.`);
    return fields.get(name)?.split("-").map(Number);
  };
  const number = (name) => numbers(name, /^\d{1,9}$/, "a whole number")?.[0];
  const run = (name) => {
    const id = fields.get(name), index = runs.findIndex((each) => each.id === id);
    const [, hash, step] = id.match(/^([0-9a-f]{10})-(\d+)$/) ?? [];
    check(hash, `Its "${name}" is incomplete or mistyped. Copy the whole link again.`);
    check(index >= 0, `It needs the run whose folder ends in ${hash}, at step ${step}. Start hrope-explore on that run and checkpoint.`);
    return index;
  };
  for (const name of fields.keys()) {
    check(KEYS.includes(name), `It has the unknown setting "${name.slice(0, 40)}". Choices: ${KEYS.join(", ")}.`);
    check(fields.getAll(name).length === 1, `It has "${name}" twice.`);
  }
  check(fields.has("run"), "It names no run, so it may have been cut short. Copy the whole link again.");
  check(!fields.has("text") || !fields.has("document"), "It has both a text and a document.");
  check([null, "attention"].includes(fields.get("shade")), 'Its "shade" can only be "attention".');
  const text = fields.has("text") ? { text: fields.get("text"), layout: fields.get("layout") } : { document: number("document") ?? 0 };
  const request = {
    source: { run: run("run"), ...text },
    control: fields.has("control") ? run("control") : null,
    edits: numbers("edits", /^\d{1,9}(-\d{1,9})*$/, "token positions, as in 12-40") ?? [],
    head: numbers("head", /^\d{1,9}-\d{1,9}$/, "a layer and a head, as in 1-0") ?? null,
  };
  const focus = { query: number("held") ?? number("query") ?? 0, isHeld: fields.has("held"), key: number("key") ?? null };
  check(focus.key === null || (focus.isHeld && focus.key <= focus.query), 'Its "key" should come before a "held" token.');
  return [request, { ...focus, showsChange: !fields.has("shade") }];
}
