"""Each kind of result as a finding and the blocks that show it."""
