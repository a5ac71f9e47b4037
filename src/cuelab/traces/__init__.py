"""Responses from runs and from other tools' logs, and measures on them.

`sources.open_source` turns a path into batches of `responses.Responses`. `markers` and `behaviours`
measure those batches, and need not know where they came from.
"""
