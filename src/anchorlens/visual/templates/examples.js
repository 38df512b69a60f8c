// The table of examples. Only one page of rows is in the document at a time, and text goes in as text.
(async () => {
  const PAGE = 25;
  const MISSING = 255;
  const field = (name) => document.getElementById(`examples-${name}`);
  const table = field("table");
  const rows = await anchorlensUnpack(table.dataset.rows).json();
  const numbers = new Uint8Array(await anchorlensUnpack(table.dataset.numbers).arrayBuffer());
  const layers = field("layer").options.length;
  let matches = [];
  let first = 0;

  rows.forEach((row, index) => {
    row.index = index;
    row.text = [row.id, row.question, row.response, row.gold, row.skipped].join("\n").toLowerCase();
  });

  const number = (kind, row) =>
    layers ? numbers[(kind * layers + field("layer").selectedIndex) * rows.length + row.index] : MISSING;
  const pathway = (row) => ["A", "Q"][number(0, row)] ?? "none";
  const probability = (kind, row) => (number(kind, row) === MISSING ? "" : (number(kind, row) / 100).toFixed(2));

  function filter() {
    const words = field("search").value.toLowerCase().split(/\s+/);
    const [set, wanted] = [field("set").value, field("pathway").value];
    matches = rows.filter(
      (row) =>
        (!set || row.dataset === set) &&
        (!wanted || pathway(row) === wanted) &&
        words.every((word) => row.text.includes(word)),
    );
    show(0);
  }

  function show(start) {
    first = start;
    const page = matches.slice(first, first + PAGE);
    table.tBodies[0].replaceChildren();
    for (const row of page) {
      const line = table.tBodies[0].insertRow();
      const cells = [
        row.dataset,
        row.id,
        row.question,
        row.response,
        row.answer,
        row.gold,
        row.correct === null ? "" : row.correct ? "right" : "wrong",
        pathway(row) === "none" ? "" : pathway(row),
        probability(1, row),
        probability(2, row),
        [row.skipped && `Skipped: ${row.skipped}`, row.truncated && "Cut off"].filter(Boolean).join("\n"),
      ];
      for (const text of cells) line.insertCell().textContent = text;
    }
    const [from, to, total] = [first + 1, first + page.length, matches.length].map((n) => n.toLocaleString("en"));
    field("count").textContent = page.length ? `${from} to ${to} of ${total}` : "No example matches";
    field("previous").disabled = first === 0;
    field("next").disabled = first + PAGE >= matches.length;
  }

  for (const name of ["search", "set", "pathway", "layer"]) field(name).oninput = filter;
  field("previous").onclick = () => show(first - PAGE);
  field("next").onclick = () => show(first + PAGE);
  filter();
})();
