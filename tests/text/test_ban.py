"""A ban's mask against a plain search of the decoded text."""

import random
import re

import pytest
from support import models
from transformers import AutoTokenizer

from cuelab import CuelabError
from cuelab.text.ban import banned_words, word_ban
from cuelab.text.tokenizer import Tokenizer
from cuelab.text.vocabulary import token_bytes

WORDS = banned_words("wait, hold on, hmm, 不对, écoute")
HOLDS_ONE = re.compile(r"(?<![a-zé\d])(wait|hold\s+on|hm+|écoute)(?![a-zé\d])|不对", re.IGNORECASE)


@pytest.fixture(scope="module")
def gpt2():
    return Tokenizer(AutoTokenizer.from_pretrained("openai-community/gpt2"))


def is_possible(ban, ids, prompt=()):
    state = ban.start(prompt)
    for token in ids:
        if token in ban.masked(state):
            return False
        state = ban.after(state, token)
    return True


def spellings(data, ids_of):
    """Every way to split these bytes into tokens."""
    if not data:
        yield ()
    for length in range(1, len(data) + 1):
        if data[:length] in ids_of:
            for rest in spellings(data[length:], ids_of):
                yield (ids_of[data[:length]], *rest)


def ids_by_bytes(tokenizer):
    return {spelling: token for token, spelling in enumerate(token_bytes(tokenizer))}


def test_no_tokenisation_of_any_case_or_spacing_is_possible(gpt2):
    ban, ids_of = word_ban(WORDS, gpt2), ids_by_bytes(gpt2)
    texts = [
        "Wait,",
        " WAIT.",
        "a\nwAiT!",
        "_wait_",
        "好wait",
        "hold \n on",
        "Hmmmm",
        "也不对",
        "ÉCOUTE",
    ]
    tried = 0
    for text in texts:
        for ids in spellings(text.encode(), ids_of):
            assert gpt2.decode(ids) == text
            assert not is_possible(ban, ids), ids
            tried += 1
    assert tried > 100


def test_longer_words_stay_possible(gpt2):
    ban = word_ban(WORDS, gpt2)
    for text in [
        " waiting",
        " await",
        " waiter",
        " Kuwait",
        " hold only",
        " household on",
        "不是对",
    ]:
        assert is_possible(ban, gpt2.encode(text)), text
    assert any(is_possible(ban, ids) for ids in spellings(b"Waitress", ids_by_bytes(gpt2)))


def test_a_token_is_masked_exactly_when_the_text_would_then_hold_a_word(gpt2):
    ban, rng = word_ban(WORDS, gpt2), random.Random(0)
    pieces = ["wa", " W", "ai", "it", "t", "wait", " wait", "ting", " hold", "hold", " on", "on"]
    pieces += [" only", " ", "\n", ",", "a", "H", "m", "mm", "hm", "é", "cou", "te", "7"]
    tokens = [gpt2.encode(piece)[0] for piece in pieces]
    for _ in range(60):
        ids, state = [], ban.start(())
        for _ in range(8):
            allowed = [t for t in tokens if not HOLDS_ONE.search(gpt2.decode([*ids, t]))]
            assert [t for t in tokens if t not in ban.masked(state)] == allowed, gpt2.decode(ids)
            ids.append(rng.choice(allowed))
            state = ban.after(state, ids[-1])


def test_the_shortcuts_to_a_mask_miss_no_token_of_the_vocabulary(gpt2):
    ban = word_ban(WORDS, gpt2)
    texts = [gpt2.decode([token]) for token in range(len(gpt2) - 1)]
    for before in [".", "x", " wai", " hold ", "\nH"]:
        expected = [t for t, text in enumerate(texts) if HOLDS_ONE.search(before + text)]
        found = ban.masked(ban.start((), gpt2.encode(before))).tolist()
        assert set(found) <= set(expected)
        # The plain search takes an accented letter for the end of a word.
        assert all(not texts[token].isascii() for token in set(expected) - set(found))


def test_forced_text_may_hold_the_word_and_a_response_cannot_complete_one(gpt2):
    ban = word_ban(WORDS, gpt2)
    assert is_possible(ban, gpt2.encode(", no"), prompt=gpt2.encode("Wait"))
    assert not is_possible(ban, gpt2.encode("it"), prompt=gpt2.encode("So. Wa"))
    assert not is_possible(ban, gpt2.encode("Wait"), prompt=gpt2.encode("Reply"))


@pytest.mark.parametrize("make", [models.byte_tokenizer, models.sentencepiece_tokenizer])
def test_where_tokens_are_single_letters_the_word_must_go_on(make):
    tokenizer = Tokenizer(make())
    ban, encode = word_ban(("quiz",), tokenizer), tokenizer.encode_continuation
    assert is_possible(ban, encode(" a Quizzes."))
    assert not is_possible(ban, encode(" a Quiz."))
    assert not is_possible(ban, encode(" a Quiz now"))
    assert not is_possible(ban, (*encode(" quiz"), tokenizer.backend.eos_token_id))


def test_markers_are_those_that_count_anywhere_and_delimiters_are_not_words():
    backend = models.byte_tokenizer()
    backend.add_tokens(["</think>"])
    tokenizer = Tokenizer(backend)
    ban = word_ban(banned_words("markers,think"), tokenizer)
    for text in ["Actually,", "hm.", "Let’s double-check it", "等等", "I think so"]:
        assert not is_possible(ban, tokenizer.encode(text)), text
    assert is_possible(ban, tokenizer.encode("But no, however.</think>"))


@pytest.mark.parametrize("typed", ["", "wait,,hmm", "<think>", "a\0b", "x" * 101, [3]])
def test_what_is_not_a_word_is_refused(typed):
    with pytest.raises(CuelabError, match="--ban"):
        banned_words(typed)
