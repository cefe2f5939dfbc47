"use strict";

const COLUMN = { position: 0, label: 1, score: 2, status: 3, op: 4, own: 5, accumulated: 7 };
const GRAVITY = ["wrong", "model-fault", "imprecise", "unjudged", "sound"];
const UNSCORED = "n/a"; // of a node that is blamed for something that its own score does not measure
const REACH = { touch: 16, mouse: 4 }; // pixels within which a marked node is meant, and not its neighbour
const BATCH = 100; // rows; the next are made only when the reader scrolls near them
const ONE_NODE = /^#(\d+)$/;
const collator = new Intl.Collator(undefined, { numeric: true });

const isFigure = (column) => column === COLUMN.score || (column >= COLUMN.own && column <= COLUMN.accumulated);
const size = (figure) => (figure === UNSCORED ? Infinity : figure);
const wordsOf = (input) => input.value.toLowerCase().split(/\s+/);

function cellText(row, column) {
  const value = row[column];
  if (!isFigure(column) || value === UNSCORED) return String(value);
  if (value === null) return "";
  const number = Number(value); // infinity travels as a word
  if (number === 0 || !Number.isFinite(number)) return number.toLocaleString();
  const isPlain = column === COLUMN.score && number >= 0.01 && number < 1000;
  return isPlain ? number.toPrecision(3) : number.toExponential(1);
}

function comparer(column, sign) {
  if (column === COLUMN.status) return (a, b) => sign * (GRAVITY.indexOf(a[column]) - GRAVITY.indexOf(b[column]));
  if (!isFigure(column) && column !== COLUMN.position) return (a, b) => sign * collator.compare(a[column], b[column]);
  // A node without the figure goes last either way.
  return (a, b) => (a[column] === null) - (b[column] === null) || sign * (size(a[column]) - size(b[column])) || 0;
}

function setUpNodes(result) {
  const section = result.querySelector(".nodes");
  if (!section) return;
  const [data, search, count, scroller, body] = ["script", "input", "output", ".scroll", "tbody"].map((selector) =>
    section.querySelector(selector),
  );
  const heads = [...section.querySelectorAll("th")];
  const nodes = JSON.parse(data.textContent);
  const texts = new Map(nodes.map((row) => [row, row.filter((_, column) => !isFigure(column)).join(" ").toLowerCase()]));
  let sorted = nodes;
  let matches = nodes;

  function showMore() {
    for (const row of matches.slice(body.rows.length, body.rows.length + BATCH)) {
      const line = body.insertRow();
      heads.forEach((head, column) => {
        const cell = line.insertCell();
        cell.textContent = cellText(row, column);
        cell.className = column === COLUMN.status ? `status ${row[column]}` : head.className;
      });
    }
  }

  function refresh() {
    const words = wordsOf(search);
    const [, position] = ONE_NODE.exec(search.value) ?? [];
    const hasWords = (row) => words.every((word) => texts.get(row).includes(word));
    const isNamed = (row) => row[COLUMN.label] === search.value.trim();
    matches = sorted.filter(position ? (row) => row[COLUMN.position] === Number(position) : hasWords);
    matches.sort((a, b) => isNamed(b) - isNamed(a));
    count.value = `${matches.length.toLocaleString("en")} of ${nodes.length.toLocaleString("en")}`;
    body.replaceChildren();
    scroller.scrollTop = 0;
    showMore();
  }

  heads.forEach((head, column) =>
    head.addEventListener("click", () => {
      const before = head.getAttribute("aria-sort");
      const descending = before ? before === "ascending" : isFigure(column);
      heads.forEach((other) => other.removeAttribute("aria-sort"));
      head.setAttribute("aria-sort", descending ? "descending" : "ascending");
      sorted = [...nodes].sort(comparer(column, descending ? -1 : 1));
      refresh();
    }),
  );
  search.addEventListener("input", refresh);
  scroller.addEventListener("scroll", () => {
    if (scroller.scrollTop + 2 * scroller.clientHeight > scroller.scrollHeight) showMore();
  });
  const hasFindings = nodes.some((row) => row[COLUMN.status] !== "sound");
  heads[hasFindings ? COLUMN.status : COLUMN.position].click();
  setUpChart(result, nodes);
}

function setUpChart(result, nodes) {
  const plot = result.querySelector(".plot");
  if (!plot) return;
  const readout = result.querySelector(".axis output");
  const worst = nodes[plot.querySelector(".ring").dataset.node - 1];
  const marked = nodes.filter((row) => ["wrong", "model-fault"].includes(row[COLUMN.status]));

  // Many nodes may share the pixels under the pointer. The ringed one goes first, then one at fault, then the nearest.
  function nodeAt({ clientX, pointerType }) {
    const { left, width } = plot.getBoundingClientRect();
    const spacing = width / nodes.length;
    const distance = (row) => Math.abs(left + (row[COLUMN.position] - 0.5) * spacing - clientX);
    const nearest = (rows) => rows.reduce((best, row) => (distance(row) < distance(best) ? row : best));
    const reach = REACH[pointerType] ?? REACH.mouse;
    const near = [worst, ...marked].filter((row) => distance(row) <= reach);
    if (!near.length || spacing > reach) return nearest(nodes);
    return near[0] === worst && spacing < REACH.mouse ? worst : nearest(near);
  }

  let pointerType; // some browsers call every click a mouse's
  plot.style.cursor = "pointer";
  plot.addEventListener("pointerdown", (event) => ({ pointerType } = event));
  plot.addEventListener("click", ({ clientX }) => {
    go(`#${result.id}-node-${nodeAt({ clientX, pointerType })[COLUMN.position]}`);
  });
  plot.addEventListener("pointerleave", () => (readout.value = ""));
  plot.addEventListener("pointermove", (event) => {
    const row = nodeAt(event);
    const score = cellText(row, COLUMN.score) || "none";
    readout.value = `${row[COLUMN.position]}. ${row[COLUMN.label]} (${row[COLUMN.op]}): score ${score}`;
  });
}

// A sweep may hold hundreds of results, so each is set up when it is first opened.
const waiting = new Set(document.querySelectorAll(".result"));
const setUp = (result) => waiting.delete(result) && setUpNodes(result);
for (const result of waiting) {
  if (result.matches("details:not([open])")) result.addEventListener("toggle", () => setUp(result));
  else setUp(result);
}

function searchFor(input, text) {
  input.value = text;
  input.dispatchEvent(new Event("input"));
}

// Opens what an address such as #fault-3, #result-12 or #result-12-node-40 names, and gives that element.
function reveal(hash) {
  const [, id, node] = /^#?(.*?)(?:-node-(\d+))?$/.exec(hash);
  for (const input of document.querySelectorAll(".nodes input")) {
    if (ONE_NODE.test(input.value)) searchFor(input, "");
  }
  const target = id && document.getElementById(id);
  if (!target) return null;
  if (target.hidden) searchFor(document.getElementById("case-search"), "");
  target.open = true;
  setUp(target);
  const table = node && target.querySelector(".nodes");
  if (table) searchFor(table.querySelector("input"), `#${node}`);
  return table || target;
}

// On Back and Forward the browser restores the place itself. An entry of the history is new while it has no state.
function arrive({ isNew = !history.state } = {}) {
  const target = reveal(location.hash);
  history.replaceState("seen", "");
  if (!target || !isNew) return;
  const head = target.querySelector(":scope > summary") ?? Object.assign(target, { tabIndex: -1 });
  head.focus({ preventScroll: true });
  target.scrollIntoView();
}

function go(hash) {
  location.hash = hash;
  arrive({ isNew: true });
}

// In a notebook's frame a plain link would load the notebook itself.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  go(link.getAttribute("href"));
});
addEventListener("hashchange", () => arrive());
arrive();

document.getElementById("case-search")?.addEventListener("input", (event) => {
  const words = wordsOf(event.target);
  const isEmpty = (parent, children) => !parent.querySelector(`${children}:not([hidden])`);
  for (const mark of document.querySelectorAll("[data-terms]")) {
    mark.hidden = !words.every((word) => mark.dataset.terms.includes(word));
  }
  for (const row of document.querySelectorAll(".cases tbody tr")) row.hidden = isEmpty(row, "[data-terms]");
  for (const table of document.querySelectorAll(".cases")) table.hidden = isEmpty(table, "tbody tr");
  document.getElementById("no-cases").hidden = !isEmpty(document, ".cases");
});
