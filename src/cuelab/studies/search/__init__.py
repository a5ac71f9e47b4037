"""`cuelab search`: find the cue or prompt that helps a model most, and prove the gain.

`split` sets problems apart for the proof. `stages` then varies one part of the prompt at a time:
`candidates` proposes conditions, and `race` finds the best of them, on rollouts that `contest`
samples. `confirm` tests the one winner on the unseen problems, against the baseline and against the
best plain prompt. The race and its statistics are pure functions, which know nothing of models.
"""
