// The reader: the rollouts behind one figure, problem by problem, next to those of its baseline.
// The dialog has a fixed size and its controls are made once, so they neither move nor lose focus.

const dialog = document.querySelector("dialog");
const SNIPPET = 60; // characters of a problem, in the list of them
const HIGHLIGHTS = { cue: "the forced cue", marker: "a revision marker", copied: "also in a worked example" };

function hasMarker(rollout) {
  return rollout.text.some(([style]) => style === "marker");
}

// The run and the condition of a rollout, with all that sets that condition apart.
function conditionDetails({ run, sampling, changes }) {
  return make(
    "div",
    { class: "condition" },
    make("p", { class: "facts" }, `${page.runs[run].name}: ${sampling}`),
    Object.entries(changes).map(([name, text]) => make("p", { class: "change" }, make("b", {}, `${name}: `), text)),
  );
}

// One set's rollouts of one problem. `entry` is undefined if the set has none.
function column(set, entry) {
  const heading = make("h3", {}, set.label);
  if (!entry) return make("div", { class: "side" }, heading, note("It has no rollouts of this problem."));
  const rollouts = entry.rollouts.map((number) => page.rollouts[number]);
  const details = new Map();
  for (const rollout of rollouts) {
    const element = conditionDetails(page.conditions[rollout.condition]);
    details.set(element.textContent, element);
  }
  const chosen = new Set(set.chosen);
  const lacksSome = rollouts.length < entry.total;
  return make(
    "div",
    { class: "side" },
    heading,
    make("p", { class: "outcome" }, entry.outcome),
    lacksSome && note(`This page holds ${rollouts.length} of these ${counted(entry.total, "rollout")}.`),
    [...details.values()],
    entry.rollouts.map((number) => card(page.rollouts[number], { tag: chosen.has(number) ? "chosen" : "" })),
  );
}

// What each kind of highlight in this element means.
function legendOf(element) {
  const used = Object.entries(HIGHLIGHTS).filter(([style]) => element.querySelector(`.${style}`));
  return make("p", { class: "legend" }, used.length > 0 && "Highlights:", used.map(([style, meaning]) => make("span", { class: style }, meaning)));
}

// Each choice of problems, by its label. A filter that would change nothing is not offered.
function selections(entries, besideEntries) {
  const holds = (test) => (entry) => entry.rollouts.some((number) => test(page.rollouts[number]));
  const filters = {
    "With a rollout that is not right": holds(({ verdict }) => verdict && verdict !== "right"),
    "With a marker": holds(hasMarker),
  };
  const offered = [[`All problems (${entries.length})`, entries]];
  if (besideEntries) {
    const disagree = ({ problem, value }) => besideEntries.has(problem) && besideEntries.get(problem).value !== value;
    const found = entries.filter(disagree);
    offered.push([`Where the two disagree (${found.length})`, found]);
  }
  for (const [label, test] of Object.entries(filters)) {
    const found = entries.filter(test);
    if (found.length > 0 && found.length < entries.length) offered.push([`${label} (${found.length})`, found]);
  }
  return new Map(offered);
}

function describeSet(set, listed, figure) {
  const size = `${counted(set.total, "rollout")} of ${counted(set.totalProblems, "problem")}`;
  if (listed === set.totalProblems) return `${figure}, from ${size}.`;
  return `${figure}, from ${size}. This page holds ${listed} of those problems.`;
}

function read(setNumber, figure) {
  const set = page.sets[setNumber];
  const beside = page.sets[set.beside];
  const besideEntries = beside && new Map(beside.problems.map((entry) => [entry.problem, entry]));
  const listed = set.problems.filter((entry) => entry.listed);
  const choices = selections(listed, besideEntries);
  let entries = listed;

  const body = make("div", { class: "reading", tabindex: 0 });
  const position = make("span", { class: "position", "aria-live": "polite" });
  const jump = menu("Go to a problem", [], show);
  const filter = menu("Which problems", [...choices.keys()], choose);

  function show() {
    const entry = entries[jump.selectedIndex];
    body.scrollTop = 0;
    if (!entry) {
      position.textContent = "No problem";
      body.replaceChildren(note("There is no such problem on this page."));
      return;
    }
    position.textContent = `Problem ${jump.selectedIndex + 1} of ${entries.length}`;
    const columns = [column(set, entry), beside && column(beside, besideEntries.get(entry.problem))];
    body.replaceChildren(problemWithReference(page.problems[entry.problem]), make("div", { class: "columns" }, columns));
    body.append(legendOf(body));
  }

  function choose() {
    entries = [...choices.values()][filter.selectedIndex];
    const snippet = ({ problem }) => asWritten(page.problems[problem].text).slice(0, SNIPPET);
    setOptions(jump, entries.map((entry, index) => `${index + 1}. ${snippet(entry)}`));
    show();
  }

  function move(by) {
    if (!entries.length) return;
    jump.selectedIndex = (jump.selectedIndex + by + entries.length) % entries.length;
    show();
  }

  const next = button("Next →", () => move(1), "solid");
  dialog.replaceChildren(
    make(
      "div",
      { class: "controls" },
      bar(make("h3", { id: "reading" }, set.label), button("Close", () => dialog.close(), "solid")),
      make("p", { class: "behind" }, describeSet(set, listed.length, figure)),
      bar(button("← Previous", () => move(-1), "solid"), next, position, jump, filter),
    ),
    body,
  );
  // On the document, so that the keys work wherever the focus is.
  document.onkeydown = (event) => {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!by || !dialog.open || event.altKey || event.metaKey) return;
    event.preventDefault();
    move(by);
  };
  choose();
  dialog.showModal();
  next.focus();
}

// The dialog has no padding, so a press that lands on it is on its backdrop.
dialog.addEventListener("mousedown", ({ target }) => {
  if (target === dialog) dialog.close();
});
