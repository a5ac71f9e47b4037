// The last section: every rollout on the page, by run, condition, outcome and text.

const SHOWN_AT_ONCE = 10;
const OUTCOMES = {
  "Any outcome": () => true,
  right: ({ verdict }) => verdict === "right",
  "not right": ({ verdict }) => verdict !== "" && verdict !== "right",
  wrong: ({ verdict }) => verdict === "wrong",
  "no answer": ({ verdict }) => verdict === "no answer",
  "cut off": ({ cutOff }) => cutOff,
  "with a marker": hasMarker,
};

function formulaText([, , inside]) {
  return Array.isArray(inside) ? inside.map(formulaText).join("") : inside;
}

function asDisplayed(pieces) {
  return pieces.map(([style, text, tree]) => (style === "maths" ? formulaText(page.formulae[tree]) : text)).join("");
}

// Typesetting changes spaces, minus signs and the forms of letters, so a search ignores those.
function searchable(text) {
  return text.normalize("NFKC").toLowerCase().replaceAll("−", "-").replace(/[\s·↵⇥]/g, "");
}

const searchTexts = new Map();

// A rollout is found by its text as it is displayed, and as the model wrote it.
function searchText(rollout) {
  if (!searchTexts.has(rollout)) {
    const texts = [page.problems[rollout.problem].text, [...rollout.cue, ...rollout.text]];
    const forms = texts.flatMap((pieces) => [asDisplayed(pieces), asWritten(pieces)]);
    searchTexts.set(rollout, forms.map(searchable).join("\n"));
  }
  return searchTexts.get(rollout);
}

function listedCard(rollout) {
  const condition = page.conditions[rollout.condition];
  const source = make("p", { class: "facts" }, `${page.runs[condition.run].name}: ${condition.name}`);
  return card(rollout, { above: [source, problemWithReference(page.problems[rollout.problem])] });
}

function fillBrowser(element) {
  const search = make("input", { type: "search", placeholder: "Search problems and responses", "aria-label": "Search", oninput: update });
  const runMenu = menu("Run", ["Any run", ...page.runs.map((run) => run.name)], chooseRun);
  const conditionMenu = menu("Condition", [], update);
  const outcomeMenu = menu("Outcome", Object.keys(OUTCOMES), update);
  const matches = make("p", { class: "matches", "aria-live": "polite" });
  const list = make("div");
  const more = button("Show more", extend, "solid");
  let conditions = []; // those of the chosen run
  let found = [];

  function extend() {
    const shown = list.children.length;
    list.append(...found.slice(shown, shown + SHOWN_AT_ONCE).map(listedCard));
    more.hidden = list.children.length === found.length;
  }

  function update() {
    const chosen = conditions[conditionMenu.selectedIndex - 1];
    const allowed = new Set(chosen ? [chosen] : conditions);
    const hasOutcome = OUTCOMES[outcomeMenu.value];
    const sought = searchable(search.value);
    found = page.rollouts.filter(
      (rollout) =>
        allowed.has(page.conditions[rollout.condition]) &&
        hasOutcome(rollout) &&
        (!sought || searchText(rollout).includes(sought)),
    );
    matches.textContent = counted(found.length, "rollout");
    list.replaceChildren();
    extend();
  }

  function chooseRun() {
    const run = runMenu.selectedIndex - 1;
    conditions = page.conditions.filter((condition) => run < 0 || condition.run === run);
    conditions.sort((a, b) => a.run - b.run);
    const namesRun = run < 0 && page.runs.length > 1;
    const label = (condition) => (namesRun ? `${page.runs[condition.run].name}: ${condition.name}` : condition.name);
    setOptions(conditionMenu, ["Any condition", ...conditions.map(label)]);
    update();
  }

  element.append(bar(search, runMenu, conditionMenu, outcomeMenu), matches, list, more);
  chooseRun();
}
