// Draws the figures, and lists the chosen cell's documents. Users' text is only ever set as textContent.
"use strict";

const readJson = (id) => JSON.parse(document.getElementById(id).textContent);
const specs = readJson("figure-specs");
const { cells, documents } = readJson("cell-documents");
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const SPECIMEN = "Science, literature and travel: the mean of 12 bins";
const HELVETICA_WIDTHS = { normal: 2201, bold: 2356 }; // of the specimen, at 100px
const drawings = new Map(); // by chart, a promise of the function that chooses one of its bins

function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  if (className) element.className = className;
  return element;
}

function listDocuments(panel, cell) {
  const list = panel.querySelector(".list");
  list.replaceChildren();
  panel.querySelector(".chosen-cell").textContent = `${cell.row} × ${cell.column}: ${cell.detail}`;
  const own = cells.filter(([benchmark, bin]) => benchmark === panel.dataset.benchmark && bin === cell.bin);
  for (const [wanted, title] of [["top", "Most supporting"], ["bottom", "Most opposing"]]) {
    add(list, "h4", title);
    const found = own.filter(([, , side]) => side === wanted);
    if (!found.length) add(list, "p", "None.", "note");
    for (const [, , side, score, position, copy] of found) {
      const [id, url, excerpt] = documents[position];
      const article = add(list, "article", "", side);
      if (copy) add(article, "p", `Contaminated: it holds a benchmark ${copy}.`, "copy");
      add(article, "p", excerpt, "excerpt");
      add(article, "p", [score, id, url].filter(Boolean).join(" · "), "note");
    }
  }
  list.scrollTop = 0;
}

// The two lists hold the choice. A click, a tap and the arrow keys all go through them.
function explore(chart, view, panel) {
  // A cell may be painted in several layers; the last one is on top.
  const marks = new Map([...chart.querySelectorAll(".mark-rect path")].map((mark) => [mark.__data__.datum.bin, mark]));
  const cellOf = (bin) => marks.get(bin).__data__.datum;
  const [rows, columns] = panel.querySelectorAll("select");
  for (const [select, scale] of [[rows, "y"], [columns, "x"]]) {
    for (const name of view.scale(scale).domain()) add(select, "option", name);
    select.hidden = select.length === 1;
  }
  const show = () => {
    const bin = rows.selectedIndex * columns.length + columns.selectedIndex + 1;
    chart.querySelector(".chosen")?.classList.remove("chosen");
    marks.get(bin).classList.add("chosen");
    listDocuments(panel, cellOf(bin));
  };
  const choose = (bin) => {
    rows.selectedIndex = Math.floor((bin - 1) / columns.length);
    columns.selectedIndex = (bin - 1) % columns.length;
    show();
  };
  const reveal = () => panel.scrollIntoView({ block: "nearest" });
  panel.addEventListener("change", show);
  view.addEventListener("click", (event, item) => {
    if (!item?.datum?.bin) return;
    choose(item.datum.bin);
    reveal();
  });
  chart.addEventListener("keydown", (event) => {
    if (!(event.key in STEPS || event.key === "Enter") || event.altKey || event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    [rows, columns].forEach((select, axis) => {
      const next = select.selectedIndex + (STEPS[event.key]?.[axis] ?? 0);
      select.selectedIndex = Math.min(Math.max(next, 0), select.length - 1);
    });
    show();
    reveal();
  });
  const rank = (cell) => (cell.value === null ? -Infinity : cell.value + 1000 * (cell.marked && cell.value > 0));
  choose([...marks.keys()].map(cellOf).reduce((best, cell) => (rank(cell) > rank(best) ? cell : best)).bin);
  return choose;
}

// How many times as wide as Helvetica, for which the figures are laid out, the font at hand is.
function widening(font) {
  const context = document.createElement("canvas").getContext("2d");
  const ratios = Object.entries(HELVETICA_WIDTHS).map(([weight, width]) => {
    context.font = `${weight} 100px ${font}`;
    return context.measureText(SPECIMEN).width / width;
  });
  return Math.max(1, ...ratios);
}

async function render(chart) {
  const spec = specs[chart.dataset.figure];
  const { view } = await vegaEmbed(chart, spec, { actions: false, renderer: "svg" });
  // It scales to the page as far as it stays legible, and scrolls beyond that. Wider letters may shrink further.
  const svg = chart.querySelector("svg");
  const width = Number(svg.getAttribute("width"));
  Object.assign(svg.style, { minWidth: `${(0.7 * width) / widening(spec.config.font)}px`, maxWidth: `${1.2 * width}px` });
  const panel = chart.parentElement.querySelector(".documents");
  const choose = panel && explore(chart, view, panel);
  chart.dataset.state = "drawn";
  return choose;
}

function draw(chart) {
  if (!drawings.has(chart)) drawings.set(chart, render(chart).catch(console.error));
  return drawings.get(chart);
}

// One after another, so that the answer can be read at once. A folded figure waits until it is opened.
async function drawVisible() {
  for (const chart of document.querySelectorAll(".chart")) {
    if (chart.closest("details:not([open])") || drawings.has(chart)) continue;
    await draw(chart);
    await new Promise((resolve) => setTimeout(resolve));
  }
}

// A verdict's link opens its benchmark's map. A region's goes on to its strongest cell.
document.getElementById("answer").addEventListener("click", async (event) => {
  const link = event.target.closest("a");
  if (!link) return;
  const fold = document.getElementById(link.hash.slice(1));
  fold.open = true;
  const chart = fold.querySelector(".explored .chart");
  if (!chart || !link.dataset.bin) return;
  event.preventDefault();
  await drawVisible();
  (await draw(chart))(Number(link.dataset.bin));
  chart.focus({ preventScroll: true });
  chart.parentElement.scrollIntoView({ block: "end" });
});

document.addEventListener("toggle", drawVisible, true);
drawVisible();
