"""Where a reply states its answer. What the statement means is up to the grader of each kind."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cuelab.core.conditions import Form
from cuelab.grading.response import Response

MAX_ANSWER = 1000  # characters

_BOX = re.compile(r"\\(?:boxed|fbox)(?: *\{| +([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
# What may stand between two boxes that are parts of one answer: "$, $", " and x = ".
_BETWEEN_BOXES = re.compile(
    r"(?:[ ,;$]|\\[()]|\\q?quad|\\text\{|\}|\band\b|\bor\b){1,16}(?:\w{1,3} ?= ?\$?)?"
)
_TAG = re.compile(r"<answer>((?:(?!<answer>).){0,2000}?)</answer>", re.DOTALL | re.IGNORECASE)
_JSON_FIELD = re.compile(
    r"""["'](?:final[_ ]?)?(?:answer|label)["']\s*:\s*"""
    r"""(?:"((?:[^"\\\n]|\\.){0,1000})"|'([^'\n]{0,1000})'|(\[[^\]]{0,1000}\]|[^\s,}]+)\s*[,}])""",
    re.IGNORECASE,
)

# The word "answer" in the commoner languages, and what makes a phrase of it.
_ANSWER_WORDS = {
    "answer": r"(?: to (?:the|this|your|that) (?:question|problem))? (?:is|would be|must be)\b",
    "antwort": r" (?:ist|lautet)\b",
    "réponse": r"(?: finale| correcte)? est\b",
    "respuesta": r"(?: final| correcta)? es\b",
    "resposta": r"(?: final| correta)? é\b",
    "risposta": r"(?: finale| corretta)? è\b",
    "ответ": r" [-—] ",
    "答案": r"[是为為]",
    "答え": r"は",
    "정답": r"은",
    "option": r"(?: letter)? is\b",
    "choice": r" is\b",
}
_PHRASES = {word: re.compile(rf"[*_]{{0,2}}{verb}:?") for word, verb in _ANSWER_WORDS.items()}
_COLON = re.compile(r"[*_ ]{0,3}:(?![\"`])")
_ONLY_IF_CORRECT = ("option", "choice")  # "the correct option is B", not "another option is B"
_CORRECT = re.compile(r"(?:correct|right|best|final) \Z")
_HEADING_BEFORE = re.compile(r"(?:\A|\n)[^\w\n]{0,12}(?:final )?\Z")
_HEADING_AFTER = re.compile(r"[*_ ]{0,4}\r?(?=\n)")
_HASHES = re.compile(r"^####(?= ?[-$]?[\d.,/]+ *$)", re.MULTILINE)
_REST_OF_LINE = re.compile(r"[*_:\s]*((?:\\\[|\$\$)\s*\S.*|\S.*)")
# A full stop after an initial or a title does not end a sentence.
_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:Mr|Dr|St|Jr|Ms|Mt|vs)\.)(?<!Mrs\.)(?<!\\right\.)(?<!\\!)"
    r"[*\"]*\s+(?![a-z])|(?<=。)|\s*\n\s*"
)


@dataclass(frozen=True, slots=True)
class Statement:
    """A place where a reply states its answer."""

    form: Form
    start: int
    text: str
    is_last: bool = True  # nothing follows it
    below_label: bool = False  # it is on the line after a label that stands alone


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text.strip()) if sentence]


def first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text.strip(), maxsplit=1)[0]


def _box_spans(text: str) -> Iterator[tuple[int, int, str]]:
    for match in _BOX.finditer(text):
        if match[1]:
            yield match.start(), match.end(), match[1]
            continue
        depth = 1
        for brace in _BRACE.finditer(text, match.end(), match.end() + MAX_ANSWER):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if depth == 0:
                yield match.start(), brace.end(), text[match.end() : brace.start()]
                break


def boxes(text: str) -> list[Statement]:
    r"""Every \boxed{...} whose braces balance. Neighbours, as in "[2] and [6]", are one list."""
    found: list[Statement] = []
    last_end = 0
    parts = list[str]()
    for start, end, content in _box_spans(text):
        content = content.strip()
        if found and start >= last_end and _BETWEEN_BOXES.fullmatch(text, last_end, start):
            if content not in parts and len(found[-1].text) < MAX_ANSWER:
                parts.append(content)
                found[-1] = replace(found[-1], text=", ".join(parts))
        else:
            parts = [content]
            found.append(Statement("box", start, content))
        last_end = end
    return found


def _json_fields(text: str) -> Iterator[Statement]:
    for match in _JSON_FIELD.finditer(text):
        value = match[match.lastindex or 0]
        # Models write LaTeX into JSON with single backslashes, where \f and \t are no escapes.
        if match[1] and not re.search(r"(?<!\\)(?:\\\\)*\\[a-tv-z]{2}", value):
            try:
                value = json.loads(f'"{value}"')
            except ValueError:
                value = match[1]
        yield Statement("line", match.start(), value)


def _label_at(text: str, lower: str, start: int, word: str) -> tuple[Form, int] | None:
    """The form and the end of the label that `word` begins, if it begins one."""
    end = start + len(word)
    before = lower[max(0, start - 24) : start]
    if word.isascii() and before[-1:].isalnum() and before[-1:].isascii():
        return None
    if word in _ONLY_IF_CORRECT and not _CORRECT.search(before):
        return None
    if phrase := _PHRASES[word].match(lower, end):
        return "phrase", phrase.end()
    if colon := _COLON.match(lower, end):
        # "Here is my answer: ..." is a phrase; "Final answer: ..." and "So Answer: ..." are lines.
        in_a_sentence = re.search(r"[a-z] \Z", before) and not before.endswith("final ")
        if (in_a_sentence and text[start].islower()) or before.endswith(('"', "'", "`")):
            return "phrase", colon.end()
        return "line", colon.end()
    if _HEADING_BEFORE.search(before) and (heading := _HEADING_AFTER.match(lower, end)):
        return "line", heading.end()
    return None


def _labels(text: str) -> Iterator[tuple[Form, int, int]]:
    """The form, start and end of each label, such as "Answer:" or "the answer is"."""
    lower = text.replace("İ", "I").lower()  # the one letter whose lower case is longer
    for word in _ANSWER_WORDS:
        start = lower.find(word)
        while start >= 0:
            if label := _label_at(text, lower, start, word):
                yield label[0], start, label[1]
            start = lower.find(word, start + 1)
    if "####" in text:
        for match in _HASHES.finditer(text):
            yield "line", match.start(), match.end()


def _labelled(response: Response) -> Iterator[Statement]:
    text = response.text
    last = len(text.rstrip())
    for form, start, end in _labels(text):
        rest = _REST_OF_LINE.match(text, end, end + MAX_ANSWER)
        if rest is None:
            continue
        if response.unfinished and rest.end() == len(text):
            # At the length limit, "Answer: 12" may be the start of "Answer: 125".
            if first_sentence(rest[1]) == rest[1].strip():
                continue
            yield Statement(form, start, first_sentence(rest[1]), is_last=False)
            continue
        below_label = "\n" in text[end : rest.start(1)]
        yield Statement(form, start, rest[1], rest.end() >= last, below_label)


def find_statements(response: Response) -> list[Statement]:
    """The stated answers, the one that counts first.

    That is the form that the prompt asked for, then any box or line before any phrase, and among
    equals the latest.
    """
    text = response.text
    found = list(_labelled(response))
    if "\\" in text:
        found += boxes(text)
    if "</" in text:
        found += [Statement("line", tag.start(), tag[1]) for tag in _TAG.finditer(text)]
    if '":' in text or "':" in text or '" :' in text:
        found += _json_fields(text)
    prefer = response.extraction.prefer
    return sorted(found, key=lambda s: (s.form != prefer, s.form == "phrase", -s.start))


def stated_text(statement: Statement) -> str:
    """The statement's content, or that of the last box inside it."""
    if "\\" in statement.text and (inner := boxes(statement.text)):
        return inner[-1].text
    return statement.text.strip()
