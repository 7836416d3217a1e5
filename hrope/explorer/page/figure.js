// Copies what the browser has laid out into an SVG picture, in which text stays text.

const isVisible = (colour) => !/^rgba\(.*, 0\)$/.test(colour);

export function toSvg(root) {
  const { x: left, y: top, width, height } = root.getBoundingClientRect();
  const make = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value.toFixed ? +value.toFixed(2) : value));
    return node;
  };
  // Not every SVG editor reads rgba().
  const paint = (colour, as = "fill") => {
    const [red, green, blue, alpha = 1] = colour.match(/[\d.]+/g);
    return { [as]: `rgb(${red},${green},${blue})`, [`${as}-opacity`]: alpha };
  };
  const svg = make("svg", { width, height, viewBox: `${left} ${top} ${width} ${height}` }), above = [];
  const rectangle = ({ x, y, width, height }, style) => make("rect", { x, y, width, height, ...style });

  function copyText(node, style) {
    const lines = [], range = document.createRange();
    for (const { 0: character, index } of node.data.matchAll(/[^\n]/gu)) {
      range.setStart(node, index);
      range.setEnd(node, index + character.length);
      const box = [...range.getClientRects()].findLast(({ width }) => width || character.trim());
      if (!box) continue; // a space at which a line breaks
      if (lines.at(-1)?.top !== box.top) lines.push({ top: box.top, height: box.height, left: Infinity, right: 0, text: "" });
      const line = lines.at(-1), shown = character.replace(/[\p{Cc}\ufffe\uffff]/u, " "); // XML forbids those
      Object.assign(line, { left: Math.min(line.left, box.left), right: Math.max(line.right, box.right), text: line.text + shown });
    }
    for (const line of lines.filter(({ text }) => text.trim())) {
      const font = { "font-family": style.fontFamily, "font-size": style.fontSize, "font-weight": style.fontWeight };
      const place = { x: line.left, y: line.top + 0.8 * line.height, textLength: line.right - line.left };
      above.push(make("text", { ...place, ...font, ...paint(style.color), "text-decoration": style.textDecorationLine }));
      above.at(-1).setAttributeNS("http://www.w3.org/XML/1998/namespace", "xml:space", "preserve");
      above.at(-1).textContent = line.text;
    }
  }

  function copy(node) {
    const style = getComputedStyle(node);
    for (const box of node.getClientRects()) {
      const { x, y, width, height, right, bottom } = box;
      if (isVisible(style.backgroundColor)) svg.append(rectangle(box, paint(style.backgroundColor)));
      for (const side of ["Top", "Bottom", "Left", "Right"]) {
        const size = parseFloat(style[`border${side}Width`]), colour = style[`border${side}Color`];
        const edge = { Top: { height: size }, Bottom: { y: bottom - size, height: size }, Left: { width: size }, Right: { x: right - size, width: size } };
        if (size && isVisible(colour)) svg.append(rectangle({ x, y, width, height, ...edge[side] }, paint(colour)));
      }
      if (["solid", "dashed"].includes(style.outlineStyle)) {
        const dashes = style.outlineStyle === "dashed" ? "4 2" : "none";
        above.push(rectangle(box, { fill: "none", ...paint(style.outlineColor, "stroke"), "stroke-width": 2, "stroke-dasharray": dashes }));
      }
      node.getContext?.("2d").getImageData(0, 0, node.width, node.height).data.forEach((alpha, at, pixels) => {
        if (at % 4 < 3 || !alpha) return; // a canvas's pixels become squares, which no viewer blurs
        const size = width / node.width, pixel = (at - 3) / 4;
        const cell = { x: x + size * (pixel % node.width), y: y + size * Math.floor(pixel / node.width), width: size, height: size };
        svg.append(rectangle(cell, paint(`${pixels.slice(at - 3, at)},${(alpha / 255).toFixed(3)}`)));
      });
    }
    for (const child of node.childNodes) child.nodeType === Node.TEXT_NODE ? copyText(child, style) : copy(child);
  }

  copy(root);
  svg.append(...above);
  return new XMLSerializer().serializeToString(svg);
}
