/* Shared parts of the interactive figures.
 *
 * Figures.define(file, (root, data) => draw) registers a figure. Its function adds controls and
 * charts to root and returns draw, which is called at the start, after each input, and on resize.
 * Controls are native inputs, so they work by keyboard. Text is always set as text. Each has
 * autocomplete off: after Back, a browser would restore its old value with no event.
 *
 * A colour is one of: blue, orange, green, red, purple, sky, yellow, grey, ink.
 */
const Figures = (() => {
  const paint = (color = "ink") => `var(--course-${color})`;

  function append(parent, element, attributes = {}, text = "") {
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return parent.appendChild(element);
  }

  /** Append an HTML or SVG element: html(parent, tag, attributes, text). */
  const html = (parent, tag, ...rest) => append(parent, document.createElement(tag), ...rest);
  const svg = (parent, tag, ...rest) =>
    append(parent, document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

  function controls(root) {
    const last = root.lastElementChild;
    return last?.className === "figure-controls"
      ? last
      : html(root, "div", { class: "figure-controls" });
  }

  /** A labelled slider. Read its number from .value. */
  function slider(root, { label, min, max, step = 1, value = min, format = String }) {
    const row = html(controls(root), "label");
    html(row, "span", {}, label);
    const shown = html(row, "span", { class: "figure-value", "aria-hidden": true });
    const input = html(row, "input", { type: "range", min, max, step, value, autocomplete: "off" });
    const show = () => {
      shown.textContent = format(input.valueAsNumber);
      input.setAttribute("aria-valuetext", shown.textContent);
    };
    input.addEventListener("input", show);
    show();
    return {
      input,
      get value() {
        return input.valueAsNumber;
      },
    };
  }

  /** A labelled field for a typed number. Read .valueAsNumber, if .validity.valid is true. */
  function field(root, { label, ...limits }) {
    const row = html(controls(root), "label");
    html(row, "span", {}, label);
    return html(row, "input", { type: "number", required: "", autocomplete: "off", ...limits });
  }

  /** A labelled menu of strings. Read .value or .selectedIndex. */
  function choice(root, { label, options }) {
    const row = html(controls(root), "label");
    html(row, "span", {}, label);
    const select = html(row, "select", { autocomplete: "off" });
    for (const option of options) html(select, "option", {}, option);
    return select;
  }

  /** A key to the colours: legend(root, {"target": "blue", "value": "orange"}). */
  function legend(root, colors) {
    const list = html(root, "div", { class: "figure-legend" });
    for (const [name, color] of Object.entries(colors))
      html(list, "span", { style: `--swatch: ${paint(color)}` }, name);
  }

  /** A line of text that screen readers announce. Set its .textContent. */
  const readout = (root) => html(root, "p", { class: "figure-readout", "aria-live": "polite" });

  /** A container whose children sit side by side, or stack on a phone. */
  const columns = (root) => html(root, "div", { class: "figure-columns" });

  function roundTicks([low, high], count) {
    const rough = (Math.abs(high - low) || 1) / count;
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const ticks = [];
    for (let i = Math.ceil(Math.min(low, high) / step); i * step <= Math.max(low, high) + 1e-9; i++)
      ticks.push([i * step, String(Number((i * step).toPrecision(10)))]);
    return ticks;
  }

  /** A chart as wide as its parent. Start each drawing with .axes(), which clears it.
   *
   * axes({x: [low, high], y: [low, high], xTicks, yTicks})   ticks are [[value, text], ...]
   * line(xs, ys, style), dots(xs, ys, style), rect(x0, x1, y0, y1, style), text(x, y, text, style)
   *
   * Positions are in data units. A style is {color, opacity, dashed, width, radius, anchor}.
   * For anything else, use .svg with the scales .x(value) and .y(value).
   */
  function chart(root, { label, title, xLabel = "", yLabel = "", height = 260, left = 52 }) {
    const holder = html(root, "div", { class: "figure-chart" });
    if (title) html(holder, "p", { class: "figure-title" }, title);
    const canvas = svg(holder, "svg", { role: "img", "aria-label": label, height });
    const [top, bottom] = [10, height - (xLabel ? 42 : 24)];
    const scale = ([low, high], from, to) => (v) => from + ((v - low) / (high - low || 1)) * (to - from);
    const self = {
      svg: canvas,
      axes({ x, y, xTicks, yTicks }) {
        const right = holder.clientWidth - 12;
        canvas.replaceChildren();
        self.x = scale(x, left, right);
        self.y = scale(y, bottom, top);
        for (const [value, text] of yTicks ?? roundTicks(y, height / 50)) {
          const at = self.y(value);
          svg(canvas, "line", { class: "grid", x1: left, x2: right, y1: at, y2: at });
          svg(canvas, "text", { x: left - 6, y: at + 4, "text-anchor": "end" }, text);
        }
        const middle = { "text-anchor": "middle" };
        for (const [value, text] of xTicks ?? roundTicks(x, (right - left) / 60))
          svg(canvas, "text", { ...middle, x: self.x(value), y: bottom + 17 }, text);
        svg(canvas, "text", { ...middle, x: (left + right) / 2, y: height - 6 }, xLabel);
        const turn = `translate(12 ${(top + bottom) / 2}) rotate(-90)`;
        svg(canvas, "text", { ...middle, transform: turn }, yLabel);
      },
      line: (xs, ys, { color, opacity = 1, dashed, width = 2 } = {}) =>
        svg(canvas, "polyline", {
          points: xs.map((x, i) => `${self.x(x)},${self.y(ys[i])}`).join(" "),
          style: `fill: none; stroke: ${paint(color)}`,
          "stroke-width": width,
          "stroke-dasharray": dashed ? "5 4" : "none",
          opacity,
        }),
      dots: (xs, ys, { color, opacity = 1, radius = 3.5 } = {}) =>
        xs.map((x, i) =>
          svg(canvas, "circle", {
            cx: self.x(x),
            cy: self.y(ys[i]),
            r: radius,
            style: `fill: ${paint(color)}`,
            opacity,
          }),
        ),
      rect: (x0, x1, y0, y1, { color, opacity = 1 } = {}) =>
        svg(canvas, "rect", {
          x: Math.min(self.x(x0), self.x(x1)),
          y: Math.min(self.y(y0), self.y(y1)),
          width: Math.abs(self.x(x1) - self.x(x0)),
          height: Math.abs(self.y(y1) - self.y(y0)),
          style: `fill: ${paint(color)}`,
          opacity,
        }),
      text(x, y, text, { color, anchor = "middle" } = {}) {
        const place = { x: self.x(x), y: self.y(y) + 4, "text-anchor": anchor };
        return svg(canvas, "text", { ...place, style: `fill: ${paint(color)}` }, text);
      },
    };
    return self;
  }

  function start(holder, build) {
    const live = holder.querySelector(".interactive-live");
    const root = holder.querySelector(".interactive-root");
    const draw = build(root, JSON.parse(holder.querySelector("script").textContent));
    live.hidden = false;
    draw();
    // The static figure goes last, so that it stays if the script fails.
    holder.querySelector(".interactive-static").hidden = true;
    root.addEventListener("input", draw);
    let width = root.clientWidth;
    new ResizeObserver(() => {
      if (width !== root.clientWidth) requestAnimationFrame(draw);
      width = root.clientWidth;
    }).observe(root);
  }

  function define(file, build) {
    document.addEventListener("DOMContentLoaded", () => {
      for (const holder of document.querySelectorAll(".interactive"))
        if (holder.dataset.script === file) start(holder, build);
    });
  }

  return { define, slider, field, choice, legend, readout, columns, chart, html, svg, paint };
})();
