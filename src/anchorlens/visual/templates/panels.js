// One panel of a chart, drawn by Observable Plot, with its values under the pointer or the arrow keys.
window.anchorlensPanel = (() => {
  const FONT = 12;
  const number = (value) => (Math.abs(value) >= 10 ? value.toFixed(1) : String(+value.toPrecision(3))).replace("-", "−");
  const widest = (names) => 0.58 * FONT * Math.max(...names.map((name) => name.length));
  const whole = (ticks) => ticks.filter(Number.isInteger);

  // Each track is a list of points that the left and right arrows move along.
  function tracksOf(panel) {
    if (panel.cells) {
      return panel.cells.values.map((row, y) =>
        row.map((value, x) => ({ x, y, value, column: panel.x.names?.[x] ?? x, row: panel.y.names?.[y] ?? y })),
      );
    }
    return panel.series.map((series) =>
      series.steps.map((step, at) => {
        const [value, low, high, n] = [series.value, series.low, series.high, series.n].map((values) => values[at]);
        const row = panel.rows[Math.round(step)];
        return { series, value, low, high, n, ...(row ? { x: value, y: step, row } : { x: step, y: value }) };
      }),
    );
  }

  function describe(panel, point) {
    const name = point.series && [point.series.label, point.series.set].filter(Boolean).join(", ");
    const place = panel.cells
      ? `${panel.y.label} ${point.row}, ${panel.x.label.toLowerCase()} ${point.column}`
      : (point.row ?? `${panel.x.label} ${number(point.x).replace(/\.0$/, "")}`);
    const what = panel.cells?.label ?? (point.row ? panel.x.label : panel.y.label);
    const interval = point.low == null || point.high == null ? "" : ` [${number(point.low)}, ${number(point.high)}]`;
    const count = point.n == null ? "" : `, n = ${point.n.toLocaleString("en")}`;
    return [name, place, `${what}: ${number(point.value)}${interval}${count}`].filter(Boolean).join("\n");
  }

  function marksOf(panel, tracks) {
    if (panel.cells) {
      const edges = { x1: (d) => d.x - 0.5, x2: (d) => d.x + 0.5, y1: (d) => d.y - 0.5, y2: (d) => d.y + 0.5 };
      const cells = tracks.flat().filter((d) => d.value != null);
      const inked = { x: "x", y: "y", text: (d) => d.value.toFixed(2), fill: (d) => (d.value > 0.8 ? "white" : "black") };
      return [
        Plot.frame({ fill: "#bdbdbd" }),
        Plot.rect(cells, { ...edges, fill: "value", shapeRendering: "crispEdges" }),
        Plot.rect(panel.cells.boxed.map(([y, x]) => ({ x, y })), { ...edges, fill: "none", stroke: "black" }),
        panel.x.names && Plot.text(cells, inked),
      ];
    }
    const upright = panel.rows.length > 0;
    const rules = (upright ? Plot.ruleX : Plot.ruleY)(panel.levels, { stroke: "#888", clip: true });
    const lines = tracks.flatMap((points, at) => {
      const { colour, dash } = panel.series[at];
      const dots = { x: "x", y: "y", fill: colour, r: 2.5 };
      if (upright) return [Plot.ruleY(points, { y: "y", x1: "low", x2: "high", stroke: colour }), Plot.dot(points, dots)];
      const alone = points.filter((_, step) => points[step - 1]?.y == null && points[step + 1]?.y == null);
      return [
        Plot.areaY(points, { x: "x", y1: "low", y2: "high", fill: colour, fillOpacity: 0.14, clip: true }),
        Plot.line(points, { x: "x", y: "y", stroke: colour, strokeDasharray: dash, strokeLinecap: "butt", strokeWidth: 1.8, clip: true }),
        Plot.ruleX(alone, { x: "x", y1: "low", y2: "high", stroke: colour, strokeOpacity: 0.45, clip: true }),
        Plot.dot(alone, dots),
      ];
    });
    return [rules, ...lines];
  }

  function plot(panel, tracks, width) {
    const rows = panel.rows.length ? panel.rows : panel.y.names;
    const forLabel = rows && panel.y.label ? 2 * FONT : 0;
    const left = rows ? Math.min(widest(rows), 0.45 * width) + 14 + forLabel : 52;
    const scale = (axis) => ({ domain: axis.limits, type: axis.log ? "log" : "linear" });
    const label = (axis) => ({ label: axis.label || null, labelAnchor: "center", labelArrow: "none" });
    const named = (names) => ({ ticks: d3.range(names.length), tickFormat: (at) => names[at] });
    const xs = d3.ticks(...panel.x.limits, Math.max(3, (width - left) / 70));
    const isCounted = panel.cells || (!panel.rows.length && tracks.flat().every((point) => Number.isInteger(point.x)));
    const columns = panel.cells && panel.x.names;
    const bottom = columns ? 72 : 40;
    const sizes = panel.x.log && panel.x.names?.map(Number);
    const xTicks = columns ? { ...named(columns), tickRotate: -30 } : { ticks: sizes || (isCounted ? whole(xs) : xs), tickFormat: isCounted ? "d" : undefined };
    const yTicks = rows
      ? { ...named(rows), lineWidth: (left - forLabel - 10) / FONT }
      : panel.cells ? { ticks: whole(d3.ticks(...panel.y.limits, 5)), tickFormat: "d" } : { ticks: 5 };
    return Plot.plot({
      width,
      height: rows ? 90 + rows.length * Math.max(26, panel.series.length * 8) : Math.min(Math.max(0.62 * width, 210), 340),
      marginLeft: left,
      marginRight: 12,
      marginTop: 8,
      marginBottom: bottom,
      style: { fontSize: `${FONT}px`, background: "none" },
      x: scale(panel.x),
      y: scale(panel.y),
      color: panel.cells ? { type: "linear", scheme: "RdBu", domain: panel.cells.limits } : { type: "identity" },
      marks: [
        Plot.axisX({ ...label(panel.x), ...xTicks, labelOffset: bottom - 5 }),
        Plot.axisY({ ...label(panel.y), ...yTicks }),
        panel.cells ? null : Plot.gridY({ ticks: yTicks.ticks }),
        ...marksOf(panel, tracks),
      ],
    });
  }

  function makeReadable(holder, svg, panel, tracks) {
    const known = tracks.map((track) => track.filter((point) => point.value != null)).filter((track) => track.length);
    const place = (point) => [svg.scale("x").apply(point.x), svg.scale("y").apply(point.y)];
    const tip = d3.select(holder).append("div").attr("class", "al-tip").attr("role", "status");
    const ring = d3.select(svg).append("circle").attr("class", "al-ring").attr("r", 0);
    let current = null;

    function show(point) {
      current = point;
      tip.text(point ? describe(panel, point) : "");
      ring.attr("r", point ? 5 : 0);
      if (!point) return;
      const [x, y] = place(point);
      const { offsetWidth, offsetHeight } = tip.node();
      ring.attr("cx", x).attr("cy", y);
      tip.style("left", `${Math.max(0, Math.min(x - offsetWidth / 2, holder.clientWidth - offsetWidth))}px`);
      tip.style("top", `${y > offsetHeight + 12 ? y - offsetHeight - 12 : y + 12}px`);
    }

    const nearest = (points, [x, y]) => d3.least(points, (point) => Math.hypot(place(point)[0] - x, place(point)[1] - y));
    svg.onpointermove = svg.onpointerdown = (event) => show(nearest(known.flat(), d3.pointer(event, svg)));
    svg.onpointerleave = (event) => event.pointerType === "mouse" && show(null);
    holder.onfocus = () => current ?? show(known[0]?.[0]);
    holder.onblur = () => show(null);
    holder.onkeydown = (event) => {
      if (event.key === "Escape") return show(null);
      const up = panel.cells && panel.y.limits[0] < panel.y.limits[1] ? 1 : -1;
      const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [up, 0], ArrowDown: [-up, 0] }[event.key];
      if (!move || !known.length || event.altKey) return;
      event.preventDefault();
      const from = current ?? known[0][0];
      const at = known.findIndex((track) => track.includes(from));
      const track = known[(at + move[0] + known.length) % known.length];
      const beside = d3.least(track, (point) => (point.series && point.row ? Math.abs(point.y - from.y) : Math.abs(point.x - from.x)));
      show(track[track.indexOf(beside) + move[1]] ?? beside);
    };
  }

  // Returns the pictures: the panel, then its colour scale if it has one.
  function draw(holder, panel, width) {
    const tracks = tracksOf(panel);
    const svg = holder.appendChild(plot(panel, tracks, width));
    Object.assign(holder, { tabIndex: 0, role: "group", ariaLabel: `${panel.title}. The arrow keys read its values.` });
    makeReadable(holder, svg, panel, tracks);
    if (!panel.cells) return [svg];
    const scale = svg.legend("color", { label: panel.cells.label, width: Math.min(width, 260), marginLeft: 20, marginRight: 20, ticks: 4 });
    return [svg, holder.appendChild(scale)];
  }

  // The names that a panel's CSV columns take from its axes: of a point's place, and of its value.
  function namesOf(panel) {
    if (panel.cells) return { places: [panel.y.label, panel.x.label], value: panel.cells.label };
    if (panel.rows.length) return { places: [panel.rowName], value: panel.x.label };
    return { places: [panel.x.label], value: panel.y.label };
  }

  // Panels that measure different things get a column each.
  function csvColumns(panels) {
    const names = panels.map(namesOf);
    const byAxes = new Set([...names.flatMap((name) => name.places), ...names.map((name) => name.value)]);
    return ["panel", "set", "line", ...byAxes, "low", "high", "n"];
  }

  function records(panel) {
    const names = namesOf(panel);
    return tracksOf(panel).flat().map((point) => {
      const places = panel.cells ? [point.row, point.column] : [point.row ?? point.x];
      return {
        panel: panel.title.replaceAll("\n", ", "),
        set: point.series?.set || panel.set,
        line: point.series?.label,
        ...Object.fromEntries(d3.zip(names.places, places)),
        [names.value]: point.value,
        low: point.low,
        high: point.high,
        n: point.n,
      };
    });
  }

  return { draw, csvColumns, records };
})();
