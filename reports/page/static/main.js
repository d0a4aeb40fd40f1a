// Redraws a section when one of its controls changes, and all of them when the URL, theme or width does.

const sections = Object.entries({ tradeoff: drawTradeoff, grid: drawGrid, cell: drawCell, cells: drawTable, history: drawHistory })
  .filter(([id]) => byId(id));
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => (selection.get("theme") ?? (darkSystem.matches ? "dark" : "light")) === "dark";

const redraw = (id) => Object.fromEntries(sections)[id]();

function drawAll() {
  document.documentElement.dataset.theme = isDark() ? "dark" : "light";
  byId("theme").textContent = isDark() ? "Light" : "Dark";
  for (const [, draw] of sections) draw();
}

function followUrl() {
  selection = new URLSearchParams(location.hash.slice(1));
  drawAll();
  if (history.state) scrollTo(0, history.state.scrollY);
  else byId(selection.get("at"))?.scrollIntoView();
}

for (const [id, draw] of sections) {
  byId(id).addEventListener("input", ({ target }) => {
    forgetZoom(id);
    select(target.name, target.value);
    select("at", id);
    draw();
    if (target.closest(".limit")) byId("slo-result").scrollIntoView({ block: "nearest" });
  });
}

for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.onclick = (event) => {
    event.preventDefault(); // the jump would replace the selection
    goTo(link.hash.slice(1));
  };
}

byId("theme").onclick = () => {
  select("theme", isDark() ? "light" : "dark");
  drawAll();
};

let drawnWidth = document.body.clientWidth;
new ResizeObserver(() => {
  if (drawnWidth === document.body.clientWidth) return;
  drawnWidth = document.body.clientWidth;
  requestAnimationFrame(drawAll);
}).observe(document.body);

darkSystem.addEventListener("change", drawAll);
history.scrollRestoration = "manual";
addEventListener("popstate", followUrl);
followUrl();
