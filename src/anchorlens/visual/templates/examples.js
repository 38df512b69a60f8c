// The table of examples. Only one page of rows is in the document at a time, and text goes in as text.
window.anchorlensExamples = (async () => {
  const PAGE = 25;
  // The packed numbers, as example_table.py writes them.
  const MISSING = 255;
  const PATHWAY = 0;
  const P_CLEAN = 1;
  const P_KNOCKOUT = 2;
  const field = (name) => document.getElementById(`examples-${name}`);
  const change = (values, options) => anchorlensView.change({ ...values, section: "examples" }, options);
  const table = field("table");
  const rows = await anchorlensUnpack(table.dataset.rows).json();
  const numbers = new Uint8Array(await anchorlensUnpack(table.dataset.numbers).arrayBuffer());
  const layers = [...field("layer").options].map((option) => option.value);
  const defaults = { search: "", grade: "", pathway: "", layer: table.dataset.layer };
  const headers = [...table.querySelectorAll("th[data-name]")];
  const order = new Intl.Collator("en", { numeric: true });
  let matches = []; // the rows that pass the filters, in their order
  let view = {};
  let shown = ""; // the view that the table shows now, as text
  let tokens = null; // unpacked when the first example is opened
  let opening = null; // settles when the opened example is drawn

  rows.forEach((row, index) => {
    row.index = index;
    row.key = `${row.dataset}/${row.id}`;
    row.text = [row.id, row.question, row.response, row.gold, row.skipped].join("\n").toLowerCase();
  });

  function number(kind, row, layer = field("layer").selectedIndex) {
    const value = layers.length ? numbers[(kind * layers.length + layer) * rows.length + row.index] : MISSING;
    if (value === MISSING) return null;
    return kind === PATHWAY ? value : value / 100;
  }

  const columns = {
    ...Object.fromEntries(["dataset", "id", "question", "response", "answer", "gold"].map((name) => [name, (row) => row[name] ?? ""])),
    grade: (row) => (row.correct === null ? "" : row.correct ? "right" : "wrong"),
    pathway: (row) => ["A", "Q"][number(PATHWAY, row)] ?? "",
    p_clean: (row) => number(P_CLEAN, row),
    p_knockout: (row) => number(P_KNOCKOUT, row),
    notes: (row) => [row.skipped && `Skipped: ${row.skipped}`, row.truncated && "Cut off"].filter(Boolean).join("\n"),
  };

  function choose() {
    const words = field("search").value.toLowerCase().split(/\s+/);
    const fits = (name, row) => !field(name).value || (columns[name](row) || "none") === field(name).value;
    const set = anchorlensView.set;
    matches = rows.filter(
      (row) => (!set || row.dataset === set) && fits("grade", row) && fits("pathway", row) && words.every((word) => row.text.includes(word)),
    );
    const sign = view.sort?.startsWith("-") ? -1 : 1;
    const name = view.sort?.replace(/^-/, "");
    for (const header of headers) header.ariaSort = header.dataset.name === name ? (sign > 0 ? "ascending" : "descending") : null;
    if (!Object.hasOwn(columns, name ?? "")) return;
    const isEmpty = (value) => value === null || value === "";
    matches.sort((first, second) => {
      const [a, b] = [first, second].map(columns[name]);
      return isEmpty(a) - isEmpty(b) || sign * (typeof a === "string" ? order.compare(a, b) : a - b);
    });
  }

  function drawTokens(holder, row) {
    let position = 0;
    for (const code of tokens.rows[row.index]) {
      const token = holder.appendChild(document.createElement("span"));
      const marks = code < 0 ? ["folded"] : ["blocked", "answer", "probed"].filter((_, bit) => code & (1 << bit));
      token.className = ["token", ...marks].map((name) => `al-${name}`).join(" ");
      token.appendChild(document.createElement("bdi")).textContent = code < 0 ? `⋯ ${-code} tokens` : tokens.texts[code >> 3];
      token.appendChild(document.createElement("small")).textContent = position;
      position += code < 0 ? -code : 1;
    }
  }

  function scoresOf(row) {
    const none = layers.map(() => null);
    const series = (kind, label, colour, dash) => ({
      set: "",
      label,
      colour,
      dash,
      steps: layers.map(Number),
      value: layers.map((_, layer) => number(kind, row, layer)),
      low: none,
      high: none,
      n: none,
    });
    const panel = {
      title: "The probe's P(right) by layer. Its verdict flips where the lines lie on opposite sides of 0.5",
      x: { label: "Layer", limits: [Number(layers[0]) - 0.3, Number(layers.at(-1)) + 0.3] },
      y: { label: "P(right)", limits: [-0.03, 1.03] },
      levels: [0.5],
      rows: [],
      series: [series(P_CLEAN, "Clean", "#0072b2", "6 3"), series(P_KNOCKOUT, "Knocked out", "#d55e00", null)],
    };
    return { heading: "", notes: [], columns: 1, panels: [panel] };
  }

  async function open(line, row) {
    const cell = Object.assign(line.insertCell(), { colSpan: headers.filter((header) => header.offsetWidth).length });
    cell.append(field("detail").content.cloneNode(true));
    for (const part of cell.querySelectorAll("[data-name]")) {
      part.textContent = columns[part.dataset.name]?.(row) ?? row[part.dataset.name] ?? "";
      if (!part.textContent) part.parentElement.remove();
    }
    tokens ??= await anchorlensUnpack(table.dataset.tokens).json();
    if (tokens.rows) drawTokens(cell.querySelector(".al-tokens"), row);
    const figure = cell.querySelector("figure");
    if (number(P_CLEAN, row, 0) === null) figure.remove();
    else (await anchorlensCharts).attach(figure, scoresOf(row), `example ${row.key}`, () => "")();
  }

  // The least scrolling that shows the opened example, or its top if it is taller than the screen.
  async function revealOpened() {
    await opening;
    const detail = table.querySelector(".al-detail");
    for (const line of detail ? [detail, detail.previousElementSibling] : []) line.scrollIntoView({ block: "nearest" });
  }

  // The table is built anew, and an example above may close. The clicked row stays under the pointer.
  function toggle(line, values) {
    const { key } = line.querySelector("button").dataset;
    const top = line.getBoundingClientRect().top;
    change(values);
    const button = [...table.querySelectorAll("td > button")].find((other) => other.dataset.key === key);
    scrollBy(0, button.closest("tr").getBoundingClientRect().top - top);
    revealOpened();
  }

  function show() {
    const opened = matches.findIndex((row) => row.key === view.example);
    const last = Math.max(Math.ceil(matches.length / PAGE), 1);
    const page = Math.min(Math.max(parseInt(view.page) || Math.floor(opened / PAGE) + 1, 1), last);
    const first = (page - 1) * PAGE;
    const focused = document.activeElement.dataset?.key;
    table.tBodies[0].replaceChildren();
    for (const row of matches.slice(first, first + PAGE)) {
      const line = table.tBodies[0].insertRow();
      for (const { dataset } of headers) {
        const cell = line.insertCell();
        const value = columns[dataset.name](row);
        const target = dataset.name === "question" ? cell.appendChild(document.createElement("button")) : cell;
        cell.dataset.name = dataset.name;
        target.textContent = typeof value === "number" ? value.toFixed(2) : value;
      }
      const button = line.querySelector("button");
      const isOpen = row.key === view.example;
      button.ariaExpanded = isOpen;
      button.dataset.key = row.key;
      line.onclick = () => toggle(line, { example: isOpen ? "" : row.key, page: page > 1 && page });
      if (focused === row.key) button.focus({ preventScroll: true });
      if (isOpen) opening = open(Object.assign(table.tBodies[0].insertRow(), { className: "al-detail" }), row);
    }
    const [from, to, total] = [first + 1, Math.min(first + PAGE, matches.length), matches.length].map((n) => n.toLocaleString("en"));
    field("count").textContent = matches.length ? `${from} to ${to} of ${total}` : "No example matches";
    for (const [name, next] of [["previous", page - 1], ["next", page + 1]]) {
      field(name).disabled = next < 1 || next > last;
      field(name).onclick = () => change({ page: next, example: "" });
    }
  }

  anchorlensView.watch((address) => {
    view = address;
    for (const [name, usual] of Object.entries(defaults)) {
      field(name).value = view[name] ?? usual;
      if (field(name).selectedIndex < 0) field(name).value = usual;
    }
    const wanted = JSON.stringify([...Object.keys(defaults), "set", "sort", "page", "example"].map((name) => view[name]));
    if (wanted === shown) return;
    shown = wanted;
    choose();
    show();
  });

  const refine = (values, options) => change({ ...values, page: "", example: "" }, options);
  for (const name of Object.keys(defaults)) {
    // One search is one step of the history, however many keys it takes.
    field(name).oninput = () => refine({ [name]: field(name).value }, { replace: name === "search" && Boolean(view.search) });
  }
  for (const { dataset, firstElementChild: button } of headers) {
    button.onclick = () => refine({ sort: view.sort === dataset.name ? `-${dataset.name}` : dataset.name });
  }
  field("save").onclick = () => {
    const record = (row) => Object.fromEntries(Object.entries(columns).map(([name, of]) => [name, of(row)]));
    const records = matches.map((row) => ({ ...record(row), layer: field("layer").value }));
    anchorlensSave.csv("examples", [...Object.keys(columns), "layer"], records);
  };
  return { revealOpened };
})();
