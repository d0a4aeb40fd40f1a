// Sorting and filtering the table of all cells. Each cell is one <tbody>: its figures, then its details.

const cellTable = byId("cell-table");
const cellRows = [...(cellTable?.tBodies ?? [])];
const cellHeads = [...(cellTable?.tHead.rows[0].cells ?? [])];
const collator = new Intl.Collator("en", { numeric: true });
const settingOf = (cell) => data.styles[cell.style].label;
const hasSettings = data.cells.some((cell) => settingOf(cell) !== cell.engine);
// What each filter offers of a cell. A value matches as a whole, never as a part of another.
const FACETS = {
  engine: (cell) => [cell.engine],
  setting: (cell) => (hasSettings ? [settingOf(cell)] : []),
  model: (cell) => [cell.model],
  hardware: (cell) => [cell.hardware],
  workload: (cell) => [cell.workload],
  load: (cell) => [cell.load],
  verdict: (cell) => [cell.verdict, ...cell.tags.map((tag) => tag.replace(/^[\d,]+ lost$/, "lost requests"))],
};

function sortedRows(column, sign) {
  if (column < 0) return cellRows;
  const numeric = cellHeads[column].classList.contains("number");
  const keyed = cellRows.map((row) => {
    const cell = row.rows[0].cells[column];
    return { row, key: numeric ? cell.dataset.value : (cell.querySelector(".engine") ?? cell).textContent.trim() };
  });
  const measured = keyed.filter(({ key }) => known(key));
  measured.sort((a, b) => sign * (numeric ? a.key - b.key : collator.compare(a.key, b.key)));
  return [...measured, ...keyed.filter(({ key }) => !known(key))].map(({ row }) => row);
}

function drawTable() {
  const column = cellHeads.findIndex((head) => head.dataset.key === selection.get("sort"));
  const order = selection.get("order") === "descending" ? "descending" : "ascending";
  cellHeads.forEach((head, index) => (head.ariaSort = index === column ? order : null));
  const wanted = sortedRows(column, order === "ascending" ? 1 : -1);
  if (wanted.some((row, index) => row !== cellTable.tBodies[index])) cellTable.append(...wanted);

  const chosen = Object.entries(FACETS).map(([facet, valuesOf]) => {
    const values = unique(data.cells.flatMap(valuesOf));
    const offered = values.length > 1 ? values.toSorted(collator.compare) : [];
    return [choose(`only-${facet}`, [["", "All"], ...offered]), valuesOf];
  }).filter(([value]) => value);
  cellRows.forEach((row, index) => (row.hidden = !chosen.every(([value, valuesOf]) => valuesOf(data.cells[index]).includes(value))));
  byId("cells-clear").hidden = !chosen.length;
  byId("cell-count").textContent = `${cellRows.filter((row) => !row.hidden).length} of ${cellRows.length} cells`;
}

byId("cells-clear")?.addEventListener("click", () => {
  for (const facet of Object.keys(FACETS)) select(`only-${facet}`, "");
  drawTable();
});

for (const head of cellHeads.filter((head) => head.dataset.key)) {
  const button = element("button", { type: "button" }, ...head.childNodes);
  head.append(button);
  head.onclick = () => {
    select("order", head.ariaSort === "ascending" ? "descending" : "");
    select("sort", head.dataset.key);
    drawTable();
  };
}
