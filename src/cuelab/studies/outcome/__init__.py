"""Where a response is won or lost: keep its start, and sample the rest again."""
