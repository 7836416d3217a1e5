// One model's column of the page. Text from a document or a run is only ever set as text.

const BLUE = "#0072B2", ORANGE = "#D55E00"; // less and more, in the report's palette
const GREEN = "#009E73"; // attention, in every panel, since they share one scale
const SMALLEST_DEPTH_SCALE = 0.25; // so that heads whose depth is near zero stay pale
const BLANK = /^[\p{M}\p{Cf}\0-\x08\x0b-\x1f\x7f-\x9f]*$/u; // a token that would have no width

const signed = (value, digits = 3) => (value.toFixed(digits) < 0 ? "−" : "+") + Math.abs(value).toFixed(digits);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 1e-9);
const tint = (colour, share) => colour + Math.round(190 * Math.min(1, share)).toString(16).padStart(2, "0");
const diverging = (value, limit) => tint(value < 0 ? BLUE : ORANGE, Math.abs(value) / limit);
const rising = (value, limit) => tint(GREEN, Math.sqrt(value / limit));
const sum = (values) => values.reduce((a, b) => a + b, 0);
const percent = (share) => `${Number((100 * share).toPrecision(3))}%`;

// A change of loss, without the digits that rounding has decided. `error` is the standard deviation of that rounding.
function changeOfLoss(value, error) {
  const bound = 3 * error, digits = Math.max(0, Math.min(3, -Math.floor(Math.log10(bound))));
  if (bound < 0.001) return signed(value);
  return Math.abs(value) < bound ? `less than the rounding error of ${bound.toFixed(digits)}` : `${signed(value, digits)} ± ${bound.toFixed(digits)}`;
}

export function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

// The colours from minus `limit` to `limit` for a change, or from zero for a share of attention.
function scale(isChange, limit) {
  const root = element("div", { className: "scale" }), end = Number(limit.toPrecision(2));
  const steps = Array.from({ length: 9 }, (_, step) => {
    const swatch = element("i");
    swatch.style.backgroundColor = isChange ? diverging(step - 4, 4) : rising(step, 8);
    return swatch;
  });
  const [low, high] = (isChange ? [`−${end}`, `+${end}`] : ["0", percent(limit)]).map((textContent) => element("span", { textContent }));
  root.append(low, ...steps, high);
  return root;
}

function legend(words, isChange, limit) {
  const root = element("div", { textContent: words });
  root.append(scale(isChange, limit));
  return root;
}

const visible = (piece) => (BLANK.test(piece) ? "·" : piece.replaceAll("\n", "↵\n"));
const hint = (textContent) => element("span", { className: "hint", textContent });

export class Panel {
  constructor(view, model, run) {
    Object.assign(this, { view, model, run });
    this.root = document.getElementById("model").content.firstElementChild.cloneNode(true);
    this.root.style.setProperty("--colour", run.colour);
    this.find("h2").textContent = run.label;
    this.writeText();
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  // The panels share each colour scale, so that a small change looks small beside a large one.
  limit(name) {
    return largest(this.view.models.flatMap((model) => model[name]?.flat() ?? []));
  }

  writeText() {
    const { tokens, labels } = this.view, text = this.find(".text");
    const sentences = new Set(this.view.sentences), paragraphs = new Set(this.view.paragraphs);
    this.tokens = tokens.map((piece, at) => {
      const isBoundary = labels[at] !== labels[at - 1];
      if (at && (isBoundary || sentences.has(at))) {
        const title = isBoundary ? "Merge these paragraphs" : "Split the paragraph here";
        const mark = element("button", { className: "mark", textContent: isBoundary ? "¶" : "|", title, tabIndex: -1 });
        mark.classList.toggle("edited", isBoundary !== paragraphs.has(at));
        mark.dataset.at = at;
        text.append(mark);
      }
      const textContent = visible(piece);
      const token = element("span", { className: BLANK.test(piece) ? "token blank" : "token", textContent, tabIndex: -1 });
      token.dataset.token = at;
      text.append(token);
      const answer = this.view.answers.indexOf(at);
      if (answer >= 0) token.classList.add(this.model.isRight[answer] ? "right" : "wrong");
      if (token.matches(".wrong")) text.append(element("sup", { className: "given", textContent: visible(this.model.likeliest[at - 1]) }));
      return token;
    });
  }

  // Draws everything that does not follow the pointer.
  show(head, edits, showsChange) {
    const { losses, lossChange, rounding, effect, mapChange } = this.model, isEdited = edits.length > 0;
    this.showsChange = showsChange && mapChange !== null;
    this.whose = head ? `layer ${head[0]}, head ${head[1]}` : "all heads";
    let news = `The mean loss is ${(sum(losses) / losses.length).toFixed(3)} nats.`;
    if (lossChange) {
      const reached = this.tokens.length - Math.min(...edits);
      news = `Across the last edit, log attention (${this.whose}) ${effect === null ? "is masked" : `changes by ${signed(effect)}`}. ` +
        `The summed loss changes by ${changeOfLoss(sum(lossChange), rounding * Math.sqrt(reached))} nats.`;
      this.lossLimit = Math.max(this.limit("lossChange"), ...this.view.models.map((model) => 20 * model.rounding)); // noise stays pale
      lossChange.forEach((change, at) => (this.tokens[at + 1].style.borderColor = diverging(change, this.lossLimit)));
    } else if (isEdited) {
      news = "This model has no paragraph coordinate, so no edit reaches it.";
    }
    const { answers } = this.view, { isRight } = this.model;
    if (answers.length) {
      news = `${isRight.filter(Boolean).length} of ${answers.length} answer tokens are right. ` +
        `They are bold. A missed one is struck through, with the model's own answer raised after it.${isEdited ? ` ${news}` : ""}`;
    }
    this.find(".effect").textContent = news;
    this.drawMap();
    this.drawGrid(head);
  }

  drawMap() {
    const values = this.showsChange ? this.model.mapChange : this.model.map;
    const limit = this.showsChange ? this.limit("mapChange") : 1;
    const canvas = this.find(".map"), count = (canvas.width = canvas.height = values.length), pen = canvas.getContext("2d");
    values.forEach((row, i) => row.forEach((value, j) => {
      pen.fillStyle = (this.showsChange ? diverging : rising)(value, limit);
      pen.fillRect(j, i, 1, 1);
    }));
    canvas.onpointermove = ({ offsetX, offsetY }) => {
      const [i, j] = [offsetY, offsetX].map((x) => Math.max(0, Math.min(count - 1, Math.floor((x / canvas.clientWidth) * count))));
      canvas.title = `Paragraph ${i} to ${j}: ${this.showsChange ? signed(values[i][j]) : values[i][j].toFixed(3)}`;
    };
    canvas.nextElementSibling.replaceChildren(scale(this.showsChange, limit),
      `${this.showsChange ? "The change in the" : "The"} share of attention that each paragraph (row) gives to each (column).`);
  }

  drawGrid(head) {
    const [layers, heads] = this.run.shape, values = this.model.grid, grid = this.find(".grid");
    const limit = Math.max(this.limit("grid"), SMALLEST_DEPTH_SCALE), reach = this.model.gridReach;
    const back = reach > 1 ? `1 to ${reach} paragraphs back` : "1 paragraph back";
    const meaning = values
      ? `Each head's log attention ${back}, less that in the query's own paragraph, for the same query and distance.`
      : "This text has too few paragraphs, or too short ones, to measure a head's depth.";
    grid.nextElementSibling.replaceChildren(values ? scale(true, limit) : "",
      `${meaning} Rows are layers and columns are heads.`, hint(" Click one to see it alone."));
    grid.style.gridTemplate = `repeat(${layers}, 1fr) / repeat(${heads}, 1fr)`;
    grid.replaceChildren(...Array.from({ length: layers * heads }, (_, index) => {
      const layer = Math.floor(index / heads), column = index % heads, value = values?.[layer][column];
      const title = `Layer ${layer}, head ${column}` + (values ? `: ${signed(value)}` : "");
      const cell = element("button", { title, ariaLabel: title, ariaPressed: `${head}` === `${layer},${column}` });
      if (values) cell.style.background = diverging(value, limit);
      if (values && heads <= 4 && layers <= 8) cell.textContent = signed(value, 2);
      cell.dataset.head = `${layer},${column}`;
      return cell;
    }));
  }

  // Shades the text by one query's `row`. `rows` holds that of every panel, for the shared colour scale.
  shade(query, row, rows) {
    // A task's answer is given at the token before it, so the row is that token's.
    const reader = this.view.answers.includes(query) ? query - 1 : query;
    Object.assign(this, { query, reader, row });
    const values = this.showsChange ? row.change : row.attention;
    const limit = largest(rows.flatMap((each) => (this.showsChange ? each.change : each.attention) ?? []));
    this.tokens.forEach((token, at) => {
      token.style.backgroundColor = at > reader ? "" : (this.showsChange ? diverging : rising)(values[at], limit);
      token.classList.toggle("query", at === query);
      token.tabIndex = at === query ? 0 : -1;
    });
    this.find(".legend").replaceChildren(
      legend(`Shade: ${this.showsChange ? "change of log attention" : "attention"}, ${this.whose}`, this.showsChange, limit),
      this.model.lossChange ? legend("Underline: change of loss", true, this.lossLimit) : "");
  }

  // The parts of the attention logit from the query to `key`, and their sum.
  partsAt(key) {
    const parts = key === null || key > this.reader ? [] : Object.entries(this.row.parts).map(([axis, values]) => [axis, values[key]]);
    const isMasked = parts.some(([, value]) => value === null);
    return parts.length && !isMasked ? [...parts, ["sum", sum(parts.map(([, value]) => value))]] : [];
  }

  // A token without text holds some bytes of the character that a later one completes.
  name(at) {
    const { tokens } = this.view, whole = tokens.slice(at).find(Boolean) ?? "";
    return `${tokens[at] ? JSON.stringify(whole) : `a part of ${JSON.stringify([...whole][0] ?? "")}`} (${at})`;
  }

  describePair(key, panels) {
    const { query, reader, row } = this, { losses, lossChange, rounding, likeliest } = this.model;
    const parts = this.partsAt(key), isPair = parts.length > 0;
    this.find(".key")?.classList.remove("key");
    if (isPair && key !== query) this.tokens[key].classList.add("key");
    let words = this.name(query).replace(/^a/, "A");
    if (query) words += ` has a loss of ${losses[query - 1].toFixed(3)}`;
    if (query && lossChange) words += `, changed by ${changeOfLoss(lossChange[query - 1], rounding)}`;
    if (reader < query) {
      words += `. The model answered ${JSON.stringify(likeliest[reader])} at ${this.name(reader)}, whose attention is shown`;
    } else if (likeliest) {
      words += `. After it, the model expects ${JSON.stringify(likeliest[query])}`;
    }
    if (isPair) {
      words += `. It gives ${this.name(key)} ${percent(row.attention[key])} of its attention`;
      words += `${row.change ? `, a log change of ${signed(row.change[key])}` : ""}. The attention logit, by axis:`;
    }
    const advice = hint(" Hold it and click an earlier token for the parts of their attention logit.");
    this.find(".pair").replaceChildren(...(isPair ? [words] : [`${words}.`, advice]));
    const limit = largest(panels.flatMap((panel) => panel.partsAt(key)).map(([, value]) => value));
    this.find(".parts").replaceChildren(...parts.flatMap(([axis, value]) => {
      const bar = element("dd", { className: "bar" }), width = (50 * Math.abs(value)) / limit;
      Object.assign(bar.style, { width: `${width}%`, marginLeft: `${value < 0 ? 50 - width : 50}%` });
      return [element("dt", { textContent: axis }), element("dd", { textContent: signed(value) }), bar];
    }));
  }
}
