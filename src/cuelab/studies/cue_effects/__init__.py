"""A cue built into the weights, put deeper in the response, or taken to another task."""
