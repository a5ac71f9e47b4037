"""Training data: what it holds, and edits to it."""
