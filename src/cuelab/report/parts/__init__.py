"""Rows, charts and passages that several views share."""
