"use strict";
// Strings become text nodes here, and nowhere is markup parsed.

const page = JSON.parse(document.getElementById("data").textContent);
const formulae = new Map(Object.entries(page.formulae));

function make(name, attributes = {}, ...children) {
  const element = document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false) element.setAttribute(key, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

const button = (text, onclick, kind = "") => make("button", { class: kind, onclick }, text);
const bar = (...children) => make("div", { class: "bar" }, ...children);
const visible = (text) => text.replace(/[ \n\t]/g, (c) => ({ " ": "·", "\n": "↵", "\t": "⇥" })[c]);
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function formula([name, attributes, inside]) {
  const element = document.createElementNS("http://www.w3.org/1998/Math/MathML", name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...(Array.isArray(inside) ? inside.map(formula) : [inside]));
  return element;
}

function styled(pieces) {
  return pieces.map(([style, text]) => {
    if (style === "maths") return formulae.get(text) ? formula(formulae.get(text)) : text;
    return style ? make("span", { class: style }, text) : text;
  });
}

function download(name, href) {
  make("a", { href, download: name.replace(/[^\w.]+/g, "-") }).click();
}

function saveTable(title, header, rows) {
  // An apostrophe keeps a spreadsheet from taking text for a formula.
  const safe = (cell) =>
    typeof cell === "number"
      ? cell
      : `"${(cell ?? "").replace(/(^|[;\t\n\r])(?=[\s"]*[=+\-@＝＋－＠])/g, "$1'").replaceAll('"', '""')}"`;
  const text = [header, ...rows].map((row) => row.map(safe).join(",")).join("\r\n");
  download(`${title}.csv`, URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" })));
}

function table(header, rows, left, links) {
  const side = (index) => ({ class: index < left ? "left" : false });
  const cell = (text, index, link) =>
    make("td", side(index), !index && leads(link) ? button(text, () => read(link), "link") : text);
  return make(
    "div",
    { class: "scroll", tabindex: 0 },
    make(
      "table",
      {},
      make("tr", {}, header.map((name, index) => make("th", { ...side(index), scope: "col" }, name))),
      rows.map((row, n) => make("tr", {}, row.map((text, index) => cell(text, index, links[n])))),
    ),
  );
}
