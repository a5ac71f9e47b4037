"""What training changed: openings, next-token predictions, and how much a cue recovers."""
