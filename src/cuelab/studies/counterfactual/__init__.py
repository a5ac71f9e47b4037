"""Train on a mix and on its edited copy, and see whether the cue moved."""
