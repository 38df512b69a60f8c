// The report's figures: their panels, their legend, and saving them. A figure is drawn when it comes near the screen.
window.anchorlensCharts = (async () => {
  const MOST_SETS = 6;
  const NARROWEST = 260;
  (0, eval)(await anchorlensUnpack(window.anchorlensPlot).text());
  const sets = [...document.getElementById("shown-set").options].map((option) => option.value).slice(1);

  // With one set chosen, only its panels and series. With too many sets in a panel, a copy of the panel for each.
  function panelsFor(chart, alone) {
    function only(panel, set) {
      const isShown = (series) => series.set === set || !sets.includes(series.set);
      return { ...panel, series: panel.series.filter(isShown) };
    }
    if (alone) return chart.panels.filter((panel) => !panel.set || panel.set === alone).map((panel) => only(panel, alone));
    const sharedSeries = chart.panels.filter((panel) => !panel.set).flatMap((panel) => panel.series);
    const drawn = sets.filter((set) => sharedSeries.some((series) => series.set === set));
    if (drawn.length <= MOST_SETS) return chart.panels;
    const title = (panel, set) => (chart.panels.length > 1 ? `${set}\n${panel.title}` : set);
    return drawn.flatMap((set) => chart.panels.map((panel) => ({ ...only(panel, set), title: title(panel, set) })));
  }

  // A key for each colour, and one for each style of line if they differ or the chart names them.
  function keysOf(panels, namedStyles = []) {
    const allSeries = panels.flatMap((panel) => panel.series).filter((series) => series.value.some((value) => value != null));
    function firstOfEach(field) {
      const named = allSeries.filter((series) => series[field]);
      return [...d3.group(named, (series) => series[field]).values()].map(([first]) => first);
    }
    const colourKeys = firstOfEach("set").map((series) => ({
      text: series.set,
      set: sets.includes(series.set) && series.set,
      colour: series.colour,
      width: 6,
    }));
    const styleKeys = firstOfEach("label").map((series) => ({
      text: series.label,
      colour: series.set ? "currentColor" : series.colour,
      dash: series.dash,
      width: 2,
    }));
    const stylesDiffer = new Set(styleKeys.map((key) => key.dash)).size > 1;
    return [...colourKeys, ...styleKeys.filter((key) => stylesDiffer || namedStyles.includes(key.text))];
  }

  const sample = (parent, key) =>
    parent.append("path").attr("d", "M0,6h26").attr("stroke", key.colour).attr("stroke-width", key.width).attr("stroke-dasharray", key.dash);

  // Returns what was drawn, for saving.
  function draw(holder, chart, alone = "") {
    const panels = panelsFor(chart, alone);
    const root = d3.select(holder).html(null);
    const room = Math.max(holder.clientWidth, 200);
    const most = Math.min(panels.length > chart.panels.length ? 4 : chart.columns, Math.floor(room / NARROWEST), panels.length);
    const columns = Math.ceil(panels.length / Math.ceil(panels.length / Math.max(most, 1))) || 1;
    const width = Math.min(Math.floor(room / columns) - 8, 640);
    if (chart.heading) root.append("p").attr("class", "al-quiet").text(chart.heading);
    const grid = root.append("div").attr("class", "al-panels").style("grid-template-columns", `repeat(${columns}, ${width}px)`);
    const cells = panels.map((panel) => {
      const cell = grid.append("div");
      cell.append("h4").text(panel.title);
      const place = cell.append("div").attr("class", "al-panel");
      const why = panel.series.length || panel.cells ? "" : panel.why || `Nothing is drawn here for ${alone}.`;
      if (why) place.append("p").attr("class", "al-quiet").text(why);
      return { panel, why, pictures: why ? [] : anchorlensPanel.draw(place.node(), panel, width) };
    });
    if (!panels.length) root.append("p").text(`This figure has nothing for ${alone}.`);
    const keys = keysOf(panels, chart.styles);
    const legend = root.append("div").attr("class", "al-legend");
    for (const key of keys) {
      const entry = legend.append(key.set ? "button" : "span");
      sample(entry.append("svg").attr("width", 32).attr("height", 12), key);
      entry.append("span").text(key.text);
      if (!key.set) continue;
      entry.attr("aria-pressed", alone === key.set).attr("title", alone ? "Show all sets" : "Show this set alone");
      entry.on("click", () => {
        anchorlensView.change({ section: holder.closest("section").id, set: alone ? "" : key.set, page: "" });
        holder.querySelector(".al-legend button")?.focus({ preventScroll: true });
      });
    }
    const definitions = chart.definitions ?? [];
    if (definitions.length) root.append("p").attr("class", "al-quiet").style("white-space", "pre-line").text(definitions.join("\n"));
    const notes = chart.notes.filter((note) => !alone || !sets.some((set) => set !== alone && note.startsWith(`${set}: `)));
    const namesSet = (panel) => panel.set || panel.series.some((series) => sets.includes(series.set));
    if (alone && !chart.panels.some(namesSet)) notes.push("This figure does not follow the choice of a set.");
    for (const note of notes) root.append("div").attr("class", "al-notice").text(note);
    return { cells, keys, columns, width, notes: [...definitions, ...notes], heading: chart.heading };
  }

  function asOnePicture({ cells, keys, columns, width, notes, heading }) {
    const svg = d3.create("svg").attr("font-family", "sans-serif").attr("font-size", 13).attr("color", "black");
    svg.append("rect").attr("width", "100%").attr("height", "100%").attr("fill", "white");
    function write(text, x, top, room) {
      const lines = text.match(new RegExp(`\\S.{0,${Math.floor(room / 7.2)}}(?=\\s|$)|\\S+`, "gm")) ?? [];
      lines.forEach((line, at) => svg.append("text").attr("x", x).attr("y", top + 17 * (at + 1)).attr("text-anchor", "middle").text(line));
      return top + 17 * lines.length + 4;
    }
    const total = columns * width;
    let y = write(heading, total / 2, 0, total);
    for (let first = 0; first < cells.length; first += columns) {
      const row = cells.slice(first, first + columns);
      const top = d3.max(row, (cell, at) => write(cell.panel.title, (at + 0.5) * width, y, width));
      y = d3.max(row, (cell, at) =>
        cell.pictures.reduce((above, picture) => {
          const copy = svg.append(() => picture.cloneNode(true)).attr("x", at * width).attr("y", above);
          copy.select(".al-ring").remove();
          return above + Number(picture.getAttribute("height"));
        }, write(cell.why, (at + 0.5) * width, top, width)),
      );
    }
    let x = 10;
    for (const key of keys) {
      const needed = 48 + 7.2 * key.text.length;
      if (x > 10 && x + needed > total) {
        x = 10;
        y += 20;
      }
      const entry = svg.append("g").attr("transform", `translate(${x},${y + 8})`);
      sample(entry, key);
      entry.append("text").attr("x", 32).attr("y", 10).text(key.text);
      x += needed;
    }
    y = notes.reduce((top, note) => write(note, total / 2, top, total), y + 28);
    return svg.attr("width", total).attr("height", y).attr("viewBox", [0, 0, total, y]).node();
  }

  // Keeps a figure up to date with the page's width and the set to show alone. `chart` is its data.
  function attach(figure, chart, title, alone = () => anchorlensView.set) {
    const holder = figure.querySelector(".al-figure");
    let drawn = null;
    let drawnFor = "";
    let isNear = false;
    function update() {
      if (!holder.isConnected || holder.closest("details:not([open])")) return drawn;
      const wanted = JSON.stringify([alone(), holder.clientWidth]);
      if (wanted !== drawnFor) {
        drawn = draw(holder, chart, alone());
        drawnFor = wanted;
      }
      return drawn;
    }
    function refresh() {
      if (isNear || drawn) update();
    }
    function noteNearness(entries) {
      isNear = entries.at(-1).isIntersecting;
      refresh();
    }
    new IntersectionObserver(noteNearness, { rootMargin: "400px" }).observe(holder);
    anchorlensView.watch(refresh);
    addEventListener("resize", refresh);
    figure.querySelector(".al-save-svg").onclick = () => anchorlensSave.svg(title, asOnePicture(update()));
    figure.querySelector(".al-save-csv").onclick = () => {
      const records = update().cells.flatMap((cell) => anchorlensPanel.records(cell.panel));
      anchorlensSave.csv(title, anchorlensPanel.csvColumns(chart.panels), records);
    };
    return update;
  }

  const updates = [];
  for (const figure of document.querySelectorAll("figure[data-chart]")) {
    updates.push(attach(figure, await anchorlensUnpack(figure.dataset.chart).json(), figure.querySelector("h3").textContent));
  }
  const drawUnfolded = () => updates.forEach((update) => update());
  addEventListener("beforeprint", drawUnfolded);
  return { attach, drawUnfolded };
})();
