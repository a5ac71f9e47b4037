"""The candidates that every search can try: published cues, prefills, instructions and prompts."""

from cuelab.core.conditions import Condition, Template
from cuelab.tasks.templates import solution_gap

# A beam misses unlikely cues, so those that helped other models always run. The first is for a
# prompt that ends in a quotation mark, as rlzero does.
PUBLISHED_CUES = (
    *(".\n\nOkay", " \n\nOkay", " \n\n", ".\nTo", ".\n\nTo", " To determine", " Alright,"),
)

_WORKED_KINDS = ("number", "math", "countdown", "custom", "gym")

_PREFILLS = ("Let's think step by step.", "Alright,", "To determine")
_WORKING_PREFILLS = ("First,", "Step 1:", "We know that")
_JUDGING_PREFILLS = ("The answer is", "Overall, this", "I would say")

_INSTRUCTIONS = (
    "Think step by step.",
    "Give only the answer.",
    "Explain briefly, and then state your answer.",
    "Read carefully, since details matter here.",
)
_WORKING_INSTRUCTIONS = (
    "Write down each calculation, and end with the result.",
    "First list what is given, and then work out what is asked.",
    "Solve it, check your result, and then state it.",
)
_JUDGING_INSTRUCTIONS = (
    "Which answer fits the text above best?",
    "Weigh every possible answer fairly before you choose one.",
    "Name the words that matter most, and then decide.",
)

_BRIEF_PREFILLS = ("The answer is", "In short,", "Briefly:")
BRIEF_INSTRUCTIONS = (
    "Give only the answer.",
    "Be brief.",
    "Answer in one sentence.",
    "Use as few words as you can, and do not repeat the question.",
    "Write only the steps that you need, and do not check them.",
)


def brief_cues(template: Template, kind: str) -> list[str]:
    if kind == "code":
        return known_cues(template, kind)[-1:]
    return [solution_gap(template) + prefill for prefill in _BRIEF_PREFILLS]


# The most built-in candidates in any one stage.
MOST_KNOWN = max(
    len(PUBLISHED_CUES),
    1 + len(_PREFILLS) + max(len(_WORKING_PREFILLS), len(_JUDGING_PREFILLS)),
    len(_INSTRUCTIONS) + max(len(_WORKING_INSTRUCTIONS), len(_JUDGING_INSTRUCTIONS)),
)


def known_cues(template: Template, kind: str) -> list[str]:
    """Published cues and common prefills, each spaced to follow this template's last character."""
    if kind == "code":
        return ["\n    # Step 1:", "\n    return"] if template.name == "code" else ["```python\n"]
    gap = solution_gap(template)
    okay = " \n\nOkay" if gap == " " else f"{gap}Okay"
    own = _WORKING_PREFILLS if kind in _WORKED_KINDS else _JUDGING_PREFILLS
    return [okay, *(gap + prefill for prefill in (*_PREFILLS, *own))]


def known_instructions(kind: str) -> list[str]:
    if kind == "code":
        return ["Handle every edge case.", "Write short and simple code.", "Think step by step."]
    own = _WORKING_INSTRUCTIONS if kind in _WORKED_KINDS else _JUDGING_INSTRUCTIONS
    return [*_INSTRUCTIONS, *own]


def plain_prompts(kind: str, *, is_instruct: bool) -> list[Condition]:
    """The built-in templates that suit a model and a kind of answer."""
    if kind == "code":
        names = ["code"]
    elif is_instruct:
        names = ["qa"]
    elif kind in ("number", "math"):
        names = ["qa", "few-shot", "rlzero", "boxed"]
    elif kind in ("choice", "countdown"):
        names = ["qa", "few-shot", "rlzero"]
    else:
        names = ["qa", "rlzero"]
    if is_instruct:
        names.insert(0, "chat")
    return [Condition(template=name) for name in names]
