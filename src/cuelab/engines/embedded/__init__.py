"""The in-process engine: transformers models behind a scheduler that shares prefixes.

`engine` turns requests into jobs. On the fast path (`paged`), the `scheduler` chooses each step's
tokens, and the model's own forward pass runs on them with cuelab's attention over a paged KV cache
(`cpu`, or `torch_cache` on a GPU). Models that this cannot serve run on `plain`.

Shapes use these letters: T tokens in a step, B rows of logits, V vocabulary, H hidden size,
KV key-value heads, G query heads for each of those, and D features in a head.
"""
