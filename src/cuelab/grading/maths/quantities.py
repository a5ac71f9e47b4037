"""Numbers as people write them, with any currency, scale word, per cent sign or unit."""

import re
from dataclasses import dataclass
from decimal import Decimal, localcontext
from fractions import Fraction

SCALES = {
    "hundred": 10**2,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
    "万": 10**4,
    "亿": 10**8,
}
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBER_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
NUMBER_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_SPELLED = re.compile(
    rf"\b(?:({'|'.join(_TENS.split())})[- ](?=(?:{'|'.join(_SMALL.split()[1:10])})\b))?"
    rf"({'|'.join(NUMBER_WORDS)})\b(?! of\b|-[a-z]| (?:half|thirds?|quarters?)\b)",
    re.IGNORECASE,
)

# Each group is the spellings of one unit. Other words after a number, like "apples", are ignored.
_UNIT_SPELLINGS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, "
    "inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, oz ounce, "
    "lb pound, ml milliliter millilitre, liter litre, gallon, ms millisecond, s sec second, "
    "min minute, h hr hour, day, week, month, year, dollar usd, cent, euro"
)
UNITS = {
    spelling + plural: group.split()[0]
    for group in _UNIT_SPELLINGS.split(", ")
    for spelling in group.split()
    for plural in (("", "s") if len(spelling) > 1 else ("",))
}

DIGITS = r"(?:[0-9]{1,3}(?:(?:,[0-9]{3})+|(?: [0-9]{3})+)(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+"
_QUANTITY = re.compile(
    rf"""
    (?P<sign>[-+]?) \s* (?:\\?[$€£¥₹]\s*)? (?P<inner_sign>-?)
    (?:
        (?:(?P<whole>[0-9]+)(?:\s+|(?=\\)))?
        (?: \\frac\{{(?P<top>-?(?:{DIGITS}))\}}\{{(?P<bottom>{DIGITS})\}}
          | (?P<over>{DIGITS})\s*/\s*(?P<under>{DIGITS}) )
      | (?P<digits>{DIGITS})\.?
        (?: [eE](?P<power>[-+]?[0-9]{{1,3}})
          | \s*(?:\\times|\\cdot|[x*])\s*10\s*\^\s*[{{(]?(?P<ten_to>[-+]?[0-9]{{1,3}})[}})]? )?
    )
    (?:\s*(?P<scale>{"|".join(SCALES)}))?
    (?: \s*(?P<percent>\\?%|per\ ?cent\b)
      | \s*(?P<degrees>\^\s*\{{?\\circ\}}?|degrees?\b)(?:\s*[CF]\b)?
      | \^?\{{?(?:st|nd|rd|th)\}}?(?![a-z]) )?
    (?P<rest>.*)
    """,
    re.VERBOSE | re.DOTALL,
)
# One letter is a unit only after a space: 5 m is a length, and 5m a product.
_UNIT_WORDS = re.compile(
    r"(?: +[mgsh]\b| *[A-Za-z]{2,}| +[A-Z]\b| *[\u3040-\u9fff€£$]+)"
    r"(?:[ /.-]+[^\W\d_]+|\^\{?-?[123]\}?)*\.?"
)
_NO_UNIT = re.compile(r"\b(?:pi|sqrt|squared|cubed|or|not|plus|minus|times|more|less|[xyz]{2,})\b")


@dataclass(frozen=True, slots=True)
class Quantity:
    """`last_place` is the size of the last written digit of a decimal, and None if it is exact."""

    value: Fraction
    last_place: Fraction | None = None
    is_percent: bool = False
    is_degrees: bool = False
    unit: str | None = None

    @property
    def key(self) -> str:
        """A whole number in full. Any other has six decimals, or six digits if it is small."""
        if self.value.denominator == 1:
            return str(self.value.numerator)
        with localcontext(prec=6 + len(str(int(abs(self.value))).lstrip("0"))):
            rounded = Decimal(self.value.numerator) / Decimal(self.value.denominator)
            return format(rounded.normalize(), "f")


def _number(digits: str) -> Fraction:
    return Fraction(digits.replace(",", "").replace(" ", ""))


def spelled_as_digits(text: str) -> str:
    """With "twenty-one" as 21, up to ninety-nine."""

    def digits(match: re.Match[str]) -> str:
        return str(sum(NUMBER_WORDS[word.lower()] for word in match.groups() if word))

    return _SPELLED.sub(digits, text)


def _unit(rest: str) -> str | None:
    """The measurement unit among the words after a number. That of a rate is not compared."""
    words = re.findall(r"[a-z]+", rest.lower())
    if len(words) == 1:
        return UNITS.get(words[0])
    return None


def parse_quantity(text: str) -> Quantity | None:
    """`text` is in the form that `notation.tidy_latex` gives."""
    match = _QUANTITY.fullmatch(text)
    if match is None:
        return None
    rest = re.sub(r" *\([A-Za-z ]{2,}\)|(?<=[a-z]{2}) \([A-Z]\)", "", match["rest"])
    is_variable = rest[:1].isalpha() and rest.isascii() and len(rest) < 4 and rest not in UNITS
    if rest and (not _UNIT_WORDS.fullmatch(rest) or _NO_UNIT.search(rest) or is_variable):
        return None

    last_place = None
    if match["digits"]:
        size = Fraction(10) ** int(match["power"] or match["ten_to"] or 0)
        value = _number(match["digits"]) * size
        if decimals := match["digits"].partition(".")[2]:
            last_place = size / 10 ** len(decimals)
    else:
        bottom = _number(match["bottom"] or match["under"])
        if bottom == 0:
            return None
        value = int(match["whole"] or 0) + _number(match["top"] or match["over"]) / bottom
    if match["scale"]:
        value = value * SCALES[match["scale"]]
        last_place = None
    if "-" in (match["sign"], match["inner_sign"]):
        value = -value
    return Quantity(
        value=value,
        last_place=last_place,
        is_percent=bool(match["percent"]),
        is_degrees=bool(match["degrees"]),
        unit=_unit(rest),
    )


def _rounds_to(exact: Fraction, decimal: Quantity, least_digits: int) -> bool:
    """Whether a decimal with enough significant digits is the rounded form of a value."""
    if decimal.last_place is None:
        return False
    has_the_digits = abs(decimal.value) >= decimal.last_place * 10 ** (least_digits - 1)
    return has_the_digits and abs(exact - decimal.value) <= decimal.last_place / 2


def same_size(reference: Quantity, answer: Quantity) -> bool:
    """Equal relative to their size, however small or large that is.

    A reference that is rounded to three digits or more accepts the exact fraction behind it. An
    answer that is rounded needs five digits, and so does a reference against a longer decimal.
    """
    if reference.value == answer.value:
        return True
    if reference.value.denominator == 1 and answer.value.denominator == 1:
        return False
    if abs(reference.value - answer.value) * 10**14 <= abs(reference.value):
        return True  # the noise of a reference that was computed in floating point
    is_fraction = answer.last_place is None and answer.value.denominator > 1
    if _rounds_to(answer.value, reference, 3 if is_fraction else 5):
        return answer.value.denominator > 1
    return _rounds_to(reference.value, answer, 5) and answer.value.denominator > 1


def same_quantity(reference: Quantity, answer: Quantity) -> bool:
    """As in published benchmarks, 25% matches both 25 and 0.25."""
    if reference.unit and answer.unit and reference.unit != answer.unit:
        return False
    if same_size(reference, answer):
        return True
    if answer.is_percent and not reference.is_percent:
        return reference.value == answer.value / 100
    if reference.is_percent and not answer.is_percent:
        return reference.value / 100 == answer.value
    return False
