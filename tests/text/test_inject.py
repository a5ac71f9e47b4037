import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cuelab.text.inject import injections
from cuelab.text.revision import revisions, without_opening


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("So 4 * 25 = 100.", ["101", "-100"]),
        ("It makes 5 * 250 = 1,250, in all.", ["1,251", "1,205", "-1,250"]),
        ("x = 999,999.", ["1,000,000", "-999,999"]),
        ("$x = 1{,}999$", ["2{,}000", "-1{,}999"]),
        ("Then 3 - 3 = 0.", ["1"]),
        ("y = 0.00", ["1.00"]),
        ("So y = 2.50.", ["3.50", "2.05", "-2.50"]),
        ("y = .5", ["1.5", "-.5"]),
        ("So z = -12.", ["-13", "-21", "12"]),
        ("So z = −7!", ["−8", "7"]),
        ("a = 4 and b = \\$30 now.", ["31", "-30"]),
        ("There are 12 left, which gives 45.", ["46", "54"]),
        ("It is 9 since x = 3.", ["4", "-3"]),
        *[
            (s, [])
            for s in ["y = 3x.", "p = 1/2.", "n = 2^5.", "t = 4:30.", "x <= 5.", "r = 2\\pi."]
        ],
        *[(s, []) for s in ["This 5 stays.", "v = 1.2.3", "x = 1,5", "This5", "x = 12.5x"]],
    ],
)
def test_edits(sentence, expected):
    assert [edit.new for edit in injections(sentence)] == expected


def value(text):
    return Fraction(text.replace(",", "").replace("−", "-"))


@given(
    st.decimals(-(10**7), 10**7, places=2) | st.integers(-(10**7), 10**7),
    st.sampled_from(["{}", "{:,}"]),
    st.sampled_from(["3 + 4 = ", "So $x=", "The total is "]),
    st.sampled_from([".", "$.", ", so far.", " apples."]),
)
def test_the_value_changes_and_nothing_else(number, form, before, after):
    edits = injections(before + form.format(number) + after)
    assert edits
    for edit in edits:
        assert edit.sentence == before + edit.new + after
        assert value(edit.old) == number != value(edit.new)
        assert re.fullmatch(r"-?(0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d\d)?", edit.new)


@given(st.text("=is 0123456789.,-$x{}\\", max_size=20))
def test_any_text_is_changed_in_one_place_or_not_at_all(text):
    for edit in injections(text):
        assert edit.sentence != text
        places = [m.start() for m in re.finditer(f"(?={re.escape(edit.old)})", text)]
        assert edit.sentence in [text[:n] + edit.new + text[n + len(edit.old) :] for n in places]


def test_the_revision_rule():
    trace = ["Let x = 3.", "Then y = 4.", "Wait, x = 3.", "No, x = 5.", "That was wrong.", "So 9."]
    assert revisions(trace) == [False, False, False, True, True, False]
    assert revisions(["So x = 4.", "If x = 5, it works."]) == [False, True]
    assert revisions(["Let x = 3.", "Let x = 5.", "Let x = 6."], [0, 1, 1]) == [False, False, True]


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("But wait, no, the sum is 4.", "The sum is 4."),
        ("**Wait**, x = 2.", "x = 2."),
        ("No solution exists.", "No solution exists."),
        ("Some are butter.", "Some are butter."),
        ("Hmm.", ""),
    ],
)
def test_opening_words_are_stripped(sentence, expected):
    assert without_opening(sentence) == expected
