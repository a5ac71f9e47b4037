// The other kinds of block, and putting the page together.

const LEAST_FULL_WEIGHT = 0.05; // so that a response with no large weight stays pale

function predictionBars(heading, likeliest) {
  const row = ([token, share, text]) =>
    make("div", { class: "chance" }, make("span", {}, token), make("i", { style: `width: ${100 * share}%` }), text);
  return make("div", {}, make("p", { class: "facts" }, heading), likeliest.map(row));
}

function colouredResponse({ problem, tokens }, measure) {
  const weights = tokens.map((token) => token.value);
  const heaviest = Math.max(...weights);
  const details = make("div", { class: "card", "aria-live": "polite" });

  function choose(position) {
    buttons.forEach((element, index) => {
      element.setAttribute("aria-pressed", index === position);
      element.tabIndex = index === position ? 0 : -1;
    });
    const { text, predictions } = tokens[position];
    details.replaceChildren(
      make("p", { class: "facts" }, `Position ${position}. ${measure}: ${text}`),
      make("div", { class: "columns" }, Object.entries(predictions).map((entry) => predictionBars(...entry))),
    );
  }

  const buttons = tokens.map(({ token, value }, position) => {
    const strength = Math.sqrt(value / Math.max(heaviest, LEAST_FULL_WEIGHT));
    const attributes = {
      class: "token",
      style: `--strength: ${strength}`,
      onclick: () => choose(position),
      onfocus: () => choose(position),
      onkeydown: ({ key }) => buttons[position + { ArrowLeft: -1, ArrowRight: 1 }[key]]?.focus(),
    };
    return make("button", attributes, token);
  });
  choose(weights.indexOf(heaviest));

  // The legend is drawn in the tokens' own colours, so it is true in any theme.
  const swatch = (strength, text) => make("span", { class: "swatch", style: `--strength: ${strength}` }, text);
  const legend = make("p", { class: "note" }, `${measure}: `, swatch(0, "low"), swatch(0.5, "middle"), swatch(1, "high"), " Choose a token, or use the arrow keys.");
  return [problemWithReference({ text: problem }), make("div", {}, buttons), legend, details];
}

function tokensBlock({ title, measure, responses }) {
  const body = make("div");
  const show = () => body.replaceChildren(...colouredResponse(responses[choice.selectedIndex], measure));
  const choice = menu("Response", responses.map((_, index) => `Response ${index + 1}`), show);
  show();
  return make("figure", { class: "tokens" }, bar(make("h3", {}, title), choice), body);
}

function timelineBlock({ title, problem, moments }) {
  const body = make("div", { "aria-live": "polite" });
  const show = () => body.replaceChildren(card(moments[slider.value]));
  const last = moments.length - 1;
  const slider = make("input", { type: "range", min: 0, max: last, value: last, "aria-label": "Step", oninput: show });
  show();
  const copies = moments.some((moment) => moment.text.some(([style]) => style === "copied"));
  const legend = copies && note("Phrases that are also in the worked example are underlined.");
  return make("figure", { class: "timeline" }, bar(make("h3", {}, title), slider), problemWithReference(problem), body, legend);
}

function passagesBlock({ title, passages }) {
  const passage = ({ label, pieces }) =>
    make("div", { class: "passage" }, label && make("p", { class: "label" }, label), make("div", { class: "text" }, styled(pieces)));
  return make("figure", {}, make("h3", {}, title), passages.map(passage));
}

function findingBlock({ text, anchor }) {
  return make("p", { class: "finding minor" }, anchor ? make("a", { href: `#${anchor}` }, text) : text);
}

const BLOCKS = {
  chart: chartBlock,
  finding: findingBlock,
  note: ({ text }) => note(text),
  passages: passagesBlock,
  table: tableBlock,
  timeline: timelineBlock,
  tokens: tokensBlock,
  verbatim: ({ title, text }) => make("figure", {}, make("h3", {}, title), make("pre", {}, text)),
};

page.views.forEach(({ blocks }, number) => {
  const elements = blocks.map((block) => BLOCKS[block.kind](block));
  document.querySelector(`#view-${number} .blocks`).append(...elements);
});
document.querySelector(".blocks:has(button.link)")?.prepend(note("Choose an underlined figure, a bar or a point to read the rollouts behind it."));
document.querySelectorAll(".browser").forEach(fillBrowser);

fitCharts();
addEventListener("resize", fitCharts);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawCharts);
document.getElementById("theme").addEventListener("click", () => {
  document.documentElement.style.colorScheme = isDark() ? "light" : "dark";
  redrawCharts();
});

// In a notebook's frame, following a link to an anchor would load the notebook into the frame.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || location.protocol !== "about:") return;
  event.preventDefault();
  document.querySelector(link.getAttribute("href")).scrollIntoView();
});
