// Indexes the embedded traces at the selected cells, and fills the embedded figures with them.
// Python has computed every vertex, extent and text. The URL's fragment is the whole state.
"use strict";
const content = JSON.parse(document.getElementById("content").textContent);
const [controls, cards, notes, caveats, overview] = ["controls", "cards", "notes", "caveats", "overview"].map((id) => document.getElementById(id));
const LIMIT_KEYS = ["xlim", "ylim"], [SINGLE_COLOUR, SHARED_COLOUR, LEGEND_COLOUR] = content.colours;
let embedded = { variant: null, figures: [], legends: [], views: [] };

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function throwError(message) {
  throw new Error(message);
}

// Returns the values of an embedded array at `cell`, along its last dimension if that is not the cell's.
function readArray(key, cell) {
  const array = content.arrays[key];
  array.values ??= new Float64Array(Uint8Array.from(atob(array.base64), (c) => c.charCodeAt(0)).buffer);
  const start = array.dims.reduce((offset, dim, axis) => offset * array.shape[axis] + (cell[dim] ?? 0), 0);
  const values = [...array.values.subarray(start, start + (array.dims.at(-1) === "vertex" ? array.shape.at(-1) : 1))];
  return array.texts ? values.map((index) => array.texts[index]) : values;
}

const matchesLabel = (label, given) => label === given || (given.trim() !== "" && Number(label) === Number(Number(given).toPrecision(12)));

function parseLimits(key, text) {
  const ends = text.split(",").map((end) => (end.trim() ? Number(end) : NaN));
  const isValid = ends.length === 2 && ends.every(Number.isFinite) && ends[0] < ends[1];
  return isValid ? ends : throwError(`${key} = ${text}: give a low and a high number, such as 1e-4,1.`);
}

// The counterpart of View.select. Without `strict`, it ignores what the view does not have.
function select(name, query, strict) {
  const view = content.views[name] ?? throwError(`This report has no view ${name}.`);
  const reject = (message) => (strict ? throwError(message) : undefined);
  const options = {};
  for (const [key, option] of Object.entries(view.options)) {
    const values = option.choices.length ? option.choices : [true, false], given = query.get(key) ?? String(option.default);
    options[key] = values.find((value) => String(value).toLowerCase() === given.toLowerCase()) ??
      reject(`${key} = ${given}: use one of ${values.join(", ")}.`) ?? option.default;
  }
  const variant = view.variants[Object.keys(options).filter((key) => !view.options[key].toggles_layers).map((key) => options[key]).join().toLowerCase()];
  for (const [key, value] of query) {
    if (key in variant.pinned) matchesLabel(variant.pinned[key], value) || reject(`${key} = ${value} is not in this report.`);
    else if (!["view", "store", "overlay", "show", ...LIMIT_KEYS, ...Object.keys(options), ...variant.dims].includes(key)) reject(`This view has no "${key}".`);
  }
  const findIndices = (dim, values) => values.flatMap((value) => {
    const index = content.dimensions[dim].labels.findIndex((label) => matchesLabel(label, value));
    return index >= 0 ? index : reject(`${dim} = ${value} is not in this report.`) ?? [];
  });
  const listed = variant.dims.find((dim) => query.getAll(dim).length > 1), requested = query.get("overlay") ?? listed;
  const isKnown = [...variant.dims, "none"].includes(requested);
  if (requested && !isKnown) reject(`overlay = ${requested}: use one of ${[...variant.dims, "none"].join(", ")}.`);
  const overlay = isKnown ? requested : variant.overlays.find((dim) => !(strict && query.has(dim))) ?? "none";
  const cell = {};
  for (const dim of variant.dims.filter((each) => each !== overlay)) {
    if (query.getAll(dim).length > 1) reject(`Only the overlaid dimension takes several values, not ${dim}.`);
    cell[dim] = findIndices(dim, query.getAll(dim))[0] ?? content.dimensions[dim].default_index;
  }
  let members = [];
  if (overlay !== "none") {
    members = [...new Set(findIndices(overlay, requested && !isKnown ? [] : query.getAll(listed ?? "show")))].sort((a, b) => a - b);
    if (members.length > content.max_overlaid) throwError(`At most ${content.max_overlaid} values can be overlaid; show fewer.`);
    if (!members.length) members = content.dimensions[overlay].default_members;
  }
  const limits = Object.fromEntries(LIMIT_KEYS.filter((key) => query.get(key)).map((key) => [key, parseLimits(key, query.get(key))]));
  return { name, view, variant, options, overlay, members, cell, limits };
}

function formatQuery({ name, options, overlay, members, cell, limits }) {
  const getLabel = (dim, index) => content.dimensions[dim].labels[index];
  return new URLSearchParams([
    ["view", name], ...Object.entries(cell).map(([dim, index]) => [dim, getLabel(dim, index)]), ["overlay", overlay],
    ...members.map((index) => ["show", getLabel(overlay, index)]), ...Object.entries({ ...options, ...limits }),
  ]);
}

// The counterpart of Dashboard.apply_setting. Returns the fragment that a click leads to.
function applyClick(selection, key, values) {
  const { name, view, overlay, members } = selection, query = formatQuery(selection), next = key === "view" ? content.views[values[0]] : view;
  if (overlay !== "none") {
    const { labels, default_index: index } = content.dimensions[overlay];
    query.set(overlay, labels[members.includes(index) ? index : members[0]]);
  }
  for (const stale of [key, ...content.dependent_keys[key] ?? [], ...next?.stale_keys[name] ?? []]) query.delete(stale);
  for (const value of values) query.append(key, value);
  return next && !LIMIT_KEYS.includes(key) ? formatQuery(select(query.get("view"), query, false)) : query;
}

function listMembers(dims, { overlay, members, cell }) {
  if (!dims.includes(overlay)) return [{ name: "", colour: overlay === "none" ? SINGLE_COLOUR : SHARED_COLOUR, cell }];
  const { names, colours } = content.dimensions[overlay];
  return members.map((index) => ({ name: names[index], colour: colours[index], cell: { ...cell, [overlay]: index } }));
}

function listSeries(layer, selection) {
  return listMembers(layer.cell_dims, selection).slice(0, layer.mark === "mesh" ? 1 : undefined).map(({ name, colour, cell }) => {
    const arrays = Object.fromEntries(Object.entries(layer.arrays).map(([key, array]) => [key, readArray(array, cell)]));
    const { x, y } = arrays, isDrawn = (_, i) => !Number.isNaN(x[i] + y[i]);
    if (layer.shape === "band") Object.assign(arrays, { x: x.filter(isDrawn), y: y.filter(isDrawn) });
    return { ...arrays, name, colour: (!name && layer.colour) || colour, label: arrays.label[0] };
  });
}

function combineExtents(extents, isLog) {
  const ends = extents.flat().filter((end) => !Number.isNaN(end)).map((end) => (isLog ? Math.log10(end) : end));
  if (!ends.length) return null;
  const low = Math.min(...ends), high = Math.max(...ends);
  const margin = high - low > 1e-6 * (Math.abs(high) + !isLog) ? content.margin * (high - low) : 0.5;
  return [low - margin, high + margin].map((end) => (isLog ? 10 ** end : end));
}

function setLimits(range, key, limits, isLog, resetsZoom) {
  if (!limits) return;
  if (isLog && limits[0] <= 0) throwError(`${key}: the axis is logarithmic, so give limits above 0.`);
  const isZoomed = range.reset_start != null && (range.start !== range.reset_start || range.end !== range.reset_end);
  range.setv({ reset_start: limits[0], reset_end: limits[1] });
  if (resetsZoom || !isZoomed) range.setv({ start: limits[0], end: limits[1] });
}

// Fills `figure` and returns the entries of its legend, as [mark, colour, text].
function fillFigure(figure, plot, selection, limits, resetsZoom) {
  const layers = plot.layers.map((layer) => (selection.options[layer.switch] ?? true ? listSeries(layer, selection) : [])), all = layers.flat();
  const getYLimits = (series) => combineExtents(series.map((each) => each.y_extent), plot.log_y);
  const ylim = limits.ylim || getYLimits(all.filter((each) => each.is_bounded[0])) || getYLimits(all);
  const xlim = limits.xlim ?? combineExtents(all.map((each) => each.x_extent), plot.log_x);
  setLimits(figure.x_range, "xlim", !plot.is_stacked && xlim, plot.log_x, resetsZoom);
  setLimits(figure.y_range, "ylim", ylim, plot.log_y, resetsZoom);
  const members = [], entries = [];
  plot.layers.forEach((layer, index) => {
    const series = layers[index].filter((each) => each.label), source = figure.renderers[index].data_source;
    const getColumn = (key) => (["path", "band"].includes(layer.shape) ? series.map((each) => each[key]) :
      series.flatMap((each) => (key in layer.arrays ? each[key] : each.y.map(() => each[key]))));
    source.data = Object.fromEntries(source.columns().map((key) => [key, getColumn(key)]));
    figure.renderers[index].visible = series.length > 0;
    for (const { name, colour, label } of series) {
      if (name && layer.mark !== "mesh") members.push(["line", colour, name]);
      if (layer.legend_mode === "series") entries.push([layer.mark, colour, [name, label].filter(Boolean).join(": ")]);
      else if (layer.legend_mode) entries.push([layer.mark, name ? LEGEND_COLOUR : colour, layer.name]);
    }
  });
  return [...new Map([...members, ...entries].map((entry) => [entry.join(), entry])).values()];
}

function listNotes(selection) {
  return selection.variant.notes.filter(([, hiddenBy]) => !selection.options[hiddenBy]).flatMap(([key]) => {
    const groups = Map.groupBy(listMembers(content.arrays[key].dims, selection), ({ cell }) => readArray(key, cell)[0]);
    return [...groups].filter(([text]) => text).map(([text, members]) => (groups.size === 1 ? text : `${members.map(({ name }) => name).join(", ")}: ${text}`));
  });
}

function createControls(selection) {
  const { view, variant, options, overlay, members, cell, limits } = selection;
  const navigate = (key, values) => { location.hash = applyClick(selection, key, values); };
  const createSelect = (key, title, value, values, names = values) => createElement("label", {}, title,
    createElement("select", { name: key, onchange: (event) => navigate(key, [event.target.value]) },
      ...values.map((each, i) => createElement("option", { value: each, selected: each === value }, names[i]))));
  const createCheckbox = (title, properties) => createElement("label", {}, createElement("input", { type: "checkbox", ...properties }), title);
  const dims = variant.dims.filter((dim) => content.dimensions[dim].labels.length > 1), isFull = members.length >= content.max_overlaid;
  const elements = Object.entries(view.options).filter(([, option]) => option.choices.length > 1)
    .map(([key, option]) => createSelect(key, option.label, options[key], option.choices));
  for (const dim of dims) {
    const { title, labels, short_names: names } = content.dimensions[dim];
    const toggle = (i) => navigate("show", labels.filter((_, j) => members.includes(j) !== (i === j)));
    elements.push(dim !== overlay ? createSelect(dim, title, labels[cell[dim]], labels, names) : createElement("fieldset", {}, createElement("legend", {}, title),
      ...names.map((name, i) => createCheckbox(name, { checked: members.includes(i), disabled: isFull && !members.includes(i), onchange: () => toggle(i) }))));
  }
  if (dims.length) elements.push(createSelect("overlay", "overlay", overlay, ["none", ...dims]));
  for (const key of LIMIT_KEYS) {
    const properties = { type: "text", name: key, placeholder: "low,high", value: limits[key] ?? "", onchange: (event) => navigate(key, [event.target.value]) };
    elements.push(createElement("label", {}, `${key[0]} limits`, createElement("input", properties)));
  }
  for (const [key, option] of Object.entries(view.options).filter(([, each]) => !each.choices.length)) {
    const layers = variant.plots[0].layers.filter((layer) => layer.switch === key);
    const disabled = option.toggles_layers && !layers.some((layer) => listSeries(layer, selection).some((each) => each.label));
    elements.push(createCheckbox(option.label, { name: key, disabled, checked: options[key] && !disabled, onchange: (event) => navigate(key, [event.target.checked]) }));
  }
  return elements;
}

async function embedFigures(variant) {
  for (const view of embedded.views) view.clear();
  embedded = { variant, figures: [], legends: [], views: [] };
  cards.replaceChildren();
  for (const item of variant?.cards ?? []) {
    const target = createElement("div"), legend = createElement("div", { className: "legend" });
    cards.append(createElement("div", { className: "card" }, target, legend));
    embedded.views.push(await Bokeh.embed.embed_item(item, target));
    for (const figure of embedded.views.at(-1).roots[0].model.children) {
      embedded.figures.push(figure);
      embedded.legends.push(legend);
    }
  }
}

async function drawPlots(selection) {
  const { variant } = selection, limits = JSON.stringify(selection.limits);
  if (variant !== embedded.variant) await embedFigures(variant);
  variant.plots.forEach((plot, i) => {
    const given = Object.fromEntries(plot.limit_keys.map((key) => [key, selection.limits[key]]));
    const entries = fillFigure(embedded.figures[i], plot, selection, given, limits !== embedded.limits);
    if (!plot.is_minor) embedded.legends[i].replaceChildren(...entries.map(([mark, colour, text]) =>
      createElement("div", { className: "entry" }, createElement("span", { style: `color:${colour}`, innerHTML: content.swatches[mark] }), text)));
  });
  embedded.limits = limits;
}

async function showPage() {
  const query = new URLSearchParams(location.hash.slice(1)), name = query.get("view") ?? "overview", focused = document.activeElement?.name;
  const setItems = (list, lines) => list.replaceChildren(...lines.map((line) => createElement("li", {}, line)));
  let selection = null;
  overview.hidden = name !== "overview";
  for (const element of [controls, notes, caveats]) element.replaceChildren();
  try {
    if (name === "overview") await drawPlots(select(content.lead_view, new URLSearchParams(), true));
    else {
      selection = select(name, query, true);
      controls.replaceChildren(...createControls(selection));
      if (focused) controls.querySelector(`[name="${CSS.escape(focused)}"]`)?.focus();
      await drawPlots(selection);
      setItems(notes, listNotes(selection));
      setItems(caveats, selection.view.caveats);
    }
  } catch (error) {
    await embedFigures(null);
    const link = createElement("a", { href: `#view=${name in content.views ? name : "overview"}` }, "Start afresh");
    cards.replaceChildren(createElement("p", { className: "message" }, `${error.message} `, link));
  }
  // The overview passes on the settings that it was reached with.
  const getFragment = (key) => (selection ? applyClick(selection, "view", [key]) :
    key in content.views && name === "overview" ? formatQuery(select(key, query, false)) : `view=${key}`);
  const tabs = [["overview", "Overview"], ...Object.entries(content.views).map(([key, view]) => [key, view.title])];
  document.querySelector("nav").replaceChildren(...tabs.map(([key, title]) =>
    createElement("a", { href: `#${getFragment(key)}`, className: key === name ? "current" : "" }, title)));
}

let showing = showPage();
window.addEventListener("hashchange", () => { showing = showing.then(showPage); });
