"use strict";

// On a phone the table has no scroller of its own, so it starts short.
const ROWS_AT_ONCE = matchMedia("(max-width: 600px)").matches ? 25 : 1000;
const POLL_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 10000;  // for one request
const SILENCE_MILLISECONDS = 30000;  // after which the watcher is taken to be gone
const CHART_OPTIONS = { responsive: true, displayModeBar: false };
const dialog = document.querySelector("dialog");

// Strings become text nodes, so nothing from a log is ever read as markup.
function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children.flat().filter((child) => child != null));
  return made;
}

const dataOf = (holder) => JSON.parse(holder.nextElementSibling.textContent);

const main = document.querySelector("main");
const drawn = new WeakSet();  // the scripts whose data a chart shows

// Lines that the reader has hidden stay hidden.
function draw(chart, data, layout) {
  const nameOf = (trace) => trace.legendgroup ?? trace.name;
  const hidden = new Set((chart.data ?? []).filter((trace) => trace.visible === "legendonly").map(nameOf));
  const traces = data.map((trace) => (hidden.has(nameOf(trace)) ? { ...trace, visible: "legendonly" } : trace));
  Plotly.react(chart, traces, layout, CHART_OPTIONS);
}

// A chart that is folded away has no width yet, so it is drawn when it is opened.
function drawVisibleCharts() {
  for (const chart of main.querySelectorAll(".chart")) {
    if (chart.closest("details:not([open])") || drawn.has(chart.nextElementSibling)) continue;
    const isNew = !chart.data;
    const { data, layout } = dataOf(chart);
    drawn.add(chart.nextElementSibling);
    draw(chart, data, layout);
    if (isNew) chart.on("plotly_click", ({ points, event }) => openClicked(chart, points, event));
  }
}

// A click reports every point of its round, so the one nearest to the pointer is taken.
function openClicked(chart, points, event) {
  const y = event.clientY - chart.getBoundingClientRect().top;
  const distance = (point) => Math.abs(point.yaxis._offset + point.yaxis.d2p(point.y) - y);
  const point = points.toSorted((a, b) => distance(a) - distance(b))[0];
  openByName(chart, point.customdata ?? point.data.meta ?? chart.layout.meta?.rows[point.y]);
}

const runs = new Map();  // by the key of each run's element
const findClient = (key, name) => runs.get(key)?.clients.find((client) => client.name === name);

function openByName(place, name) {
  const key = place.closest(".run")?.dataset.key;
  if (findClient(key, name)) {
    history.pushState({ story: [key, name] }, "");  // so that Back closes it
    showStory();
  }
}

function showStory() {
  const [key, name] = history.state?.story ?? [];
  const client = findClient(key, name);
  if (client) openStory(client, runs.get(key));
  else dialog.close();
}

const COLUMNS = [
  { title: "client", key: (c) => c.name, cell: (c) => element("button", { className: "client" }, c.name) },
  { title: "state", key: (c) => c.rank, cell: (c) => element("span", { className: c.tone }, c.state) },
  { title: "band", key: (c) => c.band, cell: (c) => c.bandText },
  { title: "label skew", key: (c) => c.skew, cell: (c) => c.skewText },
  { title: "NMI on predictions", key: (c) => c.predictionNmi, cell: (c) => c.predictionNmiText, className: "wide" },
  { title: "NMI on features", key: (c) => c.nmi, cell: (c) => c.nmiText, className: "wide" },
  { title: "group", key: (c) => c.group, cell: (c) => c.group ?? "-", className: "wide" },
  { title: "alerts", key: (c) => c.alerts.length, cell: (c) => c.alerts.length, className: "wide" },
  { title: "rounds", key: (c) => c.count, cell: (c) => c.count, className: "wide" },
  { title: "last round", key: (c) => c.last, cell: (c) => c.last, className: "wide" },
];
const naturally = new Intl.Collator(undefined, { numeric: true }).compare;

function sorted(clients, column, direction) {
  return clients.toSorted((a, b) => {
    const [x, y] = [column.key(a), column.key(b)];
    if (x == null || y == null) return (x == null) - (y == null);
    return direction * (typeof x === "string" ? naturally(x, y) : x - y);
  });
}

const wordsIn = (text) => text.toLowerCase().split(/[\s\-_.:/]+/).filter(Boolean);

// "group 2" finds that group's members. Any other number counts in a name alone.
function matches(client, words) {
  if (words[0] === "group" && client.group) return words.length === 1 || words[1] === `${client.group}`;
  const name = `${client.name} ${client.fullName}`.toLowerCase();
  const said = wordsIn(client.words.replace(/[,;()]/g, " "));
  const hasNumber = words.some((word) => /\d/.test(word));
  return words.every((word) => name.includes(word) || (!hasNumber && said.some((each) => each.startsWith(word))));
}

// Returns the function that gives the table its clients. The search field outlasts an update.
function buildTable(holder) {
  let clients = [];
  const search = element("input", { type: "search", placeholder: "Search by name, band, state, cause or group", ariaLabel: "Search clients" });
  const count = element("span", { className: "note", role: "status" });
  const more = element("button", { className: "link" }, "Show more");
  const body = element("tbody");
  const scroller = element("div", { className: "scroller" });
  let view = { by: "state", direction: 1, limit: ROWS_AT_ONCE };

  const head = element("tr");
  let columns = [];

  function headOf({ title, className = "" }) {
    const onclick = () => show({ by: title, direction: view.by === title ? -view.direction : 1 });
    return element("th", { scope: "col", className }, element("button", { onclick }, title));
  }
  const rowOf = (client) =>
    element("tr", {}, columns.map((column) => element("td", { className: column.className ?? "" }, column.cell(client))));

  function show(changes, top = 0) {
    view = { ...view, ...changes };
    const words = wordsIn(search.value);
    const found = clients.filter((client) => matches(client, words));
    const by = COLUMNS.find((column) => column.title === view.by);
    const isExact = (client) => [client.name, client.fullName].some((name) => `${wordsIn(name)}` === `${words}`);
    const rows = sorted(found, by, view.direction).toSorted((a, b) => isExact(b) - isExact(a));
    body.replaceChildren(...rows.slice(0, view.limit).map((c) => (c.row ??= rowOf(c))));
    [...head.children].forEach((cell, index) => (cell.ariaSort = columns[index] !== by ? "none" : view.direction > 0 ? "ascending" : "descending"));
    count.textContent = `${found.length.toLocaleString()} of ${clients.length.toLocaleString()} clients. Choose one to see its story.`;
    more.hidden = found.length <= view.limit;
    scroller.scrollTop = top;
  }

  search.oninput = () => show({});
  more.onclick = () => show({ limit: view.limit + ROWS_AT_ONCE }, scroller.scrollTop);
  scroller.append(element("table", {}, element("thead", {}, head), body), more);
  holder.append(search, count, scroller);
  return (latest) => {
    clients = latest;
    clients.forEach((client, rank) => (client.rank = rank));
    columns = COLUMNS.filter((column) => clients.some((client) => column.key(client) != null));
    head.replaceChildren(...columns.map(headOf));
    show({}, scroller.scrollTop);
  };
}

function fillTables() {
  runs.clear();
  for (const holder of main.querySelectorAll(".clients")) {
    const run = dataOf(holder);
    runs.set(holder.closest(".run").dataset.key, run);
    holder.fill ??= buildTable(holder);
    holder.fill(run.clients);
  }
}

// Column 0 is the round, and each signal has one after it.
function turnsOf(client, run) {
  const numbers = new Float32Array(Uint8Array.from(atob(client.turns), (char) => char.charCodeAt(0)).buffer);
  const width = run.signals.length + 1;
  return (column) => Array.from({ length: client.count }, (_, row) => numbers[row * width + column]);
}

function drawSignal({ holder, title, values, peers }, client, rounds) {
  const [x, low, middle, high] = [0, 1, 2, 3].map((index) => peers.map((row) => row[index]));
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip", showlegend: false };
  const alerted = client.alerts.map((round) => values[rounds.lastIndexOf(round)]);
  const data = [
    { ...edge, y: low },
    { ...edge, y: high, fill: "tonexty", fillcolor: "rgba(138, 143, 152, 0.25)" },
    { name: "all clients' median", x, y: middle, mode: "lines", line: { color: "#8a8f98", dash: "dash" } },
    { name: "this client", x: rounds, y: values, mode: "lines+markers", line: { color: "#2b8ccb" }, marker: { size: 4 } },
    { name: "alert", x: client.alerts, y: alerted, mode: "markers", hoverinfo: "skip", marker: { symbol: "triangle-down", size: 12, color: "#d55e00" } },
  ];
  const layout = {
    height: 200,
    margin: { l: 44, r: 6, t: 4, b: 36 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 12 },
    dragmode: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: "#23272e", font: { color: "#fff" } },
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { title: { text: "round" }, showgrid: false, zeroline: false, dtick: x.at(-1) - x[0] < 8 ? 1 : undefined },
    yaxis: { title: { text: title, standoff: 6 }, automargin: true, gridcolor: "rgba(138, 143, 152, 0.25)", zeroline: false, hoverformat: ".3g" },
  };
  draw(holder, data, layout);
}

const listed = (title, lines) =>
  lines.length ? [element("h3", {}, title), element("ul", {}, lines.map((line) => element("li", {}, line)))] : [];

function mixOf(client) {
  const bars = client.mix.flatMap(([name, share]) => [
    element("span", {}, name),
    element("meter", { value: share, ariaLabel: name }),
    element("span", {}, `${Math.round(100 * share)}%`),
  ]);
  return [element("h3", {}, "Label mix"), element("p", { className: "note" }, client.mixNote), element("div", { className: "mix" }, bars)];
}

function openStory(client, run) {
  const column = turnsOf(client, run);
  const isUpdate = dialog.open;
  const top = isUpdate ? dialog.scrollTop : 0;
  const charts = [...dialog.querySelectorAll(".chart")];
  if (!isUpdate) charts.splice(0).forEach((chart) => Plotly.purge(chart));
  const holderOf = (id) => charts.find((chart) => chart.id === id) ?? element("div", { className: "chart", id });
  const signals = run.signals
    .map((signal, index) => ({ ...signal, values: column(index + 1), holder: holderOf(`signal-${index}`) }))
    .filter((signal) => signal.values.some(Number.isFinite));
  const close = element("button", { className: "link", onclick: () => dialog.close() }, "Close");
  const facts = [
    `Run ${run.name}`,
    client.fullName !== client.name && `node ${client.fullName}`,
    client.band != null && `heterogeneity ${client.bandText}`,
    client.state,
    `last seen in round ${client.last}`,
    client.group && `in group ${client.group}`,
  ];
  dialog.replaceChildren(
    element("header", {}, element("h2", { id: "story-title" }, client.name), close),
    element("p", { className: "note" }, facts.filter(Boolean).join("; ")),
    ...(client.concern ? [element("div", { className: "card" }, client.concern.map((line) => element("p", {}, line)))] : []),
    ...listed("Its history", client.spells),
    ...listed("It seems to label", client.confuses),
    ...listed("Its own figures", client.figures),
    ...listed("Alerts and other events", client.events),
    ...listed("Missed rounds", client.missed),
    element("div", { className: "signals" }, signals.map(({ title, meaning, holder }) =>
      element("div", {}, element("h3", {}, title), element("p", { className: "note" }, meaning), holder))),
    element("p", { className: "note" }, "The shaded band holds the middle half of the clients."),
    ...mixOf(client),
  );
  if (!isUpdate) dialog.showModal();
  for (const signal of signals) drawSignal(signal, client, column(0));
  dialog.scrollTop = top;
}

// Make `old` hold what `fresh` does. An element with a key stays, and with it what the reader did.
function merge(old, fresh) {
  const kept = new Map([...old.children].map((child) => [child.dataset.key, child]));
  const wanted = [...fresh.children].map((child) => {
    const own = child.dataset.key && kept.get(child.dataset.key);
    if (own && !own.matches(".chart, .clients")) merge(own, child);
    return own || child;
  });
  for (const child of [...old.children].filter((each) => !wanted.includes(each))) {
    child.querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
    child.remove();
  }
  wanted.forEach((child, index) => old.children[index] === child || old.insertBefore(child, old.children[index] ?? null));
}

function update(content) {
  // New cards above the reader move everything down, so the place is kept by a section in view.
  const anchor = [...main.querySelectorAll("section")].find((each) => each.offsetParent && each.getBoundingClientRect().bottom > 0);
  const top = anchor?.getBoundingClientRect().top;
  document.title = content.title;
  merge(main, element("template", { innerHTML: content.main }).content);
  fillTables();
  drawVisibleCharts();
  if (anchor?.isConnected && scrollY) scrollBy(0, anchor.getBoundingClientRect().top - top);
  if (dialog.open) showStory();
}

// Each poll stands alone, so one that hangs or fails does not stop the next.
function watch(addresses) {
  const status = element("p", { className: "updated note", role: "status" });
  let version = addresses.version;
  let updated = new Date(document.lastModified);
  let beat;
  let heard = Date.now();
  let asked = 0;
  let isReachable = true;

  function load(address) {
    const script = element("script", { src: `${address}?${Date.now()}` });
    script.onerror = () => {
      isReachable = false;
      asked = 0;
    };
    document.head.append(script);
    setTimeout(() => script.remove(), PATIENCE_MILLISECONDS);
  }
  function showStatus() {
    let text = `Updated at ${updated.toLocaleTimeString()}.`;
    if (beat === null || Date.now() - heard > SILENCE_MILLISECONDS) text += " Updates have ended, as flwr-nmi is no longer watching.";
    else if (!isReachable) text += " The report cannot be reached; trying again.";
    if (status.textContent !== text) status.textContent = text;
  }
  window.reportIs = (latest) => {
    if (latest.beat !== beat) heard = Date.now();
    beat = latest.beat;
    isReachable = true;
    if (latest.version !== version && Date.now() - asked > PATIENCE_MILLISECONDS) {
      asked = Date.now();
      load(addresses.content);
    }
    showStatus();
  };
  window.takeIn = (content) => {
    asked = 0;
    version = content.version;
    updated = new Date();
    update(content);
    showStatus();
  };
  document.body.append(status);
  showStatus();
  setInterval(() => {
    load(addresses.status);
    showStatus();
  }, POLL_MILLISECONDS);
}

fillTables();
document.addEventListener("click", ({ target }) => target.matches("button.client") && openByName(target, target.textContent));
document.addEventListener("toggle", drawVisibleCharts, true);
addEventListener("popstate", showStory);
dialog.addEventListener("close", () => !dialog.open && history.state?.story && history.back());
dialog.addEventListener("click", ({ target, clientX: x, clientY: y }) => {
  const box = dialog.getBoundingClientRect();
  if (target === dialog && (x < box.left || x > box.right || y < box.top || y > box.bottom)) dialog.close();
});
setTimeout(() => {
  drawVisibleCharts();
  showStory();
  const addresses = dataOf(dialog);
  if (addresses) watch(addresses);
});
