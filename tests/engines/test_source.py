"""Tokenizers, end tokens and stop strings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import models

from cuelab import Request, Sampling
from cuelab.engines.source import find_model
from cuelab.engines.stops import Stops, seed_for_rest
from cuelab.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer(models.byte_tokenizer())


def settle(pieces, *stop, ends=(0,)):
    stops = Stops(TOKENIZER, ends, Sampling(stop=stop))
    ids = [token for piece in pieces for token in TOKENIZER.encode(piece)]
    done = stops.settle(Request((5,), 0, len(ids)), ids)
    return (*stops.read(done.token_ids), done.finish)


def test_stop_strings_may_span_tokens_or_be_special_tokens():
    assert settle(["a ", "E", "ND!", "b"], "END") == ("a ", "END", "stop")
    assert settle(["a", "<|im_start|>", "b"], "<|im_start|>") == ("a", "<|im_start|>", "stop")
    assert settle(["a", "<|endoftext|>", "b"], "END") == ("a", "<|endoftext|>", "stop")
    assert settle(["a EN"], "END") == ("a EN", None, "length")


@given(st.text("ab\n题 ", min_size=1, max_size=30), st.text("ab\n题 ", min_size=1, max_size=3))
def test_text_ends_just_before_the_first_stop(text, stop):
    assert settle([text], stop)[0] == text.partition(stop)[0]


def test_every_named_end_token_ends_a_rollout(tmp_path):
    """The tokenizer and the config of Qwen's base models name different end tokens."""
    models.tiny("qwen2", eos_token_id=0).save_pretrained(tmp_path / "m")
    models.byte_tokenizer(eos_token="<|im_end|>").save_pretrained(tmp_path / "m")
    ends = find_model("m").info.end_ids
    for token in ("<|im_end|>", "<|endoftext|>"):
        assert settle(["a", token, "b"], ends=ends) == ("a", token, "stop")


def test_a_back_end_that_stops_early_is_asked_for_the_rest_with_a_new_seed():
    rest = Stops(TOKENIZER, (0,), Sampling()).settle(Request((5,), 9, 10), [7, 8])
    assert rest == Request((5,), 9, 10, (7, 8))
    assert seed_for_rest(rest) != 9


@pytest.mark.parametrize("change", ["weights", "config"])
def test_a_folder_s_revision_follows_its_content(tmp_path, change):
    before = find_model(str(models.save(models.tiny("llama"), tmp_path / "m"))).info.revision
    other = (
        models.tiny("llama", seed=1)
        if change == "weights"
        else models.tiny("llama", rms_norm_eps=0.1)
    )
    assert find_model(str(models.save(other, tmp_path / "m"))).info.revision != before
