// Draws every attention view that is not drawn yet. A notebook runs this once for each cell.
(() => {
  const HINT = "Each row is a token, attending to the tokens in the columns. Point at a cell for its weights.";

  window.anchorlensLibrary ??= anchorlensUnpack(window.anchorlensCircuitsVis)
    .text()
    .then((code) => new Function(code + ";return CircuitsVis;")());

  async function start(view) {
    const library = await window.anchorlensLibrary;
    const weights = new Float32Array(await anchorlensUnpack(view.dataset.weights).arrayBuffer());
    const tokens = [...view.querySelectorAll(".al-token bdi")].map((token) => token.textContent);
    const [head, scale, readout] = [".al-head", ".al-scale", ".al-readout"].map((name) => view.querySelector(name));
    const charts = [...view.querySelectorAll(".al-chart")];
    const size = tokens.length;
    const heads = weights.length / (2 * size * size);

    function weight(pass, query, key) {
      const of = (index) => weights[((pass * heads + index) * size + query) * size + key];
      if (head.value !== "mean") return of(Number(head.value));
      let sum = 0;
      for (let index = 0; index < heads; index++) sum += of(index);
      return sum / heads;
    }

    function draw() {
      charts.forEach((chart, pass) => {
        const target = document.createElement("div");
        target.id = `al-chart-${(window.anchorlensCharts = (window.anchorlensCharts ?? 0) + 1)}`;
        chart.replaceChildren(target);
        library.render(target.id, library.AttentionPattern, {
          tokens,
          attention: tokens.map((_, query) => tokens.map((_, key) => weight(pass, query, key))),
          maxValue: Number(scale.value),
          positiveColor: "#08306b",
          upperTriColor: "#e9e4d8",
          showAxisLabels: false, // its own labels skip tokens and cannot mark spans
        });
      });
    }

    function describe(event) {
      const box = event.currentTarget.getBoundingClientRect();
      const cell = (fraction) => Math.max(0, Math.min(size - 1, Math.floor(fraction * size)));
      const query = cell((event.clientY - box.top) / box.height);
      const key = cell((event.clientX - box.left) / box.width);
      const [clean, after] = [0, 1].map((pass) => Number(weight(pass, query, key).toPrecision(3)));
      readout.textContent = `${tokens[query]} (${query}) to ${tokens[key]} (${key}): clean ${clean}, knocked out ${after}`;
    }

    head.onchange = scale.onchange = draw;
    for (const chart of charts) {
      chart.onmousemove = describe;
      chart.onmouseleave = () => (readout.textContent = HINT);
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
    start(view);
  }
})();
