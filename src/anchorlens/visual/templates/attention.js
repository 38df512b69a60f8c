// Draws every attention view that is not drawn yet, once it is open. A notebook runs this once for each cell.
(() => {
  const HINT = "Each row is a token, attending to the tokens in the columns. For its weights, point at a cell, or tab to the map and use the arrow keys.";
  const range = (from, to) => Array.from({ length: to - from }, (_, at) => from + at);
  const sum = (values) => values.reduce((total, value) => total + value, 0);

  async function start(view) {
    window.anchorlensLibrary ??= anchorlensUnpack(window.anchorlensCircuitsVis)
      .text()
      .then((code) => new Function(code + ";return CircuitsVis;")());
    const library = await window.anchorlensLibrary;
    const weights = new Float32Array(await anchorlensUnpack(view.dataset.weights).arrayBuffer());
    const { size, shared, blocked, blockedHeads } = JSON.parse(view.dataset.layout);
    const [head, scale, unfold, readout] = ["head", "scale", "unfold", "readout"].map((name) => view.querySelector(`.al-${name}`));
    const charts = [...view.querySelectorAll(".al-chart")];
    const labels = [...view.querySelector(".al-queries").children].map((label) => label.textContent.trim());
    const heads = blockedHeads.length;
    let cells = []; // the positions in each row or column: the shared prompt is one cell while it is folded
    let cursor = null; // the [query, key] that the arrow keys have reached

    const chosen = () => (head.value === "mean" ? range(0, heads) : [Number(head.value)]);
    const isBlocked = (query, key) => query > key && blocked.includes(cells[key][0]) && chosen().every((at) => blockedHeads[at]);
    const name = (cell) => (cells[cell].length > 1 ? "the shared prompt" : labels[cells[cell][0] + Boolean(shared)].replace(/ (\d+)$/, " ($1)"));

    function weight(pass, query, key) {
      const rows = chosen().flatMap((at) => cells[query].map((position) => ((pass * heads + at) * size + position) * size));
      return sum(rows.map((row) => sum(cells[key].map((position) => weights[row + position])))) / rows.length;
    }

    function draw() {
      const folded = unfold.checked ? 0 : shared;
      cells = [...(folded ? [range(0, folded)] : []), ...range(folded, size).map((position) => [position])];
      view.classList.toggle("al-is-folded", folded > 0);
      view.style.setProperty("--tokens", cells.length);
      charts.forEach((chart, pass) => {
        const target = document.createElement("div");
        target.id = `al-chart-${(window.anchorlensViews = (window.anchorlensViews ?? 0) + 1)}`;
        chart.replaceChildren(target);
        library.render(target.id, library.AttentionPattern, {
          tokens: cells.map((_, cell) => name(cell)),
          attention: cells.map((_, query) => cells.map((_, key) => weight(pass, query, key))),
          maxValue: Number(scale.value),
          positiveColor: "#08306b",
          upperTriColor: "#e9e4d8",
          showAxisLabels: false, // its own labels skip tokens and cannot mark spans
        });
        for (const key of range(0, cells.length - 1).filter((key) => pass && isBlocked(key + 1, key))) {
          const column = chart.appendChild(document.createElement("span"));
          column.className = "al-hatched";
          column.style.setProperty("--key", key);
        }
      });
    }

    function describe(query, key) {
      const [clean, after] = [0, 1].map((pass) => Number(weight(pass, query, key).toPrecision(3)));
      readout.textContent = `${name(query)} to ${name(key)}: clean ${clean}, knocked out ${after}${isBlocked(query, key) ? " (blocked)" : ""}`;
    }

    const within = (cell) => Math.max(0, Math.min(cells.length - 1, cell));

    function point(event) {
      const box = event.currentTarget.getBoundingClientRect();
      const cell = (fraction) => within(Math.floor(fraction * cells.length));
      describe(cell((event.clientY - box.top) / box.height), cell((event.clientX - box.left) / box.width));
    }

    // It starts in the last row, which is the token that the probe reads.
    function moveCursor([down, right]) {
      const [query, key] = cursor ?? [cells.length - 1, 0];
      cursor = [within(query + down), within(key + right)];
      view.style.setProperty("--cursor-query", cursor[0]);
      view.style.setProperty("--cursor-key", cursor[1]);
      describe(...cursor);
    }

    head.onchange = scale.onchange = unfold.onchange = draw;
    for (const chart of charts) {
      chart.onmousemove = point;
      chart.onmouseleave = chart.onblur = () => (readout.textContent = HINT);
      chart.onfocus = () => chart.matches(":focus-visible") && moveCursor([0, 0]);
      chart.onkeydown = (event) => {
        const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
        if (!move || event.altKey) return;
        event.preventDefault();
        event.stopPropagation(); // or Jupyter moves to another cell
        moveCursor(move);
      };
    }
    readout.textContent = HINT;
    // circuitsvis finds its target by id, and JupyterLab detaches cells that are out of sight.
    if (view.isConnected) return draw();
    new IntersectionObserver((_, observer) => {
      if (!view.isConnected) return;
      observer.disconnect();
      draw();
    }).observe(view);
  }

  for (const view of document.querySelectorAll(".al-attention")) {
    if (view.started) continue;
    view.started = true;
    const fold = view.closest("details:not([open])");
    if (fold) fold.addEventListener("toggle", () => start(view), { once: true });
    else start(view);
  }
})();
