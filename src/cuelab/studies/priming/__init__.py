"""Train under several prompts, and test every result under every prompt."""
