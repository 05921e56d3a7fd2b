"use strict";
const all = (selector) => [...document.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const body = byId("steps").tBodies[0];

// Scrolls a pane to the element, and leaves the page itself where it is.
function reveal(element) {
  const pane = element.closest(".scroll, .plot");
  const inner = element.getBoundingClientRect(), outer = pane.getBoundingClientRect();
  if (inner.top < outer.top + 24 || inner.bottom > outer.bottom) {
    pane.scrollTop += inner.top - outer.top - outer.height / 2;
  }
  if (inner.right < outer.left || inner.left > outer.right) {
    pane.scrollLeft += inner.left - outer.left - outer.width / 2;
  }
}

function select(row) {
  for (const each of all(".selected")) each.classList.remove("selected");
  for (const each of all("aside > *")) each.hidden = true;
  for (const each of all(`[data-row="${row}"], [data-from="${row}"], [data-to="${row}"]`)) {
    each.classList.add("selected");
    if (each.dataset.row && !each.hidden) reveal(each);
  }
  const details = byId(`details-${row}`);
  details.hidden = false;
  if (details.dataset.source) byId(`source-${details.dataset.source}`).hidden = false;
}

function filter() {
  const wanted = byId("filter").value.toLowerCase(), misses = new Set();
  for (const line of body.rows) {
    if (!line.dataset.words.toLowerCase().includes(wanted)) misses.add(line.dataset.row);
    line.hidden = misses.has(line.dataset.row) || (line.classList.contains("reshape") && !byId("free").checked);
  }
  for (const each of all("svg [data-row]")) each.classList.toggle("dimmed", misses.has(each.dataset.row));
}

function sorted(column) {
  const key = (line) => line.cells[column].dataset.key ?? line.cells[column].textContent;
  return [...body.rows].sort((a, b) => key(a) - key(b) || (column === 1 ? key(a).localeCompare(key(b)) : 0));
}

document.addEventListener("click", ({ target }) => {
  const mark = target.closest("[data-row]"), heading = target.closest("th");
  if (mark) select(mark.dataset.row);
  if (heading) {
    for (const each of all("th")) each.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", "other");
    body.append(...sorted(heading.cellIndex));
  }
});
document.addEventListener("keydown", (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!move || event.altKey || event.metaKey || event.target.matches("input")) return;
  const lines = [...body.rows].filter((line) => !line.hidden);
  const next = lines[lines.findIndex((line) => line.classList.contains("selected")) + move];
  if (next) select(next.dataset.row);
});
byId("filter").addEventListener("input", filter);
byId("free").addEventListener("input", filter);
byId("zoom").addEventListener("input", ({ target }) => {
  document.body.style.setProperty("--zoom", 2 ** target.value);
});

byId("free").checked = all("tr.reshape").length <= 8;
filter();
if (body.rows.length) select(sorted(2)[0].dataset.row);
