// Each run's table of clients, which can be searched and sorted.

// On a phone the table has no scroller of its own, so it starts short.
const ROWS_AT_ONCE = matchMedia("(max-width: 600px)").matches ? 25 : 1000;

// A column is sorted by its `key`. A phone leaves out those of the class "wide".
const COLUMNS = [
  {
    title: "client",
    key: (client) => client.name,
    cell: (client) => element("button", { className: "client" }, client.name),
  },
  {
    title: "state",
    key: (client) => client.rank,
    cell: (client) => element("span", { className: client.tone }, client.state),
  },
  { title: "band", key: (client) => client.band, cell: (client) => client.bandText },
  { title: "label skew", key: (client) => client.skew, cell: (client) => client.skewText },
  {
    title: "NMI on predictions",
    key: (client) => client.predictionNmi,
    cell: (client) => client.predictionNmiText,
    className: "wide",
  },
  {
    title: "NMI on features",
    key: (client) => client.nmi,
    cell: (client) => client.nmiText,
    className: "wide",
  },
  numberColumn("group", (client) => client.group),
  numberColumn("alerts", (client) => client.alerts.length),
  numberColumn("rounds", (client) => client.count),
  numberColumn("last round", (client) => client.last),
];
const compareNaturally = new Intl.Collator(undefined, { numeric: true }).compare;

function numberColumn(title, key) {
  return { title, key, cell: (client) => key(client) ?? "-", className: "wide" };
}

// Clients without a value come last, in either direction.
function sortedBy(clients, column, isAscending) {
  return clients.toSorted((a, b) => {
    const x = column.key(a);
    const y = column.key(b);
    if (x == null || y == null) {
      return (x == null) - (y == null);
    }
    const order = typeof x === "string" ? compareNaturally(x, y) : x - y;
    return isAscending ? order : -order;
  });
}

// It outlasts an update of the page, and so do the reader's search and order.
class ClientTable {
  #clients = [];
  #columns = [];
  #rows = new WeakMap();
  #sortColumn = COLUMNS.find((column) => column.title === "state");
  #isAscending = true;
  #limit = ROWS_AT_ONCE;

  #search = element("input", {
    type: "search",
    placeholder: "Search by name, band, state, cause or group",
    ariaLabel: "Search clients",
    oninput: () => this.#show(),
  });
  #count = element("span", { className: "note", role: "status" });
  #head = element("tr");
  #body = element("tbody");
  #more = element("button", { className: "link", onclick: () => this.#showMore() }, "Show more");
  #scroller = element("div", { className: "scroller" });

  constructor(holder) {
    const table = element("table", {}, element("thead", {}, this.#head), this.#body);
    this.#scroller.append(table, this.#more);
    holder.append(this.#search, this.#count, this.#scroller);
  }

  // The clients come with the most pressing first, which is the order of the column "state".
  fill(clients) {
    this.#clients = clients.map((client, rank) => ({ ...client, rank }));
    const hasValues = (column) => this.#clients.some((client) => column.key(client) != null);
    this.#columns = COLUMNS.filter(hasValues);
    this.#head.replaceChildren(...this.#columns.map((column) => this.#headOf(column)));
    this.#show(this.#scroller.scrollTop);
  }

  #sortBy(column) {
    this.#isAscending = column !== this.#sortColumn || !this.#isAscending;
    this.#sortColumn = column;
    this.#show();
  }

  #showMore() {
    this.#limit += ROWS_AT_ONCE;
    this.#show(this.#scroller.scrollTop);
  }

  #show(scrollTop = 0) {
    const found = this.#find();
    const shown = found.slice(0, this.#limit);
    this.#body.replaceChildren(...shown.map((client) => this.#rowOf(client)));
    this.#markSortColumn();
    const share = `${found.length.toLocaleString()} of ${this.#clients.length.toLocaleString()}`;
    this.#count.textContent = `${share} clients. Choose one to see its story.`;
    this.#more.hidden = shown.length === found.length;
    this.#scroller.scrollTop = scrollTop;
  }

  // A client whose whole name was typed comes first.
  #find() {
    const words = wordsIn(this.#search.value);
    const found = this.#clients.filter((client) => matchesSearch(client, words));
    const sorted = sortedBy(found, this.#sortColumn, this.#isAscending);
    return sorted.toSorted((a, b) => isNamedExactly(b, words) - isNamedExactly(a, words));
  }

  #markSortColumn() {
    const order = this.#isAscending ? "ascending" : "descending";
    this.#columns.forEach((column, index) => {
      this.#head.children[index].ariaSort = column === this.#sortColumn ? order : "none";
    });
  }

  #headOf(column) {
    const button = element("button", { onclick: () => this.#sortBy(column) }, column.title);
    return element("th", { scope: "col", className: column.className ?? "" }, button);
  }

  // Rows are kept, so that a search among thousands of clients keeps up with the typing.
  #rowOf(client) {
    if (!this.#rows.has(client)) {
      const cells = this.#columns.map((column) =>
        element("td", { className: column.className ?? "" }, column.cell(client)),
      );
      this.#rows.set(client, element("tr", {}, cells));
    }
    return this.#rows.get(client);
  }
}

const runs = new Map(); // each run's stories, by the key of its element

function fillTables() {
  runs.clear();
  for (const holder of main.querySelectorAll(".clients")) {
    const run = dataOf(holder);
    runs.set(holder.closest(".run").dataset.key, run);
    holder.table ??= new ClientTable(holder);
    holder.table.fill(run.clients);
  }
}
