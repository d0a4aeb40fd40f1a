// What all the plotly charts share: theme, axes and escaping.

const colourProbe = document.body.appendChild(element("i", { hidden: true }));

// A colour of page.css, resolved for the current theme.
function themed(name) {
  colourProbe.style.color = `var(--${name})`;
  return getComputedStyle(colourProbe).color;
}

// plotly reads tags and entities in its labels, links included.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const tooltip = (title, ...lines) => [`<b>${plain(title)}</b>`, ...lines.filter(Boolean).map(plain)].join("<br>");

function axis(title, more = {}) {
  return {
    title: { text: title, standoff: 10, font: { size: 12 } },
    type: "linear",
    rangemode: "tozero",
    tickformat: ",.6~r",
    gridcolor: themed("grid"),
    zerolinecolor: themed("line"),
    ticklabelstandoff: 4,
    automargin: true,
    ...more,
  };
}

// Logarithmic where a linear axis would flatten all but the highest values.
function latencyAxis(name, values, more = {}) {
  const log = Math.min(...values) > 0 && Math.max(...values) > 30 * Math.min(...values);
  // Where there is room for only a few ticks, those at 2 and 5 would run into each other.
  const decades = more.nticks && { dtick: Math.ceil(Math.log10(Math.max(...values) / Math.min(...values)) / more.nticks) };
  return axis(`${name} (ms${log ? ", log scale" : ""})`, { ...more, ...(log && { type: "log", ...decades }) });
}

function engineTrace(index, more) {
  const { label, shape, colour, dash } = data.styles[index];
  const color = themed(colour);
  return {
    name: plain(label),
    mode: "lines+markers",
    line: { color, width: 2, dash },
    marker: { color, symbol: shape, size: 10, line: { color: themed("card"), width: 1 } },
    hoverinfo: "text",
    cliponaxis: false,
    ...more,
  };
}

// A chart's zoom is in the URL as zoom-ID=x0,x1,y0,y1, in plotly's units. Any other value is ignored.
function zoomed(id, { xaxis, yaxis }) {
  const ends = selection.get(`zoom-${id}`)?.split(",") ?? [];
  const read = (axis, texts) => texts.map((text) => (axis.type === "date" ? Date.parse(text) && text : parseFloat(text)));
  const [x, y] = [read(xaxis, ends.slice(0, 2)), read(yaxis, ends.slice(2))];
  if (ends.length !== 4 || [...x, ...y].some((end) => typeof end === "number" && !Number.isFinite(end))) return null;
  return { xaxis: { ...xaxis, range: x, autorange: false }, yaxis: { ...yaxis, range: y, autorange: false } };
}

// A zoom belongs to what the chart showed, so it ends when the section shows something else.
function forgetZoom(section) {
  for (const { id } of byId(section).querySelectorAll(".plot")) selection.delete(`zoom-${id}`);
}

function followZoom(node, isZoomed) {
  const section = node.closest("section").id;
  const remember = (zoom) => {
    select(`zoom-${node.id}`, zoom);
    select("at", section);
    node.zoomOut.hidden = !zoom;
  };
  if (!node.zoomOut) {
    const zoomOut = () => {
      remember("");
      redraw(section);
    };
    node.zoomOut = node.appendChild(element("button", { type: "button", className: "zoom-out", onclick: zoomOut }, "Zoom out"));
    node.on("plotly_doubleclick", zoomOut);
    node.on("plotly_relayout", (change) => {
      if (!Object.keys(change).some((key) => key.includes(".range"))) return;
      const ends = [...node.layout.xaxis.range, ...node.layout.yaxis.range];
      remember(ends.map((end) => (typeof end === "number" ? +end.toPrecision(7) : end)).join(","));
    });
  }
  node.zoomOut.hidden = !isZoomed;
}

// Draws in the element with that id. `empty` is said in place of a chart with nothing in it.
function plot(id, traces, layout, empty = "") {
  const node = byId(id);
  const blank = !traces.some((trace) => trace.y.some(known));
  const zoom = !blank && zoomed(id, layout);
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: themed("muted") };
  Plotly.react(node, traces, {
    font,
    width: node.clientWidth,
    height: node.clientHeight,
    margin: { l: 48, r: 14, t: 12, b: 44 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: themed("card"), bordercolor: themed("line"), align: "left", font: { ...font, color: themed("ink") } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must be able to scroll the page
    ...layout,
    ...zoom,
    ...(blank && {
      xaxis: { visible: false },
      yaxis: { visible: false },
      annotations: [{ text: empty, xref: "paper", yref: "paper", x: 0.5, y: 0.5, showarrow: false, font: { size: 14 } }],
      shapes: [],
    }),
  }, { displayModeBar: false, doubleClick: false, showTips: false });
  followZoom(node, zoom);
  return node;
}

const legendEntry = (className, colour, text) => element("span", {}, swatch(className, colour), text);
