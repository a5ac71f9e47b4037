"""Work on text alone: tokenizers, thinking formats, sentences, markers and exact arithmetic."""
