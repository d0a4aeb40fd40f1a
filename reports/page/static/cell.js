// One cell: its latency distributions, its requests over time, and what the server reported meanwhile.

const TIME_AXIS = "Time since the trial began (s)";

// A chart's <figure> is there only when the chart has data.
function reveal(id, present) {
  byId(id).closest("figure").hidden = !present;
  return present;
}

function drawDistributions(cell, color) {
  const present = data.distributions.filter(({ path }) => reveal(`cell-${path}`, path in cell.detail.distributions));
  for (const { path, name } of present) {
    const { n, x } = cell.detail.distributions[path];
    const y = data.quantiles;
    const hovertext = x.map((value, index) => tooltip(`p${y[index]}`, `${format(value)} ms`));
    byId(`cell-${path}-n`).textContent = `median ${format(x[y.indexOf(50)])} ms, n = ${n.toLocaleString("en-US")}`;
    plot(`cell-${path}`, [{ name, x, y, hovertext, hoverinfo: "text", mode: "lines", line: { color, width: 2 } }], {
      xaxis: latencyAxis(name, x, { rangemode: "normal", nticks: 4 }),
      yaxis: axis("At or below (%)", { range: [0, 103], dtick: 25 }),
    });
  }
}

function drawTimeline({ number, due, sent, first, ended, kind, total, streamed }, colour, xaxis, shapes) {
  const width = Math.max(1, Math.min(12, 190 / number.length));
  const phases = [
    ["Due, not yet sent", "ink", "measured", due, sent],
    streamed ? ["Waiting for the first token", "waiting", "measured", sent, first] : ["Waiting for the reply", colour, "measured", sent, first],
    ["Generating", colour, "measured", first, ended],
    ["Warm-up", "warm-up", "warm-up", due, ended],
    ["Failed or unfinished", "bad", "failed", due, ended],
  ];
  const traces = phases.map(([name, colour, wanted, from, to]) => {
    const drawable = (row) => known(from[row]) && known(to[row]) && (wanted === "failed" || to[row] - from[row] > 0.0015);
    const rows = [...number.keys()].filter((row) => data.requestKinds[kind[row]] === wanted && drawable(row));
    const text = (row) => tooltip(`Request ${number[row]}`, `${name}: ${from[row]} to ${to[row]} s`);
    return {
      name,
      x: rows.flatMap((row) => [from[row], to[row], null]),
      y: rows.flatMap((row) => [number[row], number[row], null]),
      hovertext: rows.flatMap((row) => [text(row), text(row), ""]),
      hoverinfo: "text",
      // A request that failed at once has no length to draw.
      mode: wanted === "failed" ? "lines+markers" : "lines",
      marker: { symbol: "x", size: rows.flatMap(() => [0, 7, 0]), opacity: 1, line: { width: 0 } },
      line: { color: themed(colour), width },
      meta: colour,
    };
  }).filter((trace) => trace.x.length);
  const yaxis = axis("Request (number)", { range: [total + 0.7 + total / 100, 0.3 - total / 100], showgrid: false, zeroline: false, ...(total < 10 && { dtick: 1 }) });
  plot("cell-timeline", traces, { xaxis, yaxis, shapes });
  byId("cell-timeline-legend").replaceChildren(...traces.map(({ meta, name }) => legendEntry("swatch", meta, name)));
  byId("cell-timeline-n").textContent =
    number.length < total ? `${number.length} of ${total.toLocaleString("en-US")} requests` : `${total} in all`;
}

function drawGauges(series, colour, xaxis, shapes) {
  const present = data.gauges.filter(({ id, lines }) => reveal(`cell-${id}`, lines.some((key) => key in series)));
  for (const { id, title, lines } of present) {
    const traces = lines.map((key, index) => ({
      name: key,
      ...series[key],
      cliponaxis: false,
      hoverinfo: "x+y",
      // Dots show how little is known where samples are few, and a sample that stands alone between two gaps.
      mode: series[key]?.x.length < 30 || series[key]?.x.includes(null) ? "lines+markers" : "lines",
      line: { color: themed(index ? "ink" : colour), width: 2, dash: index ? "dot" : "solid" },
    })).filter(({ name }) => name in series);
    plot(`cell-${id}`, traces, { xaxis: { ...xaxis }, yaxis: axis(title, { range: [0, 1.15 * Math.max(0, ...traces.flatMap(({ y }) => y)) || 1] }), shapes }, "No sample fell in the<br>measured window");
    const entry = ({ name }) => (name === lines[0] ? legendEntry("swatch", colour, name) : legendEntry("swatch dotted", "ink", name));
    byId(`cell-${id}-legend`).replaceChildren(...(lines.length > 1 ? traces.filter(({ x }) => x.length).map(entry) : []));
  }
}

// All that the table of cells says in a row, so that the page holds it only once.
function factsOf(row) {
  const facts = row.querySelector(".more dl").cloneNode(true);
  const figures = [...row.querySelectorAll("td[data-value]")].map((td) => `${td.dataset.name}: ${td.firstChild.textContent}`);
  if (figures.length) facts.prepend(element("dt", {}, "Figures"), element("dd", {}, figures.join(" · ")));
  return facts;
}

function drawCell() {
  const { cells } = data;
  const several = (field) => cells.some((cell) => cell[field] !== cells[0][field]);
  const fields = ["model", "hardware"].filter(several);
  const title = (cell) => [data.styles[cell.style].label, cell.workload, cell.load, ...fields.map((field) => cell[field])].join(" · ");
  const busiest = highest(cells, (cell) => Boolean(cell.detail) * cell.ranked * throughputOf(cell));
  const id = choose("cell", cells.map((cell) => [cell.id, title(cell)]), busiest.id);
  const cell = cells.find((cell) => cell.id === id);
  const { colour } = data.styles[cell.style];
  const { timeline, series, window, repeat } = cell.detail ?? {};

  byId("cell-title").replaceChildren(
    engineName(cell.style),
    ...(cell.verdict === "valid" ? [" ", element("span", { className: "tag good" }, "valid")] : []),
    ...tagsOf(cell),
    element("small", {}, [cell.model, cell.workload, cell.load, repeat].filter(Boolean).join(" · ")),
  );
  if (byId("cell-facts").shown !== id) {
    byId("cell-facts").shown = id;
    byId("cell-facts").replaceChildren(factsOf(cellRows[cells.indexOf(cell)]));
  }
  byId("cell-no-records").hidden = Boolean(cell.detail);
  for (const figure of byId("cell").querySelectorAll("figure")) figure.hidden = !cell.detail;
  if (!cell.detail) return;
  drawDistributions(cell, themed(colour));
  const edge = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: themed("muted"), width: 1, dash: "dash" } };
  const shapes = (window ?? []).map((time) => ({ ...edge, x0: time, x1: time }));
  byId("cell-window").hidden = !window;
  drawTimeline(timeline, colour, axis(TIME_AXIS), shapes);
  drawGauges(series, colour, axis(TIME_AXIS), shapes);
}

function showCell(id) {
  goTo("cell", () => {
    forgetZoom("cell");
    select("cell", id);
    drawCell();
  });
}

for (const button of document.querySelectorAll("#cell-table button[data-cell]")) button.onclick = () => showCell(button.dataset.cell);
