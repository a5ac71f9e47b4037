"""Reads a report as its reader could, and works each figure out again from what it opens."""

import csv
import io
import json
import math
import re
from collections import Counter
from pathlib import Path
from statistics import mean

from scipy.stats import norm

import cuelab
from cuelab.text.behaviours import BEHAVIOURS
from cuelab.traces.behaviours import Habits


def data_of(file):
    text = Path(file).read_text()
    return json.loads(text.partition('id="data">')[2].partition("</script>")[0])


def report_data(*runs):
    return data_of(cuelab.write_report(runs, "page.html").file)


def tables_of(view):
    """A chart's values are a table too."""
    blocks = view["blocks"]
    return [b.get("table", b) for b in blocks if b["kind"] in ("table", "chart")]


def table_named(view, start):
    return next(table for table in tables_of(view) if table["title"].startswith(start))


def saved_rows(table):
    return list(csv.DictReader(io.StringIO(table["csv"])))


def written(pieces):
    return "".join(piece[1] for piece in pieces)


class Opened:
    """The rollouts that one link opens, by problem."""

    def __init__(self, data, number, only=None):
        self._data = data
        self._set = data["sets"][number]
        entries = self._set["problems"]
        assert sum(len(entry["rollouts"]) for entry in entries) == self._set["total"]
        self.problems = {
            entry["problem"]: [data["rollouts"][n] for n in entry["rollouts"]]
            for entry in entries
            if only is None or entry["problem"] in only
        }
        self.rollouts = [rollout for row in self.problems.values() for rollout in row]

    @property
    def beside(self):
        return Opened(self._data, self._set["beside"], only=self.problems)

    def by_problem(self, measure):
        return mean(map(measure, self.problems.values()))

    def mean(self, measure):
        return self.by_problem(lambda row: mean(map(measure, row)))

    def pooled(self, measure):
        return mean(map(measure, self.rollouts))

    def habit(self, name):
        problems = [written(self._data["problems"][r["problem"]]["text"]) for r in self.rollouts]
        texts = [written(rollout["text"]) for rollout in self.rollouts]
        return Habits().add(texts, problems, problems).means()[name]


def fact(name, rollout):
    found = re.search(rf"(?:^| · ){name} (.*?) · ", rollout["facts"], re.DOTALL)
    return found and found[1]


def score(rollout):
    return float(fact("score", rollout) or rollout["verdict"] == "right")


def tokens(rollout):
    return int(re.findall(r"(\d+) tokens?", rollout["facts"])[-1])


def answered(rollout):
    return fact("answer", rollout) is not None


def waits(rollout):
    return len(re.findall(r"\bwait\b", written(rollout["text"]), re.IGNORECASE))


def passes(k):
    def chance(row):
        wrong = sum(rollout["verdict"] != "right" for rollout in row)
        return 1 - math.comb(wrong, k) / math.comb(len(row), k)

    return chance


def vote(row):
    votes = Counter(fact("answer", rollout) for rollout in row if answered(rollout))
    leading = [r for r in row if answered(r) and votes[fact("answer", r)] == max(votes.values())]
    return mean(rollout["verdict"] == "right" for rollout in leading) if leading else 0


def agreement(row):
    answers = [fact("answer", rollout) for rollout in row if answered(rollout)]
    return sum(answers.count(answer) - 1 for answer in answers) / (len(row) * (len(row) - 1))


def accuracy(opened, names):
    """`names` are its table's title, and the texts of the figure's row."""
    for name in names:
        if k := re.match(r"pass@(\d+)", name):
            return opened.by_problem(passes(int(k[1])))
    if {"majority", "perturbation"} & set(names):
        return opened.by_problem(vote)
    if re.search("own openings|opens by itself|in training|During training", names[0]):
        return opened.pooled(score)
    return opened.mean(score)


def gain(opened, names):
    return accuracy(opened, names) - opened.beside.mean(score)


def gain_from_answering(opened, names):
    sides = (opened, opened.beside)
    precisions = [s.mean(score) / s.mean(answered) for s in sides if s.mean(answered)] or [0]
    return (opened.mean(answered) - opened.beside.mean(answered)) * mean(precisions)


def alarms(opened, names=()):
    return opened.pooled(lambda rollout: waits(rollout) > 0)


def z_scores(opened):
    trials = len(opened.rollouts)
    return [norm.ppf((alarms(s) * trials + 0.5) / (trials + 1)) for s in (opened, opened.beside)]


def wait_rate(opened, names):
    return 1000 * opened.pooled(waits) / opened.pooled(tokens)


def form(pattern):
    def share(opened, names):
        texts = [written(rollout["text"]) for rollout in opened.rollouts]
        in_form = sum(len(re.findall(pattern, text)) for text in texts)
        return in_form / sum(map(waits, opened.rollouts))

    return share


def share_of_occurrences(opened, names):
    return RULES["opens" if "opens its sentence" in names else "word,"](opened, names)


def rewards(row):
    return [float(fact("reward", rollout)) for rollout in row]


def no_signal(opened, names):
    """Two seeds may draw the same problem at a step. Their groups differ in their run."""
    groups = {}
    for rollout in opened.rollouts:
        groups.setdefault((rollout["problem"], rollout["condition"]), []).append(rollout)
    return mean(len(set(rewards(group))) == 1 for group in groups.values())


def revises(opened, names):
    return opened.mean(lambda rollout: "was wrong" in written(rollout["text"]))


RULES = {
    **dict.fromkeys(["from a right response", "from a wrong response"], accuracy),
    "revises": revises,
    "probability or gain": gain,
    **dict.fromkeys(["no cue", "with the cue"], accuracy),
    **dict.fromkeys(["accuracy", "accuracy in the race", "baseline"], accuracy),
    **dict.fromkeys(["base", "cued base", "tuned", "original mix", "edited mix"], accuracy),
    **dict.fromkeys(["gain", "change", "difference", "difference in accuracy, in points"], gain),
    **dict.fromkeys(["rollouts", "responses"], lambda opened, _: len(opened.rollouts)),
    **dict.fromkeys(["per 1k", "per 1,000 tokens", "wait per 1k"], wait_rate),
    **dict.fromkeys(["after an error", "after a right step", "a marker follows"], alarms),
    **{
        name: lambda opened, _, name=name: opened.habit(name)
        for name in ("sentences", "depth", *BEHAVIOURS)
    },
    "gain from answering at all": gain_from_answering,
    "from answering better": lambda *given: gain(*given) - gain_from_answering(*given),
    "agreement": lambda opened, _: opened.by_problem(agreement),
    "cut off": lambda opened, _: opened.mean(lambda r: r["cutOff"]),
    "unanswered": lambda opened, _: opened.mean(lambda r: not answered(r) and not r["cutOff"]),
    "tokens": lambda opened, _: opened.mean(tokens),
    "tokens ±%": lambda opened, _: 100 * (opened.mean(tokens) / opened.beside.mean(tokens) - 1),
    "all tokens": lambda opened, _: sum(map(tokens, opened.rollouts)),
    "count": lambda opened, _: sum(map(waits, opened.rollouts)),
    "opens": form(r"(?:^|[.!?] ) ?[Ww]ait\b"),
    "word,": form(r"\bWait,"),
    "share of occurrences": share_of_occurrences,
    "reward": lambda opened, _: mean(rewards(opened.rollouts)),
    "no signal": no_signal,
    "your reward": lambda opened, _: opened.mean(lambda r: written(r["text"]).count("e")),
    "d′": lambda opened, _: z_scores(opened)[0] - z_scores(opened)[1],
    "criterion": lambda opened, _: -sum(z_scores(opened)) / 2,
}


def _rule(column):
    if k := re.fullmatch(r"pass@(\d+)", column):
        return lambda opened, _: opened.by_problem(passes(int(k[1])))
    if column.startswith("majority@"):
        return lambda opened, _: opened.by_problem(vote)
    return RULES[column]


def _check_table(data, table):
    for cells, saved in zip(table["rows"], saved_rows(table), strict=True):
        names = [table["title"], *(cell for cell in cells if isinstance(cell, str))]
        for cell, column in zip(cells, table["columns"], strict=True):
            name = column["name"].lower()
            # The share copied needs the worked examples, which a page has only as prose.
            if isinstance(cell, str) or cell.get("set") is None or name == "copied":
                continue
            again = _rule(name)(Opened(data, cell["set"]), names)
            assert math.isclose(again, float(saved[column["name"]]), abs_tol=1e-9), (names, name)
            yield name


def check_figures(data):
    """Every linked figure must follow from its set. Returns how many each column had."""
    checked = Counter()
    for view in data["views"]:
        for table in tables_of(view):
            checked.update(_check_table(data, table))
        for chart in (block for block in view["blocks"] if block["kind"] == "chart"):
            drawn = [point["set"] for series in chart["series"] for point in series["points"]]
            assert drawn == [row[-1].get("set") for row in chart["table"]["rows"]][: len(drawn)]
    return checked
