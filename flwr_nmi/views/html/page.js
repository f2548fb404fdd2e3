"use strict";

const ROWS_AT_ONCE = 1000;
const WATCH_MILLISECONDS = 1000;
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
      chart.on("plotly_click", ({ points, event }) => openClicked(chart, points, event));
    }
  }
}

// A click reports every point of its round, so the one nearest to the pointer is taken.
function openClicked(chart, points, event) {
  const y = event.clientY - chart.getBoundingClientRect().top;
  const distance = (point) => Math.abs(point.yaxis._offset + point.yaxis.d2p(point.y) - y);
  const point = points.toSorted((a, b) => distance(a) - distance(b))[0];
  openByName(chart, point.customdata ?? point.data.meta ?? chart.layout.meta?.rows[point.y]);
}

function openByName(place, name) {
  const index = runs.findIndex((run) => run.section.contains(place));
  if (runs[index]?.clients.some((client) => client.name === name)) {
    history.pushState({ story: [index, name] }, "");  // so that Back closes it
    showStory();
  }
}

function showStory() {
  const [index, name] = history.state?.story ?? [];
  const client = runs[index]?.clients.find((each) => each.name === name);
  if (client) openStory(client, runs[index]);
  else dialog.close();
}

const COLUMNS = [
  { title: "client", key: (c) => c.name, cell: (c) => element("button", { className: "client" }, c.name) },
  { title: "state", key: (c) => c.rank, cell: (c) => element("span", { className: c.concern ? "alerted" : "" }, c.state) },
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

// "group 2" finds that group's members, whatever digits their names hold.
function matches(client, words) {
  if (words[0] === "group" && client.group) return words.length === 1 || words[1] === `${client.group}`;
  return words.every((word) => `${client.name} ${client.fullName} ${client.state} ${client.bandText}`.toLowerCase().includes(word));
}

// Returns functions that give and take the table's search, order and place.
function buildTable(holder, clients) {
  const columns = COLUMNS.filter((column) => clients.some((client) => column.key(client) != null));
  const search = element("input", { type: "search", placeholder: "Search by name, band, state, cause or group", ariaLabel: "Search clients" });
  const count = element("span", { className: "note", role: "status" });
  const more = element("button", { className: "link" }, "Show more");
  const body = element("tbody");
  const scroller = element("div", { className: "scroller" });
  let view = { by: "state", direction: 1, limit: ROWS_AT_ONCE };

  const heads = columns.map(({ title, className = "" }) => {
    const onclick = () => show({ by: title, direction: view.by === title ? -view.direction : 1 });
    return element("th", { scope: "col", className }, element("button", { onclick }, title));
  });
  const rowOf = (client) =>
    element("tr", {}, columns.map((column) => element("td", { className: column.className ?? "" }, column.cell(client))));

  function show(changes, top = 0) {
    view = { ...view, ...changes };
    const words = wordsIn(search.value);
    const found = clients.filter((client) => matches(client, words));
    const by = columns.find((column) => column.title === view.by);
    const isExact = (client) => [client.name, client.fullName].some((name) => `${wordsIn(name)}` === `${words}`);
    const rows = sorted(found, by, view.direction).toSorted((a, b) => isExact(b) - isExact(a));
    body.replaceChildren(...rows.slice(0, view.limit).map((c) => (c.row ??= rowOf(c))));
    heads.forEach((head, index) => (head.ariaSort = columns[index] !== by ? "none" : view.direction > 0 ? "ascending" : "descending"));
    count.textContent = `${found.length.toLocaleString()} of ${clients.length.toLocaleString()} clients. Choose one to see its story.`;
    more.hidden = found.length <= view.limit;
    scroller.scrollTop = top;
  }

  search.oninput = () => show({});
  more.onclick = () => show({ limit: view.limit + ROWS_AT_ONCE }, scroller.scrollTop);
  scroller.append(element("table", {}, element("thead", {}, element("tr", {}, heads)), body), more);
  holder.append(search, count, scroller);
  show({});
  return {
    save: () => ({ view, search: search.value, top: scroller.scrollTop, caret: document.activeElement === search ? search.selectionStart : null }),
    restore: (saved) => {
      search.value = saved.search;
      show(saved.view, saved.top);
      if (saved.caret == null) return;
      search.focus({ preventScroll: true });
      search.setSelectionRange(saved.caret, saved.caret);
    },
  };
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
  return [element("h3", {}, "Label mix"), element("p", { className: "note" }, client.mixNote), element("div", { className: "mix" }, bars)];
}

function openStory(client, run) {
  const column = turnsOf(client, run);
  const signals = run.signals
    .map((signal, index) => ({ ...signal, values: column(index + 1), holder: element("div", { className: "chart" }) }))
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
  for (const signal of signals) drawSignal(signal, client, column(0));
}

// A watched report is rewritten after each round. A page from a file may not fetch that file, but
// it may run a script beside it, which says whether the report has changed.
function watch(address, ours) {
  const folds = () => [...document.querySelectorAll("main details")];
  const withoutNumbers = (node) => node.textContent.replace(/\d+/g, "");
  const titles = () => folds().map((fold) => withoutNumbers(fold.firstChild));
  const headings = () => [...document.querySelectorAll("main :is(h2, h3)")].filter((each) => each.offsetParent);
  const status = element("p", { className: "updated note", role: "status" });
  const loaded = `Updated at ${new Date(document.lastModified).toLocaleTimeString()}.`;
  status.textContent = loaded;
  document.body.append(status);
  const saved = history.state?.place;
  if (saved) {
    const open = [...saved.open];
    titles().forEach((title, index) => {
      const at = open.findIndex(([each]) => each === title);
      if (at >= 0) folds()[index].open = open.splice(at, 1)[0][1];
    });
    drawVisibleCharts();
    saved.tables.forEach((table, index) => runs[index]?.table.restore(table));
    // New cards above the reader move everything down, so the place is kept by a heading.
    const anchor = headings().filter((each) => withoutNumbers(each) === saved.anchor?.title)[saved.anchor?.index];
    scrollTo(0, anchor && saved.top ? scrollY + anchor.getBoundingClientRect().top - saved.anchor.top : saved.top);
    dialog.scrollTop = saved.storyTop;
  }
  window.reportIs = (stamp) => {
    if (stamp === ours) return;
    const open = titles().map((title, index) => [title, folds()[index].open]);
    const heading = headings().findLast((each) => each.getBoundingClientRect().top < innerHeight / 2);
    const alike = heading && headings().filter((each) => withoutNumbers(each) === withoutNumbers(heading));
    const anchor = heading && { title: withoutNumbers(heading), index: alike.indexOf(heading), top: heading.getBoundingClientRect().top };
    const place = { anchor, open, tables: runs.map((run) => run.table.save()), top: scrollY, storyTop: dialog.scrollTop };
    history.scrollRestoration = "manual";
    history.replaceState({ ...history.state, place }, "");
    location.reload();
  };
  const ask = () => {
    const script = element("script", { src: `${address}?${Date.now()}` });
    script.onload = script.onerror = ({ type }) => {
      status.textContent = type === "error" ? `${loaded} The report cannot be reached; trying again.` : loaded;
      script.remove();
      setTimeout(ask, WATCH_MILLISECONDS);
    };
    document.head.append(script);
  };
  setTimeout(ask, WATCH_MILLISECONDS);
}

const runs = [...document.querySelectorAll(".clients")].map((holder) => {
  const run = dataOf(holder);
  run.clients.forEach((client, rank) => (client.rank = rank));
  return { ...run, section: holder.closest(".run"), table: buildTable(holder, run.clients) };
});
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
  const stamp = dataOf(dialog);
  if (stamp) watch(...stamp);
});
