"""Ways to elicit reasoning from a base model, on equal terms. Each is one file."""
