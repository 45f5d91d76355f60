
// The IR before and after each pass. Only the lines in view are in the document.

const LINE_HEIGHT = 18, LONGEST_LINE = 2000;

async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// The longest run of lines that both programs have in the same order, as pairs of positions.
function commonLines(before, after) {
  const places = new Map();
  before.forEach((line, at) => (places.get(line) ?? places.set(line, { next: 0, all: [] }).get(line)).all.push(at));
  const tails = [];
  after.forEach((line, at) => {
    const place = places.get(line), from = place?.all[place.next++];
    if (from === undefined) return;
    let low = 0, high = tails.length;
    while (low < high) {
      const middle = (low + high) >> 1;
      if (tails[middle].from < from) low = middle + 1;
      else high = middle;
    }
    tails[low] = { from, at, previous: tails[low - 1] };
  });
  const pairs = [];
  for (let link = tails.at(-1); link; link = link.previous) pairs.push([link.from, link.at]);
  return pairs.reverse();
}

// Rows of a mark and a line's number.
function difference(before, after) {
  const rows = [];
  let old = 0, now = 0;
  for (const [from, at] of [...commonLines(before, after), [before.length, after.length]]) {
    while (old < from) rows.push(["-", before[old++]]);
    while (now < at) rows.push(["+", after[now++]]);
    if (at < after.length) rows.push([" ", after[at]]);
    old++, now++;
  }
  return rows;
}

async function showPasses() {
  if (!data.passes.length) {
    byId("ir-controls").hidden = true;
    byId("ir").replaceChildren("The passes were not recorded. Pass record_passes=True to engine.plan.");
    return;
  }
  const { lines, programs } = await unpack(data.ir);
  const view = byId("ir-window"), sheet = byId("ir-lines");
  let pass = Math.max(data.passes.findIndex(({ plugin }) => plugin), 0), rows = [];

  const programAfter = (index) => {
    const recorded = programs[index] ?? [[null, []]];
    return recorded.find(([rank]) => chosenClass().ranks.includes(rank)) ?? recorded[0];
  };

  function draw() {
    const first = Math.max(Math.floor(view.scrollTop / LINE_HEIGHT) - 20, 0);
    Object.assign(sheet.style, { height: `${rows.length * LINE_HEIGHT}px`, paddingTop: `${first * LINE_HEIGHT}px` });
    sheet.replaceChildren(...rows.slice(first, first + 70).map(([mark, number]) => {
      const text = lines[number], shown = text.length > LONGEST_LINE ? `${text.slice(0, LONGEST_LINE)} ...` : text;
      return element("div", { className: { "+": "added", "-": "removed" }[mark] ?? "" }, `${mark} ${shown}`);
    }));
  }

  function choose() {
    const [rank, after] = programAfter(pass), all = difference(programAfter(pass - 1)[1], after);
    const marks = { changes: "+-", both: "+- ", before: "- ", after: "+ " }[byId("ir-view").value];
    const wanted = byId("ir-filter").value.toLowerCase();
    rows = all.filter(([mark, number]) => marks.includes(mark) && lines[number].toLowerCase().includes(wanted));
    const count = (mark) => all.filter((row) => row[0] === mark).length.toLocaleString("en");
    const { name, plugin } = data.passes[pass];
    byId("ir-status").textContent = `${name}, of ${plugin ? `the plugin ${plugin}` : "the core"}, on ` +
      `${rank === null ? "the whole step" : `the program of rank ${rank}`}: ` +
      `${count("+")} lines added, ${count("-")} removed, ${count(" ")} kept`;
    [...byId("passes").children].forEach((button, index) => button.classList.toggle("chosen", index === pass));
    view.scrollTop = 0;
    draw();
  }

  byId("passes").append(...data.passes.map(({ name, plugin }, index) =>
    element("button", { className: plugin ? "" : "core", onclick: () => ((pass = index), choose()) }, name)));
  byId("ir-view").onchange = byId("ir-filter").oninput = choose;
  chooser.addEventListener("change", choose);
  view.onscroll = draw;
  choose();
}

showPasses();
