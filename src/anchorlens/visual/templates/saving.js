// Saving what the page shows, with no request.
window.anchorlensSave = (() => {
  function file(title, ending, type, content) {
    const link = document.createElement("a");
    link.download = `${title.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, "-").replace(/^-|-$/g, "")}.${ending}`;
    link.href = URL.createObjectURL(new Blob([content], { type }));
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 10000);
  }

  // As in our other CSV files, an apostrophe stops a spreadsheet from running text as a formula.
  function cell(value) {
    if (typeof value !== "string") return value ?? "";
    const isFormula = /^(\s*[=+\-@]|[\t\r])/.test(value) && Number.isNaN(Number(value));
    return `"${isFormula ? "'" : ""}${value.replaceAll('"', '""')}"`;
  }

  function csv(title, names, records) {
    const lines = [names, ...records.map((record) => names.map((name) => record[name]))];
    file(title, "csv", "text/csv", `\ufeff${lines.map((line) => line.map(cell).join()).join("\r\n")}\r\n`);
  }

  for (const button of document.querySelectorAll("button[data-records]")) {
    button.onclick = async () => {
      const records = await anchorlensUnpack(button.dataset.records).json();
      const set = anchorlensView.set;
      const shown = records.filter((record) => !set || (record.dataset ?? set) === set);
      csv(button.dataset.title, Object.keys(records[0]), shown);
    };
  }
  return { csv, svg: (title, node) => file(title, "svg", "image/svg+xml", new XMLSerializer().serializeToString(node)) };
})();
