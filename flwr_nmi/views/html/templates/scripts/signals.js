// Chart one client's signals beside its peers'.

const GREY = "#8a8f98";
const FAINT_GREY = "rgba(138, 143, 152, 0.25)";
const CLIENT_COLOUR = "#2b8ccb";
const ALERT_COLOUR = "#d55e00";
const FEW_ROUNDS = 8; // with fewer, Plotly would put ticks between the rounds

// Return the signals that the client has values for, each with its `rounds` and `values`.
function signalsOf(client, run) {
  // The turns are a table of floats in Base64. A row has a round's number, and then each signal.
  const bytes = Uint8Array.from(atob(client.turns), (character) => character.charCodeAt(0));
  const numbers = new Float32Array(bytes.buffer);
  const width = run.signals.length + 1;
  const column = (index) =>
    Array.from({ length: client.count }, (_, row) => numbers[row * width + index]);

  const signals = run.signals.map((signal, index) => ({
    ...signal,
    id: `signal-${index}`,
    rounds: column(0),
    values: column(index + 1),
  }));
  return signals.filter((signal) => signal.values.some(Number.isFinite));
}

function drawSignal(chart, signal, alertRounds) {
  const traces = [...peerTraces(signal.peers), ...clientTraces(signal, alertRounds)];
  draw(chart, traces, signalLayout(signal));
}

function peerTraces(quartiles) {
  const column = (index) => quartiles.map((row) => row[index]);
  const line = { x: column(0), mode: "lines" };
  const edge = { ...line, line: { width: 0 }, hoverinfo: "skip", showlegend: false };
  return [
    { ...edge, y: column(1) },
    { ...edge, y: column(3), fill: "tonexty", fillcolor: FAINT_GREY },
    { ...line, y: column(2), name: "all clients' median", line: { color: GREY, dash: "dash" } },
  ];
}

function clientTraces({ rounds, values }, alertRounds) {
  return [
    {
      name: "this client",
      x: rounds,
      y: values,
      mode: "lines+markers",
      line: { color: CLIENT_COLOUR },
      marker: { size: 4 },
    },
    {
      name: "alert",
      x: alertRounds,
      y: alertRounds.map((round) => values[rounds.lastIndexOf(round)]),
      mode: "markers",
      hoverinfo: "skip",
      marker: { symbol: "triangle-down", size: 12, color: ALERT_COLOUR },
    },
  ];
}

function signalLayout({ title, peers }) {
  const [firstRound] = peers[0];
  const [lastRound] = peers.at(-1);
  return {
    height: 200,
    margin: { l: 44, r: 6, t: 4, b: 36 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 12 },
    dragmode: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: "#23272e", font: { color: "#fff" } },
    legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: {
      title: { text: "round" },
      showgrid: false,
      zeroline: false,
      dtick: lastRound - firstRound < FEW_ROUNDS ? 1 : undefined,
    },
    yaxis: {
      title: { text: title, standoff: 6 },
      automargin: true,
      gridcolor: FAINT_GREY,
      zeroline: false,
      hoverformat: ".3g",
    },
  };
}
