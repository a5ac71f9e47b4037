"""GRPO, and supervised and next-token training."""
