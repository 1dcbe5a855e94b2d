"use strict";
// Only one page of rows is ever in the document, so the table stays quick at any size.
const PAGE = 200;
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("rows").textContent);
const headers = [...document.querySelectorAll("th")];
const textOf = (cell) => (Array.isArray(cell) ? cell[1] : cell);
const collator = new Intl.Collator(undefined, { numeric: true });
const view = { column: 0, direction: 1, first: 0, chosen: null, rows };

function compare(a, b) {
  const [x, y] = [a.cells[view.column], b.cells[view.column]];
  if (x === "" || y === "") return (x === "") - (y === ""); // empty cells go last either way
  return view.direction * (Array.isArray(x) ? (x[0] > y[0]) - (x[0] < y[0]) : collator.compare(x, y));
}

function select() {
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const onlyMarked = byId("marked").checked;
  const matches = (row) => {
    row.text ??= row.cells.map(textOf).join(" ").toLowerCase();
    return (row.tone || !onlyMarked) && words.every((word) => row.text.includes(word));
  };
  view.rows = rows.filter(matches).sort(compare);
  view.first = 0;
  show();
}

function line(row) {
  const element = document.createElement("tr");
  element.className = `${row.tone} ${row.id === view.chosen ? "chosen" : ""}`;
  row.cells.forEach((cell, column) => {
    const box = element.insertCell();
    box.className = headers[column].className + (Array.isArray(cell) && cell[2] ? " bad" : "");
    box.textContent = textOf(cell);
    if (box.className === "name") box.title = cell;
  });
  return element;
}

function show() {
  const shown = view.rows.slice(view.first, view.first + PAGE);
  const [first, last, all] = [view.first + 1, view.first + shown.length, view.rows.length].map((n) => n.toLocaleString("en"));
  document.querySelector("tbody").replaceChildren(...shown.map(line));
  document.querySelector(".scroller").scrollTop = 0;
  byId("count").textContent = shown.length ? `${first} to ${last} of ${all}` : "No node matches";
  byId("previous").disabled = view.first === 0;
  byId("next").disabled = view.first + PAGE >= view.rows.length;
  byId("previous").hidden = byId("next").hidden = rows.length <= PAGE;
  headers.forEach((header) => header.removeAttribute("aria-sort"));
  headers[view.column].setAttribute("aria-sort", view.direction > 0 ? "ascending" : "descending");
}

function reveal(id) {
  byId("filter").value = "";
  byId("marked").checked = false;
  view.chosen = id;
  select();
  view.first = Math.floor(Math.max(view.rows.findIndex((row) => row.id === id), 0) / PAGE) * PAGE;
  show();
  document.querySelector("tr.chosen")?.scrollIntoView({ block: "center" });
}

headers.forEach((header, column) =>
  header.addEventListener("click", () => {
    const largestFirst = column > 0 && header.className === "number";
    view.direction = column === view.column ? -view.direction : largestFirst ? -1 : 1;
    view.column = column;
    select();
  }),
);
for (const id of ["filter", "marked"]) byId(id).addEventListener("input", select);
for (const [id, distance] of [["previous", -PAGE], ["next", PAGE]]) {
  byId(id).addEventListener("click", () => {
    view.first += distance;
    show();
  });
}
document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-node]");
  if (target) reveal(target.dataset.node);
});
select();
