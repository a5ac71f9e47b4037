// Reading rollouts: those behind a number, and all of them by search.

const PAGE_SIZE = 10;
const dialog = document.querySelector("dialog");
const whole = (pieces) => pieces.map(([, text]) => text).join("");
const TESTS = {
  cued: (rollout) => rollout.cue !== "",
  marked: (rollout) => rollout.text.some(([style]) => style === "marker"),
  starts: (rollout, opening) => whole(rollout.text).startsWith(opening),
};

function behind({ sources, where }) {
  const passes = (rollout, [key, value]) => TESTS[key]?.(rollout, value) ?? [value].flat().includes(rollout[key]);
  const tests = Object.entries(where);
  return page.rollouts.filter((r) => sources.includes(r.source) && tests.every((test) => passes(r, test)));
}

const leads = (link) => Boolean(link?.sources.length);
const problem = (pieces) => make("div", { class: "text problem" }, styled(pieces));

function outcome({ correct, finish, answer }) {
  if (correct === null) return "";
  const why = finish === "length" ? "cut off" : answer === null ? "no answer" : "wrong";
  return make("span", { class: correct ? "right" : "wrong" }, correct ? "✓ right " : `✗ ${why} `);
}

function response({ cue, text }) {
  const opening = cue.length > 40 ? cue : visible(cue);
  return make("div", { class: "text", tabindex: 0 }, cue && make("span", { class: "cue" }, opening), styled(text));
}

function card(rollout, ...more) {
  const facts = [
    rollout.answer !== null && `answer ${rollout.answer}`,
    `${rollout.tokens} tokens`,
    rollout.step !== null && `step ${rollout.step}`,
    more.length > 0 && page.sources.length > 1 && page.sources[rollout.source].name,
  ];
  const heading = make("p", { class: "count" }, outcome(rollout), facts.filter(Boolean).join(" · "));
  return make("article", { class: "card" }, heading, more, response(rollout));
}

function read(link) {
  const sides = [link, link.beside].filter(Boolean).map((side) => [side.label, Map.groupBy(behind(side), (r) => r.problem)]);
  const problems = [...sides[0][1].keys()];
  const body = make("div", { "aria-live": "polite" });
  let at = 0;
  const move = (by) => {
    at = (at + by + problems.length) % problems.length;
    const column = ([label, found]) => {
      const cards = (found.get(problems[at]) ?? []).slice(0, 4).map((rollout) => card(rollout));
      return make("div", {}, make("h3", {}, label), cards.length ? cards : make("p", { class: "note" }, "None for this problem is on this page."));
    };
    body.replaceChildren(
      make("p", { class: "count" }, `Problem ${at + 1} of ${problems.length} on this page`),
      problem(page.problems[problems[at]]),
      make("div", { class: "columns" }, sides.map(column)),
    );
  };
  const turn = problems.length > 1 ? [button("← Previous", () => move(-1), "solid"), button("Next →", () => move(1), "solid")] : [];
  dialog.replaceChildren(bar(make("h3", { id: "reading" }, link.label), turn, button("Close", () => dialog.close(), "solid")), body);
  dialog.onkeydown = ({ key }) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (by && problems.length) move(by);
  };
  if (problems.length) move(0);
  else body.append("None of these rollouts is among those on this page.");
  dialog.showModal();
}

function browser(element) {
  const choices = (label, options) => {
    const menu = make("select", { "aria-label": label }, make("option", {}, label), options.map(([text]) => make("option", {}, text)));
    menu.passes = (rollout) => !menu.selectedIndex || options[menu.selectedIndex - 1][1](rollout);
    return menu;
  };
  const cues = [...new Set(page.rollouts.map((rollout) => rollout.cue))].filter((cue) => cue.length <= 40).slice(0, 200);
  const menus = [
    choices("Any run", page.sources.flatMap(({ name, shown }, n) => (shown ? [[name, (r) => r.source === n]] : []))),
    choices("Any cue", cues.map((cue) => [visible(cue) || "no cue", (r) => r.cue === cue])),
    choices("Right or not", [["right", (r) => r.correct], ["not right", (r) => r.correct === false]]),
    choices("Any ending", [
      ["answered", (r) => r.finish === "stop" && r.answer !== null],
      ["no answer", (r) => r.finish === "stop" && r.answer === null],
      ["cut off", (r) => r.finish === "length"],
    ]),
  ];
  const search = make("input", { type: "search", placeholder: "Search problems and responses", "aria-label": "Search" });
  const [count, list] = [make("p", { class: "count", "aria-live": "polite" }), make("div")];
  const more = button("Show more", () => extend(), "solid");
  let found = [];
  const extend = () => {
    const next = found.slice(list.children.length, list.children.length + PAGE_SIZE);
    list.append(...next.map((rollout) => card(rollout, problem(page.problems[rollout.problem]))));
    more.hidden = list.children.length === found.length;
  };
  const update = () => {
    const sought = search.value.toLowerCase();
    const holds = (r) => (r.searched ??= `${whole(page.problems[r.problem])}\n${r.cue}${whole(r.text)}`.toLowerCase()).includes(sought);
    found = page.rollouts.filter((r) => menus.every((menu) => menu.passes(r)) && (!sought || holds(r)));
    count.textContent = `${found.length.toLocaleString("en")} match`;
    list.replaceChildren();
    extend();
  };
  element.append(bar(search, menus), count, list, more);
  element.addEventListener("input", update);
  update();
}
