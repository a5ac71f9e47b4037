"""Results as people read them: result -> view -> terminal or page.

A view (`views/`) turns one type of result into typed blocks (`blocks`). Its numbers are `figures`,
each of which may carry the set of rollouts that it was computed from (`evidence`). `terminal` and
`page` render any blocks, and know nothing of any study.
"""
