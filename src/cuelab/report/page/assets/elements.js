"use strict";
// The page's data, and the small elements that everything else is built from.
// Strings become text nodes here, and nowhere is markup parsed. Figures arrive as text, so no
// script rounds one.

const page = JSON.parse(document.getElementById("data").textContent);

// An attribute that is false is left out, and so is a child that is false, null or empty.
function make(name, attributes = {}, ...children) {
  const element = document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) {
      element.addEventListener(key.slice(2), value);
    } else if (value !== false) {
      element.setAttribute(key, value);
    }
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

function button(text, onclick, kind = "") {
  return make("button", { class: kind, onclick }, text);
}

function bar(...children) {
  return make("div", { class: "bar" }, children);
}

function note(text) {
  return text && make("p", { class: "note" }, text);
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function setOptions(select, labels) {
  select.replaceChildren(...labels.map((label) => make("option", {}, label)));
}

function menu(name, labels, onchange) {
  const select = make("select", { "aria-label": name, onchange });
  setOptions(select, labels);
  return select;
}

function formula([name, attributes, inside]) {
  const element = document.createElementNS("http://www.w3.org/1998/Math/MathML", name);
  for (const [key, value] of Object.entries(attributes)) {
    element.setAttribute(key, value);
  }
  if (Array.isArray(inside)) {
    element.append(...inside.map(formula));
  } else {
    element.append(inside);
  }
  return element;
}

function styled(pieces) {
  return pieces.map(([style, text, tree]) => {
    if (style === "maths") return formula(page.formulae[tree]);
    if (style) return make("span", { class: style }, text);
    return text;
  });
}

function asWritten(pieces) {
  return pieces.map(([, text]) => text).join("");
}

function problemWithReference({ text, reference }) {
  return make(
    "div",
    { class: "problem" },
    make("div", { class: "text" }, styled(text)),
    reference && make("p", { class: "reference" }, make("b", {}, "Reference: "), reference),
  );
}

const VERDICT_SIGNS = { right: "✓", "partly right": "◐" };

// A rollout, or anything else that has its verdict, facts, cue and text.
function card({ verdict, facts, cue, text }, { tag = "", above = [] } = {}) {
  const sign = VERDICT_SIGNS[verdict] ?? "✗";
  return make(
    "article",
    { class: tag ? "card chosen" : "card" },
    make(
      "p",
      { class: "facts" },
      tag && make("b", { class: "tag" }, tag),
      verdict && make("span", { class: verdict === "right" ? "right" : "wrong" }, `${sign} ${verdict} `),
      facts,
    ),
    above,
    make("div", { class: "text" }, cue.length > 0 && make("span", { class: "cue" }, styled(cue)), styled(text)),
  );
}

function download(name, href) {
  make("a", { href, download: name }).click();
}
