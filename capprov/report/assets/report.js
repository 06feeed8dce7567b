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
  panel.querySelector(".chosen-cell").textContent = `${[cell.row, cell.column].filter(Boolean).join(" × ")}: ${cell.detail}`;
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

// The two lists hold the choice. A click, a tap, the arrow keys and a link all go through them.
function explore(chart, view, panel) {
  // A cell may be painted in several layers; the last one is on top.
  const marks = new Map([...chart.querySelectorAll(".mark-rect path")].map((mark) => [mark.__data__.datum.bin, mark]));
  const all = [...marks.values()].map((mark) => mark.__data__.datum).sort((first, second) => first.bin - second.bin);
  const names = [view.scale("y").domain(), [...new Set(all.map((cell) => cell.column))]];
  const lists = [...panel.querySelectorAll("select")];
  lists.forEach((select, axis) => {
    for (const name of names[axis]) add(select, "option", name);
    select.hidden = select.length === 1;
  });
  const choose = (bin) => {
    const cell = all.find((one) => one.bin === bin);
    if (!cell) return;
    [cell.row, cell.column].forEach((name, axis) => (lists[axis].selectedIndex = names[axis].indexOf(name)));
    chart.querySelector(".chosen")?.classList.remove("chosen");
    marks.get(bin).classList.add("chosen");
    listDocuments(panel, cell);
  };
  // A click is a step that the browser can go back from. Arrow keys only keep the address true.
  const visit = (bin, record) => {
    history[record](null, "", `#${chart.dataset.figure}/${bin}`);
    choose(bin);
    panel.scrollIntoView({ block: "nearest" });
  };
  const listed = (steps = [0, 0]) => {
    const [row, column] = lists.map((list, axis) => names[axis][list.selectedIndex + steps[axis]] ?? names[axis][list.selectedIndex]);
    return all.find((cell) => cell.row === row && cell.column === column).bin;
  };
  panel.addEventListener("change", () => visit(listed(), "replaceState"));
  view.addEventListener("click", (event, item) => item?.datum?.bin && visit(item.datum.bin, "pushState"));
  chart.addEventListener("keydown", (event) => {
    if (!(event.key in STEPS || event.key === "Enter") || event.altKey || event.metaKey || event.ctrlKey) return;
    event.preventDefault();
    visit(listed(STEPS[event.key]), "replaceState");
  });
  const rank = (cell) => (cell.value === null ? -Infinity : cell.value + 1000 * (cell.marked && cell.value > 0));
  choose(all.reduce((best, cell) => (rank(cell) > rank(best) ? cell : best)).bin);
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
  // Vega takes the role and name off the element that it draws in, so it gets an inner one.
  const { view } = await vegaEmbed(chart.firstElementChild, spec, { actions: false, renderer: "svg" });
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

// An address such as #trust or #map-NAME/17 opens that part of the page, and chooses that cell.
async function follow() {
  const [id, bin] = location.hash.slice(1).split("/");
  const part = document.getElementById(id);
  if (!part) return;
  const fold = part.closest("details") ?? part.querySelector(":scope > details");
  for (let outer = fold; outer; outer = outer.parentElement.closest("details")) outer.open = true;
  await drawVisible();
  const chart = bin && part.querySelector(".explored .chart");
  if (!chart) return part.scrollIntoView();
  (await draw(chart))(Number(bin));
  chart.focus({ preventScroll: true });
  chart.parentElement.scrollIntoView({ block: "end" });
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("a")?.hash === location.hash) follow();
  if (target.matches(".copyable button")) {
    getSelection().selectAllChildren(target.previousElementSibling);
    target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
});

// The copy of the page beside a store ends with the arguments that name its study.
document.addEventListener("DOMContentLoaded", () => {
  const study = document.getElementById("study-arguments")?.content.textContent ?? " STUDY";
  for (const element of document.querySelectorAll(".copyable code, .advice")) {
    element.textContent = element.textContent.replace(/(capprov \w+) STUDY/, (whole, command) => command + study);
  }
});

addEventListener("hashchange", follow);
document.addEventListener("toggle", drawVisible, true);
drawVisible().then(follow);
