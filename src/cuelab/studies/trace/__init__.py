"""Trace a cue to the source in a training corpus that taught it.

`bank` holds the hidden states of excerpts from the corpus. `neighbours` matches the states of
responses to them, and `shifts` works out which source a cue moves those matches toward.
"""
