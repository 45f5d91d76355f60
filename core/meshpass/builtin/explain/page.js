// The headline, the mesh and the tables. Strings from the data only ever become text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const ROWS_AT_ONCE = 300;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(4))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

function duration(seconds) {
  const [scale, unit] = seconds >= 1 ? [1, "s"] : seconds >= 1e-3 ? [1e3, "ms"] : [1e6, "us"];
  return seconds ? `${Number((seconds * scale).toPrecision(4))} ${unit}` : "0";
}

function swatch(colour, label, tag = "span") {
  const square = element("i", { className: "swatch" });
  square.style.background = colour;
  return element(tag, {}, square, label);
}

function showTips(area, describe) {
  const tip = byId("tip");
  area.onpointerleave = () => (tip.hidden = true);
  area.onpointermove = (event) => {
    tip.textContent = describe(event) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
  };
}

const classColour = (index) => `hsl(${(220 + index * 137.5) % 360} 50% 48%)`;
const rankLabel = (one) => `rank${one.ranks.length > 1 ? "s" : ""} ${one.label}`;
const chooser = byId("ranks");
const chosenClass = () => data.classes[chooser.selectedIndex];

function showHeader() {
  document.title = `Meshpass plan: ${data.title}`;
  byId("title").textContent = data.title;
  for (const [label, text] of data.headline) {
    byId("headline").append(element("div", {}, element("dt", {}, label), element("dd", {}, text)));
  }
  byId("warnings").append(...data.warnings.map((text) => element("p", {}, text)));
  const caveat = "Times are estimates. Memory counts tensors, and not the allocator's slack or the libraries' own.";
  byId("notes").append(...[...data.notes, caveat].map((text) => element("li", {}, text)));
  chooser.append(...data.classes.map((one) => element("option", {}, rankLabel(one))));
  const fullest = Math.max(...data.classes.map((one) => one.peak));
  chooser.selectedIndex = data.classes.findIndex((one) => one.peak === fullest);
}

function coordinates(rank, axes) {
  const named = [];
  for (const [name, length] of [...axes].reverse()) {
    named.unshift(`${name} ${rank % length}`);
    rank = Math.floor(rank / length);
  }
  return named.join(", ");
}

// The two innermost axes are a grid's rows and columns, and each position on the others gets a grid.
function showMesh() {
  const area = byId("mesh");
  const inner = data.mesh.slice(-2), outer = data.mesh.slice(0, -2);
  const product = (axes) => axes.reduce((count, [, length]) => count * length, 1);
  const perGrid = product(inner), grids = product(outer);
  const columns = Math.min(inner.at(-1)[1], inner.length > 1 ? 64 : perGrid > 64 ? 32 : 8);
  const classOf = new Map(data.classes.flatMap((one, index) => one.ranks.map((rank) => [rank, index])));
  const fits = (cell) => {
    const abreast = Math.floor(area.clientWidth / (columns * cell * 1.13 + 16));
    return abreast > 0 && Math.ceil(grids / abreast) * (Math.ceil(perGrid / columns) * cell * 1.13 + 26) <= 226;
  };
  let cell = 44;
  while (cell > 5 && !fits(cell)) cell -= 1;
  area.style.setProperty("--cell", `${cell}px`);
  const cells = new Map();
  for (let number = 0; number < grids; number++) {
    const grid = element("div", { className: "grid" });
    grid.style.gridTemplateColumns = `repeat(${columns}, auto)`;
    for (let rank = number * perGrid; rank < (number + 1) * perGrid; rank++) {
      const square = grid.appendChild(element("div", {}, cell >= 18 ? String(rank) : ""));
      square.style.background = classColour(classOf.get(rank));
      cells.set(square, rank);
    }
    area.append(element("figure", {}, element("figcaption", {}, coordinates(number, outer)), grid));
  }
  const hint = inner.length > 1 ? `rows: ${inner[0][0]}, columns: ${inner[1][0]}` : `along ${inner[0][0]}`;
  area.append(element("p", { className: "hint" }, hint));
  showTips(area, ({ target }) => {
    if (!cells.has(target)) return null;
    const rank = cells.get(target), node = Math.floor(rank / data.cluster.devices_per_node);
    return `rank ${rank} on node ${node}\n${coordinates(rank, data.mesh)}\npeak ${size(data.classes[classOf.get(rank)].peak)}`;
  });
  area.onclick = ({ target }) => {
    if (!cells.has(target)) return;
    chooser.selectedIndex = classOf.get(cells.get(target));
    chooser.dispatchEvent(new Event("change"));
  };
  const mark = () => cells.forEach((rank, square) => square.classList.toggle("chosen", classOf.get(rank) === chooser.selectedIndex));
  chooser.addEventListener("change", mark);
  mark();
}

function sheetSection(folded, unfolded) {
  const filter = element("input", { type: "search", placeholder: "filter", ariaLabel: `Filter ${folded.title}` });
  const every = element("input", { type: "checkbox" });
  const area = element("div", { className: "sheet" });
  const row = (tag, cells) => element("tr", {}, ...cells.map((text, column) =>
    element(tag, { className: folded.columns[column].startsWith(">") ? "number" : "" }, text)));

  function draw() {
    const wanted = filter.value.toLowerCase();
    const rows = (every.checked ? unfolded : folded).rows.filter((cells) => cells.join(" ").toLowerCase().includes(wanted));
    const table = element("table", {}, row("th", folded.columns.map((title) => title.replace(/^>/, ""))));
    const more = element("button", { onclick: extend });
    function extend() {
      table.append(...rows.splice(0, ROWS_AT_ONCE).map((cells) => row("td", cells)));
      Object.assign(more, { hidden: !rows.length, textContent: `Show more of the other ${rows.length} rows` });
    }
    extend();
    area.replaceChildren(...(folded.rows.length ? [table, more] : [folded.if_empty]));
  }

  filter.oninput = every.onchange = draw;
  draw();
  const controls = element("span");
  if (unfolded.rows.length > folded.rows.length) controls.append(element("label", {}, every, " every layer"));
  if (unfolded.rows.length > 12) controls.append(filter);
  return element("section", {}, element("h2", {}, folded.title, controls), area);
}

showHeader();
showMesh();
byId("sheets").append(...data.folded.map((sheet, index) => sheetSection(sheet, data.unfolded[index])));
