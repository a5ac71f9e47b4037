"""Responses from runs and from other tools' logs, and measures on them."""
