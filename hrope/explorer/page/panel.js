// One model's column of the page. Text from a document or a run is only ever set as text.

const BLUE = "#0072B2", ORANGE = "#D55E00"; // less and more, in the report's palette
const SMALLEST_DEPTH_SCALE = 0.25; // so that heads whose depth is near zero stay pale

const signed = (value, digits = 3) => (value.toFixed(digits) < 0 ? "−" : "+") + Math.abs(value).toFixed(digits);
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 1e-9);
const tint = (colour, share) => colour + Math.round(190 * Math.min(1, share)).toString(16).padStart(2, "0");
const diverging = (value, limit) => tint(value < 0 ? BLUE : ORANGE, Math.abs(value) / limit);

export function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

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
      const token = element("span", { className: "token", textContent: piece.replaceAll("\n", "↵\n"), tabIndex: -1 });
      token.dataset.token = at;
      return text.appendChild(token);
    });
  }

  // Draws everything that does not follow the pointer.
  show(head, isEdited, showsChange) {
    const { lossChange, effect, mapChange } = this.model;
    this.showsChange = showsChange && mapChange !== null;
    const cut = this.view.isCut ? `The first ${this.tokens.length} tokens. ` : "";
    let news = `${cut}The mean loss is ${(this.model.losses.reduce((a, b) => a + b) / this.model.losses.length).toFixed(3)} nats.`;
    if (lossChange) {
      news = `Across the last edit, log attention changes by ${signed(effect)}. ` +
        `The summed loss changes by ${signed(lossChange.reduce((a, b) => a + b))} nats.`;
      const limit = this.limit("lossChange");
      lossChange.forEach((change, at) => (this.tokens[at + 1].style.borderColor = diverging(change, limit)));
    } else if (isEdited) {
      news = "This model has no paragraph coordinate, so no edit reaches it.";
    }
    const { answers } = this.view, { isRight } = this.model;
    if (answers.length) {
      answers.forEach((at, index) => this.tokens[at].classList.add(isRight[index] ? "right" : "wrong"));
      news = `${isRight.filter(Boolean).length} of ${answers.length} answer tokens are right. ` +
        `They are bold, and wrong ones are struck through.${isEdited ? ` ${news}` : ""}`;
    }
    this.find(".effect").textContent = news;
    const whose = head ? `layer ${head[0]}, head ${head[1]}` : "all heads";
    this.find(".legend").textContent =
      (this.showsChange ? `Shade: change of attention, ${whose}.` : `Shade: attention, ${whose}.`) +
      (lossChange ? " Underline: change of the token's loss. Orange is more, blue is less." : "");
    this.drawMap();
    this.drawGrid(head);
  }

  drawMap() {
    const values = this.showsChange ? this.model.mapChange : this.model.map, limit = this.limit("mapChange");
    const canvas = this.find(".map"), count = (canvas.width = canvas.height = values.length), pen = canvas.getContext("2d");
    values.forEach((row, i) => row.forEach((value, j) => {
      pen.fillStyle = this.showsChange ? diverging(value, limit) : tint(this.run.colour, Math.sqrt(value));
      pen.fillRect(j, i, 1, 1);
    }));
    canvas.onpointermove = ({ offsetX, offsetY }) => {
      const [i, j] = [offsetY, offsetX].map((x) => Math.max(0, Math.min(count - 1, Math.floor((x / canvas.clientWidth) * count))));
      canvas.title = `Paragraph ${i} to ${j}: ${this.showsChange ? signed(values[i][j]) : values[i][j].toFixed(3)}`;
    };
    canvas.nextElementSibling.textContent =
      `${this.showsChange ? "The change in the" : "The"} share of attention that each paragraph (row) gives to each (column).`;
  }

  drawGrid(head) {
    const [layers, heads] = this.model.shape, values = this.model.grid, grid = this.find(".grid");
    const limit = Math.max(this.limit("grid"), SMALLEST_DEPTH_SCALE), reach = this.model.gridReach;
    const back = reach > 1 ? `1 to ${reach} paragraphs back` : "1 paragraph back";
    const meaning = values
      ? `Each head's log attention ${back}, less that in the query's own paragraph, for the same query and distance. Blue is less.`
      : "This text has too few paragraphs, or too short ones, to measure a head's depth.";
    grid.nextElementSibling.textContent = `${meaning} Rows are layers and columns are heads. Click one to see it alone.`;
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
    Object.assign(this, { query, row });
    const values = this.showsChange ? row.change : row.attention;
    const limit = largest(rows.flatMap((each) => (this.showsChange ? each.change : each.attention) ?? []));
    this.tokens.forEach((token, at) => {
      token.style.backgroundColor = at > query ? "" :
        this.showsChange ? diverging(values[at], limit) : tint(this.run.colour, Math.sqrt(values[at] / limit));
      token.classList.toggle("query", at === query);
      token.tabIndex = at === query ? 0 : -1;
    });
  }

  describePair(key) {
    const { query, row } = this, name = (at) => `${JSON.stringify(this.view.tokens[at])} (${at})`;
    const isPair = key !== null && key <= query, { losses, lossChange } = this.model;
    this.find(".key")?.classList.remove("key");
    if (isPair && key !== query) this.tokens[key].classList.add("key");
    let words = name(query);
    if (query) words += ` has a loss of ${losses[query - 1].toFixed(3)}${lossChange ? `, changed by ${signed(lossChange[query - 1])}` : ""}`;
    if (!isPair) {
      words += ". Hold it and point at an earlier token for the parts of their attention logit.";
    } else {
      words += `. It gives ${name(key)} ${(100 * row.attention[key]).toPrecision(3)}% of its attention`;
      words += `${row.change ? `, a log change of ${signed(row.change[key])}` : ""}. The attention logit, by axis:`;
    }
    this.find(".pair").textContent = words;
    const parts = isPair ? Object.entries(row.parts).map(([axis, values]) => [axis, values[key]]) : [];
    if (isPair) parts.push(["sum", parts.reduce((sum, [, value]) => sum + value, 0)]);
    const limit = largest(parts.map(([, value]) => value));
    this.find(".parts").replaceChildren(...parts.flatMap(([axis, value]) => {
      const bar = element("dd", { className: "bar" }), width = (50 * Math.abs(value)) / limit;
      Object.assign(bar.style, { width: `${width}%`, marginLeft: `${value < 0 ? 50 - width : 50}%` });
      return [element("dt", { textContent: axis }), element("dd", { textContent: signed(value) }), bar];
    }));
  }
}
