// Draw the charts that the page brings as data.

const CHART_OPTIONS = { responsive: true, displayModeBar: false };
const drawnData = new WeakSet();

// Lines that the reader has hidden stay hidden.
function draw(chart, traces, layout) {
  const nameOf = (trace) => trace.legendgroup ?? trace.name;
  const hidden = (chart.data ?? []).filter((trace) => trace.visible === "legendonly").map(nameOf);
  const asBefore = (trace) =>
    hidden.includes(nameOf(trace)) ? { ...trace, visible: "legendonly" } : trace;
  Plotly.react(chart, traces.map(asBefore), layout, CHART_OPTIONS);
}

// A chart that is folded away has no width yet, so it is drawn when it is opened.
function drawVisibleCharts() {
  for (const chart of main.querySelectorAll(".chart")) {
    const isFolded = chart.closest("details:not([open])");
    if (isFolded || drawnData.has(chart.nextElementSibling)) {
      continue;
    }
    const isNew = !chart.data;
    const { data, layout } = dataOf(chart);
    drawnData.add(chart.nextElementSibling);
    draw(chart, data, layout);
    if (isNew) {
      chart.on("plotly_click", (click) => openStory(chart, clickedClient(chart, click)));
    }
  }
}

// A click reports every point of its round, so the one nearest to the pointer is taken.
function clickedClient(chart, { points, event }) {
  const y = event.clientY - chart.getBoundingClientRect().top;
  const distance = (point) => Math.abs(point.yaxis._offset + point.yaxis.d2p(point.y) - y);
  const [nearest] = points.toSorted((a, b) => distance(a) - distance(b));
  // The client's name is on a marker, on its line, or among a heatmap's rows.
  return nearest.customdata ?? nearest.data.meta ?? chart.layout.meta?.rows[nearest.y];
}

// Plotly keeps listening to the window for a chart until that is purged.
function purgeCharts(holder) {
  holder.querySelectorAll(".chart").forEach((chart) => Plotly.purge(chart));
}
