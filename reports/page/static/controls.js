// The page's data, the selection that lives in the URL, and the controls bound to it.
// The scripts only select, filter and draw: every figure, ratio and verdict arrives computed.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const unique = (items) => [...new Set(items)];
const highest = (items, score) => items.toSorted((a, b) => score(b) - score(a))[0];
const known = (value) => value !== null && value !== undefined;

// In the fragment, since a query would break the signature of a signed link to the page.
let selection = new URLSearchParams(location.hash.slice(1));

function record(method, state) {
  try {
    history[method](state, "", `#${selection}`);
  } catch {
    // A sandboxed frame may not change its URL; the selection still holds.
  }
}

function select(name, value) {
  if (value === "") selection.delete(name);
  else selection.set(name, value);
  record("replaceState", null);
}

// A jump is a step in the browser's history, so Back returns to the place from which it was made.
function goTo(id, change = () => {}) {
  record("replaceState", { scrollY });
  record("pushState", null);
  change();
  select("at", id);
  byId(id).scrollIntoView();
  byId(id).focus({ preventScroll: true });
}

// Fills a <select> with [value, text] pairs, or plain values, and returns the one that is selected.
function choose(name, choices, fallback) {
  const control = document.querySelector(`select[name="${name}"]`);
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  const values = pairs.map(([value]) => value);
  if (control.filledWith !== JSON.stringify(pairs)) {
    control.filledWith = JSON.stringify(pairs);
    control.replaceChildren(...pairs.map(([value, text]) => new Option(text, value)));
  }
  const chosen = [selection.get(name), fallback, values[0]].find((value) => values.includes(value));
  control.value = chosen;
  (control.closest("label") ?? control).hidden = pairs.length < 2;
  return chosen;
}

// One <select> for each field, each offering what the ones before it leave. Returns the items that match all.
function narrow(items, prefix, fields, opening = items[0]) {
  return fields.reduce((left, field) => {
    const chosen = choose(prefix + field, unique(left.map((item) => item[field])), opening[field]);
    return left.filter((item) => item[field] === chosen);
  }, items);
}

// Strings become text nodes, so nothing from the results is ever parsed as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function swatch(className, colour) {
  const node = element("i", { className });
  node.style.setProperty("--c", `var(--${colour})`);
  return node;
}

function engineName(index) {
  const { name, detail, shape, colour } = data.styles[index];
  return element("span", { className: "engine" }, swatch(`mark ${shape}`, colour), element("span", {}, name, ...(detail ? [" ", element("small", {}, detail)] : [])));
}

const tagsOf = (cell) =>
  cell.tags.flatMap((tag) => [" ", element("span", { className: `tag ${tag === "invalid" ? "bad" : "warn"}` }, tag)]);

const figureOf = (cell, path) => cell.figures[data.paths.indexOf(path)] ?? null;
const throughputOf = (cell) => figureOf(cell, cell.task ? "inputs_per_s" : "output_tokens_per_s");
const intervalOf = (cell, path) => cell.intervals[data.paths.indexOf(path)] ?? null;

function format(value) {
  if (!known(value)) return "-";
  const digits = Math.abs(value) >= 99.95 ? { maximumFractionDigits: 0 } : { minimumSignificantDigits: 3, maximumSignificantDigits: 3 };
  return value.toLocaleString("en-US", digits);
}
