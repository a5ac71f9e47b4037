"""Where along a model's stages a marker arrived, and what later training did to it."""
