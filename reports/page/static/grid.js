// Ratios against a baseline over the grid of input and output lengths. A real table, so that it can be read aloud.

function heatCell(entry) {
  if (!entry) return element("td", { title: "No two cells that can be compared" });
  const [ratio, low, high, verdict, perGpu] = entry;
  const doubt = data.doubts[verdict];
  const spread = known(low) ? `${low.toFixed(2)}–${high.toFixed(2)}` : "";
  const cell = element("td", { title: [spread, doubt].filter(Boolean).join(", ") }, `${ratio.toFixed(2)}×`);
  cell.append(element("small", {}, doubt || spread), perGpu ? element("small", {}, "per GPU") : "");
  // Full colour at twice or half the baseline; none where the interval spans 1.
  const strength = doubt === "too close to call" ? 0 : Math.min(1, Math.abs(Math.log2(ratio))) ** 0.6;
  const hue = ratio > 1 ? "better" : "worse";
  cell.style.background = `color-mix(in oklab, var(--${hue}) ${Math.round(100 * strength)}%, var(--well))`;
  return cell;
}

function heatMap(grid, style, entries) {
  const length = (scope, tokens, side) => element("th", { scope }, `${tokens.toLocaleString("en-US")} ${side}`);
  const head = element("tr", {}, element("th", {}, "tokens"), ...grid.outputs.map((output) => length("col", output, "out")));
  const rows = grid.inputs.map((input) =>
    element("tr", {}, length("row", input, "in"), ...grid.outputs.map((output) => heatCell(entries[`in_out_${input}_${output}`]))));
  const table = element("table", { className: "heat" }, element("thead", {}, head), element("tbody", {}, ...rows));
  return element("figure", {}, element("figcaption", {}, engineName(style)), element("div", { className: "scroll" }, table));
}

function drawGrid() {
  const opening = highest(data.grids.filter(({ model }) => model === data.grids[0].model), (grid) => grid.busiest);
  const [grid] = narrow(data.grids, "grid-", ["model", "hardware", "load"], opening);
  const path = choose("grid-metric", grid.metrics.map(({ path, name }) => [path, name]));
  const { name, ratios } = grid.metrics.find((metric) => metric.path === path);
  const labelOf = (style) => data.styles[style].label;
  const baseline = choose("baseline", Object.keys(ratios).map(labelOf), data.baseline);
  const against = ratios[Object.keys(ratios).find((style) => labelOf(style) === baseline)];
  byId("grid-maps").replaceChildren(...Object.entries(against).map(([style, entries]) => heatMap(grid, style, entries)));
  byId("grid-caption").textContent =
    `${name}: times better than ${baseline} · ${grid.model} · ${grid.load} · ${grid.hardware}`;
}
