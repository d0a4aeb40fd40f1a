// Latency against throughput, and the SLO that filters it.

const SLO_METRICS = Object.keys(data.slo.paths);

// A comma may be the decimal mark or, as on this page, group thousands. Where it could be either, the reader must say.
function readLimit(text) {
  if (/^[1-9]\d{0,2},\d{3}$/.test(text)) return { error: `Write “${text}” as ${text.replace(",", "")} or as ${+text.replace(",", ".")}.` };
  const digits = /^[1-9]\d{0,2}(,\d{3})+(\.\d*)?$/.test(text) ? text.replaceAll(",", "") : text.replace(",", ".");
  if (/^(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(digits)) return { limit: Number(digits) };
  return { error: `“${text}” is not a number of milliseconds, such as 60.5.` };
}

// None while any of them cannot be read: an answer for the others alone would pass for the whole.
function sloLimits() {
  const errors = [];
  const limits = SLO_METRICS.flatMap((metric) => {
    const percentile = choose(`${metric}-at`, data.percentiles, "p99");
    const input = document.querySelector(`input[name="${metric}-max"]`);
    const text = selection.get(input.name) ?? "";
    if (input.value !== text) input.value = text;
    const { limit, error } = text.trim() ? readLimit(text.trim()) : {};
    input.setCustomValidity(error ?? "");
    if (error) errors.push(error);
    return known(limit) ? [{ metric, percentile, path: `${data.slo.paths[metric]}.${percentile}`, limit }] : [];
  });
  Object.assign(byId("slo-error"), { textContent: errors.join(" "), hidden: !errors.length });
  return errors.length ? [] : limits;
}

// True or false, or null where a figure is missing and no other has missed.
function meets(cell, limits) {
  // The run's own SLO was judged on the raw records, where a request that failed is a miss.
  const isRuns = limits.length > 0 && JSON.stringify(limits) === JSON.stringify(data.slo.run);
  if (isRuns && known(cell.sloMet)) return cell.sloMet;
  if (limits.some(({ path, limit }) => figureOf(cell, path) > limit)) return false;
  return limits.every(({ path }) => known(figureOf(cell, path))) || null;
}

function withInterval(cell, path, unit) {
  const interval = intervalOf(cell, path);
  return `${format(figureOf(cell, path))} ${unit}` + (interval ? ` (${interval.map(format).join(" to ")})` : "");
}

function errorBars(cells, path, color) {
  const reach = (end) => cells.map((cell) => intervalOf(cell, path) && Math.abs(intervalOf(cell, path)[end] - figureOf(cell, path)));
  const visible = cells.some((cell) => intervalOf(cell, path));
  return { type: "data", symmetric: false, arrayminus: reach(0), array: reach(1), color, thickness: 1, width: 3, visible };
}

function pointTraces(cells, x, y) {
  // A few points of one engine have room to say which load each is.
  const labelled = cells.length <= 5 && cells.every((cell) => cell.style === cells[0].style) && byId("tradeoff-plot").clientWidth > 600;
  return unique(cells.map((cell) => cell.style)).flatMap((style) => {
    const { label, shape, colour } = data.styles[style];
    const color = themed(colour);
    const points = (some) => ({
      x: some.map((cell) => figureOf(cell, x.path)),
      y: some.map((cell) => figureOf(cell, y.path)),
      ...(labelled && { mode: "lines+markers+text", text: some.map((cell) => plain(cell.load)), textposition: "top left" }),
      customdata: some.map((cell) => cell.id),
      hovertext: some.map((cell) =>
        tooltip(label, cell.load, withInterval(cell, x.path, x.unit), withInterval(cell, y.path, `ms ${y.name}`), cell.tags.join(", "))),
    });
    const own = cells.filter((cell) => cell.style === style);
    const ranked = own.filter((cell) => cell.ranked);
    const unranked = own.filter((cell) => !cell.ranked);
    return [
      engineTrace(style, { ...points(ranked), error_x: errorBars(ranked, x.path, color), error_y: errorBars(ranked, y.path, color) }),
      engineTrace(style, {
        ...points(unranked),
        name: `${plain(label)} (not ranked)`,
        mode: labelled ? "markers+text" : "markers",
        marker: { color, symbol: `${shape}-open`, size: 10, line: { width: 1.5 } },
      }),
    ].filter((trace) => trace.x.length);
  });
}

function frontTrace(cells, x, y) {
  const color = themed("muted");
  return {
    name: "Pareto front",
    x: cells.map((cell) => figureOf(cell, x.path)),
    y: cells.map((cell) => figureOf(cell, y.path)),
    mode: "lines+markers",
    line: { color, width: 8 },
    marker: { color, size: 22, opacity: 1 },
    opacity: 0.22,
    hoverinfo: "skip",
    cliponaxis: false,
  };
}

function drawLegend(cells, hidden, hasFront) {
  const toggles = unique(cells.map((cell) => cell.style)).sort((a, b) => a - b).map((style) => {
    const { label } = data.styles[style];
    const button = element("button", { type: "button", id: `toggle-${style}`, ariaPressed: String(!hidden.includes(label)) }, engineName(style));
    button.onclick = () => {
      selection.delete("hide");
      for (const other of hidden.filter((other) => other !== label)) selection.append("hide", other);
      if (!hidden.includes(label)) selection.append("hide", label);
      select("at", "tradeoff");
      drawTradeoff();
      byId(button.id).focus();
    };
    return button;
  });
  const notes = [
    hasFront && legendEntry("swatch", "line", "Pareto front"),
    cells.some((cell) => !cell.ranked) && element("span", {}, "Hollow: not ranked"),
  ];
  byId("tradeoff-legend").replaceChildren(...toggles, ...notes.filter(Boolean));
}

function drawBestRates(cells, limits) {
  byId("slo-result").hidden = !limits.length;
  const rate = (cell) => figureOf(cell, "requests_per_s");
  const rows = unique(cells.map((cell) => cell.style)).map((style) => {
    const own = cells.filter((cell) => cell.style === style && cell.ranked && known(rate(cell)));
    const passing = own.filter((cell) => meets(cell, limits));
    const unjudged = own.filter((cell) => meets(cell, limits) === null).length;
    // A growing backlog breaks any SLO in the end, and a burst starts on an idle engine: neither is a rate to plan on.
    const best = highest(passing.filter((cell) => !cell.saturated && !cell.burst), rate);
    const [, excuse] = [
      [!own.length, "No ranked cell"],
      [passing.some((cell) => cell.burst), "Met only in a one-off burst. Measure a sustained rate with --rate-type capacity"],
      [passing.length, "Met only while a backlog was growing"],
      [unjudged, `Not judged: ${unjudged} of ${own.length} loads lack the figure`],
      [true, "No measured load meets this SLO"],
    ].find(([applies]) => applies);
    const columns = best
      ? [
          element("td", { className: "number" }, format(rate(best))),
          element("td", { className: "number" }, format(throughputOf(best))),
          element("td", {}, best.load, ...tagsOf(best)),
          element("td", { className: "number" }, `${passing.length} of ${own.length - unjudged}`, unjudged ? element("small", {}, `${unjudged} not judged`) : ""),
        ]
      : [element("td", { colSpan: 4, className: "note" }, excuse)];
    return element("tr", {}, element("th", { scope: "row" }, engineName(style)), ...columns);
  });
  byId("slo-rows").replaceChildren(...rows);
}

function drawTradeoff() {
  const [panel] = narrow(data.panels, "", ["model", "workload", "hardware"]);
  const all = panel.cells.map((index) => data.cells[index]);
  const offered = (choices, suffix) =>
    choices.filter(({ path }) => all.some((cell) => known(figureOf(cell, path + suffix)))).map(({ path, name }) => [path, name]);
  const latency = choose("metric", offered(data.latencies, ".p50"));
  const percentile = choose("percentile", [...data.percentiles, "mean"]);
  const throughput = choose("throughput", offered(data.throughputs, ""), panel.throughput);
  const x = data.throughputs.find(({ path }) => path === throughput) ?? data.throughputs[0];
  const y = { path: `${latency}.${percentile}`, name: `${data.latencies.find(({ path }) => path === latency)?.name} ${percentile}` };

  const limits = sloLimits();
  const hidden = selection.getAll("hide");
  const drawable = all.filter((cell) => known(figureOf(cell, x.path)) && known(figureOf(cell, y.path)));
  const shown = drawable.filter((cell) => meets(cell, limits) !== false && !hidden.includes(data.styles[cell.style].label));
  const front = (panel.fronts[x.path]?.[data.latencyPaths.indexOf(y.path)] ?? []).map((index) => all[index]).filter((cell) => shown.includes(cell));

  const node = plot(
    "tradeoff-plot",
    [...(front.length ? [frontTrace(front, x, y)] : []), ...pointTraces(shown, x, y)],
    {
      xaxis: axis(`Throughput (${x.unit})`),
      yaxis: latencyAxis(y.name, shown.map((cell) => figureOf(cell, y.path))),
    },
    limits.length ? "No cell meets this SLO" : "No cell to show",
  );
  node.removeAllListeners("plotly_click");
  node.on("plotly_click", ({ points }) => showCell(points[0].customdata));

  const judged = all.filter((cell) => known(meets(cell, limits)));
  const count = limits.length && `${judged.filter((cell) => meets(cell, limits)).length} of ${judged.length} cells meet the SLO`;
  const unjudged = judged.length < all.length && `${all.length - judged.length} lack the figure, and are neither judged nor hidden`;
  const hint = "click a point to open its cell";
  byId("tradeoff-caption").textContent = [panel.model, panel.workload, panel.hardware, count, unjudged, hint].filter(Boolean).join(" · ");
  drawLegend(all, hidden, front.length > 0);
  drawBestRates(all, limits);
}

function setSlo(limits) {
  forgetZoom("tradeoff");
  for (const metric of SLO_METRICS) {
    const { percentile = "", limit = "" } = limits.find((each) => each.metric === metric) ?? {};
    select(`${metric}-at`, percentile);
    select(`${metric}-max`, limit);
  }
  drawTradeoff();
}

byId("slo-run")?.addEventListener("click", () => setSlo(data.slo.run));
byId("slo-clear")?.addEventListener("click", () => setSlo([]));
