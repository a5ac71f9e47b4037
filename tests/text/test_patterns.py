from hypothesis import given
from hypothesis import strategies as st

from cuelab.text.behaviours import BEHAVIOURS, REJECTION
from cuelab.text.patterns import Searchable

PIECES = ["not ", "NOPE", "check", "instead", "backwards", "now we need", "é", "的", "😀", "\ud800"]
PIECES += [" ", "\n", "_", "5", "\u0665", "≠", "n’t ", "work"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), max_size=6))
def test_the_sifted_search_equals_pythons(texts):
    searchable = Searchable(texts)
    for pattern in (REJECTION, *BEHAVIOURS.values()):
        assert searchable.holds(pattern).tolist() == [bool(pattern.search(t)) for t in texts]
