// Tables. A figure that has rollouts behind it is a button that opens them.
// On a narrow screen the style sheet turns each row into a list, labelled from `data-label`.

function figureIn(cell, column) {
  const value = make("span", { class: "value" }, cell.text);
  const interval = cell.interval && make("span", { class: "interval" }, ` ${cell.interval}`);
  if (!Number.isInteger(cell.set)) return [value, interval];
  const figure = `${column.name} ${cell.text} ${cell.interval}`.trim();
  return make("button", { class: "link", onclick: () => read(cell.set, figure) }, value, interval);
}

function tableCell(cell, column) {
  const attributes = { class: column.figures && "figures", "data-label": column.heading };
  if (typeof cell === "string") return make("td", attributes, cell);
  return make("td", attributes, figureIn(cell, column));
}

function grid({ columns, rows }) {
  const headings = columns.map(({ heading, figures }) => make("th", { class: figures && "figures", scope: "col" }, heading));
  const body = rows.map((row) => make("tr", {}, row.map((cell, index) => tableCell(cell, columns[index]))));
  return make(
    "div",
    { class: "scroll" },
    make("table", {}, make("thead", {}, make("tr", {}, headings)), make("tbody", {}, body)),
  );
}

function csvButton({ file, csv }) {
  return button("CSV", () => {
    // The byte order mark tells a spreadsheet that this is UTF-8.
    const blob = new Blob(["\ufeff", csv], { type: "text/csv" });
    download(`${file}.csv`, URL.createObjectURL(blob));
  });
}

function tableBlock(block) {
  return make("figure", {}, bar(make("h3", {}, block.title), csvButton(block)), grid(block), note(block.note));
}
