"use strict";

const ROWS_AT_ONCE = 1000;
const CHART_OPTIONS = { responsive: true, displayModeBar: false };
const dialog = document.querySelector("dialog");

// Strings become text nodes, so nothing from a log is ever read as markup.
function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children.flat().filter((child) => child != null));
  return made;
}

const dataOf = (holder) => JSON.parse(holder.nextElementSibling.textContent);

// A chart that is folded away has no width yet, so it is drawn when it is opened.
function drawVisibleCharts() {
  for (const chart of document.querySelectorAll("main .chart:empty")) {
    if (!chart.closest("details:not([open])")) {
      const { data, layout } = dataOf(chart);
      Plotly.newPlot(chart, data, layout, CHART_OPTIONS);
    }
  }
}

const COLUMNS = [
  { title: "client", key: (c) => c.name, cell: (c) => element("button", { className: "client" }, c.name) },
  { title: "state", key: (c) => c.rank, cell: (c) => element("span", { className: c.concern ? "alerted" : "" }, c.state) },
  { title: "NMI", key: (c) => c.nmi, cell: (c) => c.nmiText },
  { title: "skew", key: (c) => c.skew, cell: (c) => c.skew?.toFixed(2) ?? "-" },
  { title: "group", key: (c) => c.group, cell: (c) => c.group ?? "-", className: "wide" },
  { title: "alerts", key: (c) => c.alerts.length, cell: (c) => c.alerts.length, className: "wide" },
  { title: "turns", key: (c) => c.count, cell: (c) => c.count, className: "wide" },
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

function buildTable(holder, clients) {
  const columns = COLUMNS.filter((column) => clients.some((client) => column.key(client) != null));
  const search = element("input", { type: "search", placeholder: "Search by name or state", ariaLabel: "Search clients" });
  const count = element("span", { className: "note", role: "status" });
  const more = element("button", { className: "link" }, "Show more");
  const body = element("tbody");
  let [by, direction, limit] = [columns[1], 1, ROWS_AT_ONCE];

  const heads = columns.map((column) => {
    const onclick = () => {
      [by, direction] = [column, by === column ? -direction : 1];
      fill();
    };
    return element("th", { scope: "col", className: column.className ?? "" }, element("button", { onclick }, column.title));
  });
  const rowOf = (client) =>
    element("tr", {}, columns.map((column) => element("td", { className: column.className ?? "" }, column.cell(client))));

  function fill() {
    const wanted = search.value.trim().toLowerCase();
    const found = clients.filter((c) => `${c.name}\n${c.state}`.toLowerCase().includes(wanted));
    body.replaceChildren(...sorted(found, by, direction).slice(0, limit).map((c) => (c.row ??= rowOf(c))));
    heads.forEach((head, index) => (head.ariaSort = columns[index] !== by ? "none" : direction > 0 ? "ascending" : "descending"));
    count.textContent = `${found.length.toLocaleString()} of ${clients.length.toLocaleString()} clients. Choose one to see its story.`;
    more.hidden = found.length <= limit;
  }

  search.oninput = fill;
  more.onclick = () => {
    limit += ROWS_AT_ONCE;
    fill();
  };
  const table = element("table", {}, element("thead", {}, element("tr", {}, heads)), body);
  holder.append(search, count, element("div", { className: "scroller" }, table, more));
  fill();
}

// Column 0 is the round, and each signal has one after it.
function turnsOf(client, run) {
  const numbers = new Float32Array(Uint8Array.from(atob(client.turns), (char) => char.charCodeAt(0)).buffer);
  const width = run.signals.length + 1;
  return (column) => Array.from({ length: client.count }, (_, row) => numbers[row * width + column]);
}

function drawSignal(holder, client, rounds, values, peers) {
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
    yaxis: { gridcolor: "rgba(138, 143, 152, 0.25)", zeroline: false, hoverformat: ".3g" },
  };
  Plotly.newPlot(holder, data, layout, CHART_OPTIONS);
}

const listed = (title, lines) =>
  lines.length ? [element("h3", {}, title), element("ul", {}, lines.map((line) => element("li", {}, line)))] : [];

function mixOf(client) {
  const bars = client.mix.flatMap(([name, share]) => [
    element("span", {}, name),
    element("meter", { value: share, ariaLabel: name }),
    element("span", {}, `${Math.round(100 * share)}%`),
  ]);
  const note = bars.length ? "A rough estimate from its model." : "Not recorded. label_mix=True records it for a classifier.";
  return [element("h3", {}, "Label mix"), element("p", { className: "note" }, note), element("div", { className: "mix" }, bars)];
}

function openStory(client, run) {
  const column = turnsOf(client, run);
  const signals = run.signals
    .map((signal, index) => ({ ...signal, values: column(index + 1), holder: element("div", { className: "chart" }) }))
    .filter((signal) => signal.values.some(Number.isFinite));
  const close = element("button", { className: "link", onclick: () => dialog.close() }, "Close");
  const facts = [client.state, `last seen in round ${client.last}`, client.group && `in group ${client.group}`];
  dialog.querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
  dialog.replaceChildren(
    element("header", {}, element("h2", { id: "story-title" }, client.name), close),
    element("p", { className: "note" }, facts.filter(Boolean).join("; ")),
    ...(client.concern ? [element("div", { className: "card" }, client.concern.map((line) => element("p", {}, line)))] : []),
    ...listed("It seems to label", client.confuses),
    ...listed("Its own figures", client.figures),
    ...listed("Alerts and other events", client.events),
    ...listed("Missed rounds", client.missed),
    element("div", { className: "signals" }, signals.map(({ title, meaning, holder }) =>
      element("div", {}, element("h3", {}, title), element("p", { className: "note" }, meaning), holder))),
    element("p", { className: "note" }, "The shaded band holds the middle half of the clients."),
    ...mixOf(client),
  );
  dialog.showModal();
  dialog.scrollTop = 0;
  for (const { holder, values, peers } of signals) drawSignal(holder, client, column(0), values, peers);
}

for (const holder of document.querySelectorAll(".clients")) {
  const run = dataOf(holder);
  run.clients.forEach((client, rank) => (client.rank = rank));
  buildTable(holder, run.clients);
  holder.closest(".run").addEventListener("click", ({ target }) => {
    const client = target.matches("button.client") && run.clients.find((c) => c.name === target.textContent);
    if (client) openStory(client, run);
  });
}
document.addEventListener("toggle", drawVisibleCharts, true);
setTimeout(drawVisibleCharts);
