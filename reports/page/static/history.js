// One metric across runs, with the regressions that the gate found and the runs that were accepted.

function drawHistory() {
  const { runs, metrics } = data.history;
  // It opens on the latest regression.
  const latest = (runs) => Math.max(-1, ...runs);
  const opening = highest(data.history.lines, (line) => latest(Object.values(line.regressions).flat()));
  const openingPath = highest(Object.keys(opening.regressions), (path) => latest(opening.regressions[path]));
  const lines = narrow(data.history.lines, "history-", ["model", "hardware", "workload", "load"], opening);
  const offered = metrics.filter(({ path }) => lines.some((line) => path in line.values));
  const path = choose("history-metric", offered.map(({ path, name }) => [path, name]), openingPath);
  const { name, unit } = metrics.find((metric) => metric.path === path);
  const measured = lines.filter((line) => path in line.values);

  const hover = (line, run, note) => tooltip(data.styles[line.style].label, `${format(line.values[path][run])} ${unit}`, runs[run].id, note);
  const traces = measured.map((line) =>
    engineTrace(line.style, {
      x: runs.map((run) => run.time),
      y: line.values[path],
      hovertext: runs.map(({ verdict }, run) => hover(line, run, verdict)),
    }));
  const marks = [
    { name: "Regression", colour: "bad", size: 22, runsOf: (line) => line.regressions[path] ?? [] },
    { name: "Accepted as a new baseline", colour: "ink", size: 32, runsOf: (line) => line.accepted },
  ]
    .map((mark) => ({ ...mark, points: measured.flatMap((line) => mark.runsOf(line).map((run) => [line, run])) }))
    .filter(({ points }) => points.length);
  for (const { name, colour, size, points } of marks) {
    traces.push({
      name,
      x: points.map(([, run]) => runs[run].time),
      y: points.map(([line, run]) => line.values[path][run]),
      hovertext: points.map(([line, run]) => hover(line, run, name)),
      hoverinfo: "text",
      mode: "markers",
      marker: { symbol: "circle-open", size, color: themed(colour), line: { width: 2.5 } },
      cliponaxis: false,
    });
  }
  plot("history-plot", traces, {
    xaxis: axis("Start of the run (UTC)", { type: "date", tickformat: "", rangemode: "normal" }),
    yaxis: axis(`${name} (${unit})`, { rangemode: "nonnegative" }),
  });
  const [{ model, workload, load, hardware }] = lines;
  byId("history-caption").textContent = [model, workload, load, hardware].join(" · ");
  byId("history-legend").replaceChildren(
    ...unique(measured.map((line) => line.style)).map(engineName),
    ...marks.map(({ name, colour }) => element("span", { className: "engine" }, swatch("mark ring", colour), name)),
  );
}
