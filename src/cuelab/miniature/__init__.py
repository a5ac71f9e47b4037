"""The findings on a tiny model, through the public functions."""
