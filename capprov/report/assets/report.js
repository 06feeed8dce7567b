// Draws the figures, and lists a cell's documents on a click. Users' text is only ever set as textContent.
"use strict";

const readJson = (id) => JSON.parse(document.getElementById(id).textContent);
const specs = readJson("figure-specs");
const { cells, documents } = readJson("cell-documents");

function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  if (className) element.className = className;
  return element;
}

function listDocuments(panel, cell) {
  panel.replaceChildren(panel.firstElementChild);
  add(panel, "h4", `${cell.row} × ${cell.column}`);
  add(panel, "p", cell.detail, "note");
  const own = cells.filter(([benchmark, bin]) => benchmark === panel.dataset.benchmark && bin === cell.bin);
  for (const [wanted, title] of [["top", "Most supporting"], ["bottom", "Most opposing"]]) {
    add(panel, "h5", title);
    const found = own.filter(([, , side]) => side === wanted);
    if (!found.length) add(panel, "p", "None.", "note");
    for (const [, , side, score, position, copy] of found) {
      const [id, url, excerpt] = documents[position];
      const article = add(panel, "article", "", side);
      add(article, "p", [score, id, url].filter(Boolean).join(" · "), "note");
      if (copy) add(article, "p", `Contaminated: it holds a benchmark ${copy}.`, "copy");
      add(article, "p", excerpt, "excerpt");
    }
  }
  panel.scrollTop = 0;
}

async function draw(chart) {
  if (chart.dataset.state) return;
  chart.dataset.state = "drawing";
  const { view } = await vegaEmbed(chart, specs[chart.dataset.figure], { actions: false, renderer: "svg" });
  const panel = chart.parentElement.querySelector(".documents");
  if (panel) {
    // A cell may be painted in several layers; the last one is on top.
    const marks = new Map([...chart.querySelectorAll(".mark-rect path")].map((mark) => [mark.__data__.datum.bin, mark]));
    const choose = (cell) => {
      chart.querySelector(".chosen")?.classList.remove("chosen");
      marks.get(cell.bin).classList.add("chosen");
      listDocuments(panel, cell);
    };
    view.addEventListener("click", (event, item) => item?.datum?.bin && choose(item.datum));
    const filled = [...marks.values()].map((mark) => mark.__data__.datum).filter((cell) => cell.value !== null);
    if (filled.length) choose(filled.reduce((best, cell) => (cell.value > best.value ? cell : best)));
  }
  chart.dataset.state = "drawn";
}

// One after another, so that the findings can be read at once. A folded figure waits until it is opened.
async function drawVisible() {
  for (const chart of document.querySelectorAll(".chart")) {
    if (!chart.closest("details:not([open])")) await draw(chart).catch(console.error);
    await new Promise((resolve) => setTimeout(resolve));
  }
}

// A figure that the reader scrolls to does not wait for its turn.
const watcher = new IntersectionObserver((entries) => {
  for (const entry of entries) if (entry.isIntersecting) draw(entry.target).catch(console.error);
});
document.querySelectorAll(".chart").forEach((chart) => watcher.observe(chart));
document.addEventListener("toggle", drawVisible, true);
drawVisible();
