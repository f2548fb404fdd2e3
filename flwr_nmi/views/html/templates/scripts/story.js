// Tell one client's story in the dialog. The browser's history says whose, so Back closes it.

function findClient(runKey, name) {
  return runs.get(runKey)?.clients.find((client) => client.name === name);
}

// `place` is any element within the client's run.
function openStory(place, name) {
  const runKey = place.closest(".run")?.dataset.key;
  if (findClient(runKey, name)) {
    history.pushState({ story: [runKey, name] }, "");
    followHistory();
  }
}

function followHistory() {
  const [runKey, name] = history.state?.story ?? [];
  const client = findClient(runKey, name);
  if (client) {
    showStory(client, runs.get(runKey));
  } else {
    dialog.close();
  }
}

function leaveStory() {
  if (!dialog.open && history.state?.story) {
    history.back();
  }
}

// A click on the backdrop reaches the dialog too, but lies outside its box.
function closeOnBackdrop({ target, clientX: x, clientY: y }) {
  const box = dialog.getBoundingClientRect();
  const isOutside = x < box.left || x > box.right || y < box.top || y > box.bottom;
  if (target === dialog && isOutside) {
    dialog.close();
  }
}

// If the dialog is open, this is an update. Its charts and the reader's place are then kept.
function showStory(client, run) {
  const scrollTop = dialog.open ? dialog.scrollTop : 0;
  if (!dialog.open) {
    purgeCharts(dialog);
    dialog.replaceChildren();
  }
  const signals = signalsOf(client, run);
  const close = element("button", { className: "link", onclick: () => dialog.close() }, "Close");
  dialog.replaceChildren(
    element("header", {}, element("h2", { id: "story-title" }, client.name), close),
    note(factsAbout(client, run)),
    ...concernCard(client.concern),
    ...titledList("Its history", client.spells),
    ...titledList("It seems to label", client.confuses),
    ...titledList("Its own figures", client.figures),
    ...titledList("Alerts and other events", client.events),
    ...titledList("Missed rounds", client.missed),
    element("div", { className: "signals" }, signals.map(signalPanel)),
    note("The shaded band holds the middle half of the clients."),
    ...labelMix(client),
  );
  if (!dialog.open) {
    dialog.showModal();
  }
  for (const signal of signals) {
    drawSignal(document.getElementById(signal.id), signal, client.alerts);
  }
  dialog.scrollTop = scrollTop;
}

function factsAbout(client, run) {
  const facts = [`Run ${run.name}`];
  if (client.fullName !== client.name) {
    facts.push(`node ${client.fullName}`);
  }
  if (client.band != null) {
    facts.push(`heterogeneity ${client.bandText}`);
  }
  if (client.state) {
    facts.push(client.state);
  }
  facts.push(`last seen in round ${client.last}`);
  if (client.group) {
    facts.push(`in group ${client.group}`);
  }
  return facts.join("; ");
}

function concernCard(lines) {
  if (!lines) {
    return [];
  }
  const paragraphs = lines.map((line) => element("p", {}, line));
  return [element("div", { className: "card" }, paragraphs)];
}

function titledList(title, lines) {
  if (!lines.length) {
    return [];
  }
  const items = lines.map((line) => element("li", {}, line));
  return [element("h3", {}, title), element("ul", {}, items)];
}

function signalPanel({ id, title, meaning }) {
  const chart = document.getElementById(id) ?? element("div", { className: "chart", id });
  return element("div", {}, element("h3", {}, title), note(meaning), chart);
}

function labelMix(client) {
  const bars = client.mix.flatMap(([name, share]) => [
    element("span", {}, name),
    element("meter", { value: share, ariaLabel: name }),
    element("span", {}, `${Math.round(100 * share)}%`),
  ]);
  return [
    element("h3", {}, "Label mix"),
    note(client.mixNote),
    element("div", { className: "mix" }, bars),
  ];
}
