"""Rewrite maths as one kind of LaTeX, whether it came as LaTeX, plain text or Unicode."""

import re
import unicodedata

from cuelab.grading.normalise import without_text_commands

FUNCTIONS = (
    "arcsin arccos arctan sinh cosh tanh sin cos tan cot sec csc log ln exp sqrt pi alpha beta "
    "gamma theta lambda omega phi"
).split()

_SYMBOLS = str.maketrans(
    {
        **{"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "–": "-", "±": r"\pm "},
        **{"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∞": r"\infty "},
        **{"∪": r"\cup ", "∩": r"\cap ", "∈": r"\in ", "∀": r"\forall ", "∅": r"\emptyset "},
        **{"π": r"\pi ", "θ": r"\theta ", "α": r"\alpha ", "β": r"\beta ", "λ": r"\lambda "},
        **{"°": r"^\circ ", "√": r"\sqrt ", "∛": r"\sqrt[3] "},
    }
)
_SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻ⁿ]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_BARE_FUNCTION = re.compile(rf"(?<![\\A-Za-z])({'|'.join(FUNCTIONS)})(?![A-Za-z])")
# The parser would take all of "t \cdot 2" for the argument in "\cos t \cdot 2".
_SIMPLE_ARGUMENT = re.compile(
    r"(\\(?:sin|cos|tan|cot|sec|csc|ln)(?:\^\d)?) +"
    r"(\d*[a-z]|\\theta|\\alpha|\\beta)(?![\w^(/]| ?[a-z])"
)
_ROOT_OR_POWER = re.compile(r"(\\sqrt(?:\[\d\])?|\^) *\(")

# Each pattern and its replacement, in order.
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\\\(?=frac|pi|sqrt|bigg?\b|left|right|cdot|times)", r"\\"),  # escaped twice
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?|\\displaystyle|\\! ?", ""),
        (r"\{,\}|(?<=[0-9])\\,(?=[0-9]{3}(?![0-9]))", ","),
        (r"(?<!\\)\\(?:[,;: ]|q?quad)|~", " "),
        (r"(?<!\\)\\[()\[\]]|(?<!\\)\$", ""),
        (r"<sup>([^<]*)</sup>", r"^{\1}"),
        (r"\*\*(?=[\w(-])", "^"),
        (r"\\frac *([0-9a-z]) *([0-9a-z])", r"\\frac{\1}{\2}"),
        (r"\\frac *([0-9a-z]) *\{", r"\\frac{\1}{"),
        (r"(\\frac\{[^{}]*\}) *([0-9])", r"\1{\2}"),
        (r"(\\sqrt(?:\[\d\])?) +([0-9]+(?:\.[0-9]+)?|[a-z])", r"\1{\2}"),
        (r"\^(-?[0-9]{2,}|-[0-9])", r"^{\1}"),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\s+", " "),
    )
]


def _from_unicode(text: str) -> str:
    def power(match: re.Match[str]) -> str:
        return "^{" + unicodedata.normalize("NFKC", match[0]).replace("−", "-") + "}"

    def fraction(match: re.Match[str]) -> str:
        top, bottom = unicodedata.normalize("NFKC", match[0]).split("\u2044")
        return rf"\frac{{{top}}}{{{bottom}}}"

    text = re.sub("[①-⑨]+", lambda m: ", ".join(unicodedata.normalize("NFKC", m[0])), text)
    return _VULGAR_FRACTION.sub(fraction, _SUPERSCRIPT.sub(power, text)).translate(_SYMBOLS)


def _brace_arguments(text: str) -> str:
    r"""\sqrt(x+1) becomes \sqrt{x+1}, and 2^(n-1) becomes 2^{n-1}."""
    while match := _ROOT_OR_POWER.search(text):
        depth = 0
        for end in range(match.end() - 1, len(text)):
            depth += (text[end] == "(") - (text[end] == ")")
            if depth == 0:
                break
        else:
            return text
        text = f"{text[: match.start()]}{match[1]}{{{text[match.end() : end]}}}{text[end + 1 :]}"
    return text


def tidy_latex(text: str) -> str:
    """With no delimiters, sizing or text commands, and single plain spaces."""
    if not text.isascii():
        text = _from_unicode(text)
    text = without_text_commands(re.sub(r"(?<=[\d}])(?=\\(?:text|mbox|mathrm))", " ", text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(".").strip()


def as_formula(text: str) -> str:
    """Tidy LaTeX in which plain-text functions, like sqrt(2) and cos t, are LaTeX too."""
    text = _brace_arguments(_BARE_FUNCTION.sub(r"\\\1 ", text))
    text = _SIMPLE_ARGUMENT.sub(r"\1(\2)", text)
    return re.sub(r"(\\sqrt) +([0-9]+)", r"\1{\2}", text)
