"""Training data: count what it holds, and write edited copies of it.

`count` and `rewrite` are the two commands. Both list the `shards`, and `spread` one job for each
over processes or machines. A job reads its shard's `records`, and tallies or edits their texts.
"""
