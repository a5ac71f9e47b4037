// The other kinds of block, and putting the page together.

function tokens({ title, examples }) {
  const body = make("div");
  const chances = (name, likeliest) =>
    make(
      "div",
      {},
      make("p", { class: "count" }, `The ${name} model expects`),
      likeliest.map(([token, share]) =>
        make("div", { class: "chance" }, make("span", {}, visible(token)), make("i", { style: `width: ${100 * share}%` }), percent(share)),
      ),
    );
  const show = ({ problem: asked, tokens: views }) => {
    const most = Math.max(0.05, ...views.map((view) => view.kl));
    const detail = make("div", { class: "card", "aria-live": "polite" });
    const choose = (n) => {
      buttons.forEach((element, index) => {
        element.setAttribute("aria-pressed", index === n);
        element.tabIndex = index === n ? 0 : -1;
      });
      detail.replaceChildren(
        make("p", { class: "count" }, `Position ${n}: a divergence of ${views[n].kl.toFixed(3)} nats`),
        make("div", { class: "columns" }, chances("base", views[n].base), chances("tuned", views[n].tuned)),
      );
    };
    const buttons = views.map(({ token, kl }, n) =>
      make(
        "button",
        {
          class: "token",
          style: `background: rgb(230 159 0 / ${0.05 + 0.7 * Math.sqrt(kl / most)})`,
          onclick: () => choose(n),
          onfocus: () => choose(n),
          onkeydown: ({ key }) => buttons[n + { ArrowLeft: -1, ArrowRight: 1 }[key]]?.focus(),
        },
        token.trim() ? token.replaceAll("\n", "↵") : visible(token),
      ),
    );
    const hint = make("p", { class: "note" }, "Darker tokens are where the models differ more. Choose one, or use the arrow keys.");
    body.replaceChildren(problem([["", asked]]), make("div", {}, buttons), hint, detail);
    choose(views.findIndex((view) => view.kl === Math.max(...views.map((other) => other.kl))));
  };
  const menu = make(
    "select",
    { "aria-label": "Response", oninput: () => show(examples[menu.selectedIndex]) },
    examples.map((_, n) => make("option", {}, `Response ${n + 1}`)),
  );
  show(examples[0]);
  return make("figure", { class: "tokens" }, bar(make("h3", {}, title), menu), body);
}

function trace({ title, problem: asked, stages }) {
  const body = make("div", { class: "card", "aria-live": "polite" });
  const show = () => {
    const stage = stages[slider.value];
    body.replaceChildren(make("p", { class: "count" }, outcome(stage), `after ${stage.step} steps`), response(stage));
  };
  const slider = make("input", { type: "range", min: 0, max: stages.length - 1, value: stages.length - 1, "aria-label": "Step", oninput: show });
  show();
  const hint = make("p", { class: "note" }, "Phrases that are also in the worked example are underlined.");
  const copies = stages.some((stage) => stage.text.some(([style]) => style === "copied"));
  return make("figure", { class: "trace" }, bar(make("h3", {}, title), slider), problem(asked), body, copies && hint);
}

const BLOCKS = {
  chart,
  tokens,
  trace,
  note: ({ text }) => make("p", { class: "note" }, text),
  table: ({ title, header, rows, left, links }) =>
    make("figure", {}, bar(make("h3", {}, title), button("CSV", () => saveTable(title, header, rows))), table(header, rows, left, links)),
  passages: ({ title, rows }) =>
    rows.length > 0 &&
    make(
      "figure",
      {},
      make("h3", {}, title),
      make("dl", {}, rows.flatMap(([label, pieces]) => [make("dt", {}, label), make("dd", { class: "text" }, styled(pieces.map(([style, text]) => [style, text.replaceAll("\n", "↵")])))])),
    ),
};

page.views.forEach((blocks, n) => {
  const made = blocks.map((block) => BLOCKS[block.kind](block)).filter(Boolean);
  document.querySelector(`#view-${n} .blocks`).append(...made);
});
document.querySelectorAll(".browser").forEach(browser);

const redraw = () => drawn.forEach((block, plot) => draw(plot, block));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
document.getElementById("theme").addEventListener("click", () => {
  document.documentElement.style.colorScheme = isDark() ? "light" : "dark";
  redraw();
});
dialog.addEventListener("click", ({ target, clientX, clientY }) => {
  const { left, right, top, bottom } = dialog.getBoundingClientRect();
  if (target === dialog && (clientX < left || clientX > right || clientY < top || clientY > bottom)) dialog.close();
});
