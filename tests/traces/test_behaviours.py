import re

import numpy as np
import pytest
from support import ROOT, public_data, write_lines

import cuelab
from cuelab.tasks.examples import EXAMPLES
from cuelab.traces.behaviours import Habits
from cuelab.traces.sources import open_source

PUZZLE = "Make 20 from 2, 3, 4."


def measures(text, prompt=PUZZLE, solutions=()):
    return Habits(solutions).add([text], [prompt], [prompt]).means()


@pytest.mark.parametrize(
    ("text", "depth"),
    [
        ("(2 + 3) * 4 = 20.", 0),
        ("2 + 3 = 5. 5 * 4 = 20, as wanted.", 0),
        ("2 * 3 = 6 and 6 + 4 = 10, too small. That does not work. Take (2 + 3) * 4.", 1),
        ("2 + 3 + 4 = 9\n2 × 3 + 4 = 10\n(2 + 3) × 4 = 20\nSo: 4 * (3 + 2)", 2),
        ("2 + 3 + 4 = 9. Too low. 2 * 3 * 4 = 24 ≠ 20.", 2),
        ("This is not right away clear.", 0),
    ],
)
def test_search_depth(text, depth):
    assert measures(text)["depth"] == depth


def test_the_depths_that_the_priming_article_gives():
    path = ROOT.parent / "shared/research/prompt-priming.txt"
    if not path.exists():
        pytest.skip("the article is not beside the checkout")
    article = path.read_text()
    quoted = [re.search(rf"I need to make {target} from.*", article)[0] for target in (150, 190)]
    quoted += re.findall(r"I need to make 658 from.*", article)
    quoted += [re.search(r"1\. 33.*\n.*\n.*\n\n.*", article)[0]]
    prompts = [text.partition(".")[0] for text in quoted[:4]] + ["33, 57, 62, 38"]
    # The third is quoted with about 30 attempts left out, and shows three.
    assert [measures(*pair)["depth"] for pair in zip(quoted, prompts, strict=True)] == [
        1,
        1,
        3,
        2,
        2,
    ]


# Model-labelled, by response, before the rule had seen them.
LABELLED = {
    "claude_3.5_sonnet": {122: 0, 91: 0, 55: 0, 129: 1, 35: 1, 72: 3, 137: 0, 24: 1, 64: 7, 37: 3},
    "llama_4_maverick": {91: 2, 55: 3, 129: 0, 35: 2, 137: 2, 24: 4, 64: 13, 37: 0, 79: 7, 18: 0},
}


def test_depth_on_real_countdown_traces():
    pairs = []
    for name, labels in LABELLED.items():
        [batch] = open_source(public_data(f"traces/countdown_{name}.json")).batches()
        pairs += [
            (measures(batch.texts[n], batch.prompts[n])["depth"], d) for n, d in labels.items()
        ]
    rule, labelled = np.array(pairs).T
    assert np.corrcoef(rule, labelled)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("style", "shown", "depth"),
    [
        ("propose-verify", {"verification", "backtracking"}, 1),
        ("backwards", {"subgoals", "backward chaining"}, 0),
        ("answer-only", set(), 0),
    ],
)
def test_the_examples_show_their_styles(style, shown, depth):
    [example] = EXAMPLES[style]
    found = measures(example.solution, example.problem)
    names = ("verification", "backtracking", "subgoals", "backward chaining")
    assert ({name for name in names if found[name]}, found["depth"]) == (shown, depth)


def test_copying_leaves_out_numbers_and_the_problems_own_words():
    habits = Habits(["Let me try 4 + 4, far too big. Make it from scratch."])
    habits.add(["Let me see: 9 + 9, far too big. Make it so."], ["Make it 20."], [0])
    assert habits.phrases() == {"let me": 1, "far too big make": 1}
    assert habits.means()["copied"] == 6 / 9


def test_variety_and_groups():
    texts = {0: ["one two three", "four five six"], 1: ["so it is 1", "so it is 2"]}
    rows = [
        {"step": s, "prompt": f"p{n}", "completion": t}
        for s in texts
        for n, t in enumerate(texts[s])
    ]
    groups = cuelab.measure_behaviours(write_lines("a.jsonl", rows), by="step").groups
    assert [(g.group["step"], g.measures["variety"], g.measures["copied"]) for g in groups] == [
        ("0", 1, None),
        ("1", 0, None),
    ]
