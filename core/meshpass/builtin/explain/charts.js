
// Memory over the step, and the timeline.

function shape(parent, tag, attributes, text = "") {
  const made = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

// About `count` round multiples of `unit`, from 0 up to `most`.
function ticks(most, count, unit = 1) {
  const rough = most / unit / count, decade = 10 ** Math.floor(Math.log10(rough));
  const step = unit * decade * [1, 2, 5, 10].find((factor) => factor * decade >= rough);
  return Array.from({ length: Math.floor(most / step) + 1 }, (_, index) => index * step);
}

function showMemory() {
  const area = byId("memory"), one = chosenClass();
  const width = Math.max(area.clientWidth, 200), height = 220, left = 62, bottom = height - 18;
  const fullest = Math.max(...data.classes.map((other) => other.peak), 1), room = data.cluster.memory;
  const most = 1.12 * (room < 1.6 * fullest ? Math.max(room, fullest) : fullest);
  const x = (seconds) => left + (seconds / data.step_seconds) * (width - left - 4);
  const y = (bytes) => bottom * (1 - bytes / most);
  const held = (point, kinds = data.kinds.length) => point.slice(1, kinds + 1).reduce((sum, bytes) => sum + bytes, 0);
  const points = [[0, ...one.memory[0].slice(1)], ...one.memory, [data.step_seconds, ...one.memory.at(-1).slice(1)]];
  area.replaceChildren();
  const svg = shape(area, "svg", { width, height, role: "img", "aria-label": `Memory of ${rankLabel(one)}` });
  for (const bytes of ticks(most * 0.96, 5, 1024 ** Math.min(3, Math.floor(Math.log2(most) / 10)))) {
    shape(svg, "line", { x1: left, x2: width, y1: y(bytes), y2: y(bytes), class: "rule" });
    shape(svg, "text", { x: left - 6, y: y(bytes) + 4, "text-anchor": "end" }, size(bytes));
  }
  for (const seconds of ticks(data.step_seconds * 0.96, width / 100)) {
    shape(svg, "text", { x: x(seconds), y: height - 3, "text-anchor": "middle" }, duration(seconds));
  }
  // What changes least lies lowest.
  const order = ["parameters", "optimizer", "gradients", "activations", "communication"].map((kind) => data.kinds.indexOf(kind));
  for (let layers = order.length; layers > 0; layers--) {
    const top = points.map((point) => `${x(point[0])},${y(order.slice(0, layers).reduce((sum, kind) => sum + point[kind + 1], 0))}`);
    const outline = [`${left},${bottom}`, ...top, `${x(data.step_seconds)},${bottom}`].join(" ");
    shape(svg, "polygon", { points: outline, fill: `var(--${data.kinds[order[layers - 1]]})` });
  }
  if (room < most) {
    shape(svg, "line", { x1: left, x2: width, y1: y(room), y2: y(room), class: "limit" });
    shape(svg, "text", { x: left + 4, y: y(room) - 4 }, `the device's ${size(room)}`);
  }
  const peak = one.memory.find((point) => held(point) === one.peak), late = peak[0] > data.step_seconds / 2;
  shape(svg, "circle", { cx: x(peak[0]), cy: y(one.peak), r: 3, class: "strong" });
  const label = { x: x(peak[0]) + (late ? -7 : 7), y: y(one.peak) - 5, "text-anchor": late ? "end" : "start", class: "strong" };
  shape(svg, "text", label, `peak ${size(one.peak)}`);
  byId("memory-legend").replaceChildren(
    "at the peak:", ...order.map((kind) => swatch(`var(--${data.kinds[kind]})`, `${data.kinds[kind]} ${size(peak[kind + 1])}`)));
  showTips(svg, ({ clientX }) => {
    const point = points.findLast(([seconds]) => x(seconds) <= clientX - svg.getBoundingClientRect().left);
    return point && [`${size(held(point))} at ${duration(point[0])}`, ...order.map((kind) => `${data.kinds[kind]} ${size(point[kind + 1])}`)].join("\n");
  });
}

function showTimeline() {
  const area = byId("timeline"), lane = 38, top = 18;
  const middle = (area.scrollLeft + area.clientWidth / 2) / area.scrollWidth;
  const width = Math.floor(Math.max(area.clientWidth, 200) * 2 ** byId("zoom").value), height = top + lane * data.classes.length;
  const x = (seconds) => (seconds / data.step_seconds) * width;
  area.replaceChildren();
  const svg = shape(area, "svg", { width, height, role: "img", "aria-label": "Timeline of the step" });
  for (const seconds of ticks(data.step_seconds * 0.97, width / 110)) {
    shape(svg, "line", { x1: x(seconds), x2: x(seconds), y1: 0, y2: height, class: "rule" });
    shape(svg, "text", { x: x(seconds) + 4, y: 11 }, duration(seconds));
  }
  const described = new Map();
  data.classes.forEach((one, index) => {
    for (const bar of one.bars) {
      const [kind, , micro, start, stop, busy] = bar, moves = kind === "communication";
      const length = x(stop) - x(start), y = top + index * lane + (moves ? 26 : 2);
      const box = { x: x(start), y, width: Math.max(length - (length > 4), 0.4), height: moves ? 6 : 22, rx: length > 6 ? 2 : 0 };
      described.set(shape(svg, "rect", { ...box, fill: `var(--${kind})`, opacity: moves ? Math.max(busy, 0.25) : 1 }), bar);
      if (!moves && micro !== null && length > 5 + 6 * String(micro).length) {
        shape(svg, "text", { x: x(start) + length / 2, y: y + 15, "text-anchor": "middle", class: "on-bar" }, micro);
      }
    }
  });
  showTips(svg, ({ target }) => {
    if (!described.has(target)) return null;
    const [, name, micro, start, stop, busy] = described.get(target);
    const share = busy < 1 ? `, ${Math.round(busy * 100)}% of it busy` : "";
    return `${name}${micro === null ? "" : `, micro-batch ${micro}`}\n${duration(stop - start)} from ${duration(start)}${share}`;
  });
  area.scrollLeft = middle * width - area.clientWidth / 2;
}

byId("lane-names").append(...data.classes.map((one, index) => swatch(classColour(index), rankLabel(one), "div")));
byId("timeline-legend").append(...["forward", "backward", "optimize", "communication"].map((kind) => swatch(`var(--${kind})`, kind)));
chooser.addEventListener("change", showMemory);
byId("zoom").oninput = showTimeline;
onresize = () => (showMemory(), showTimeline());
showMemory();
showTimeline();
