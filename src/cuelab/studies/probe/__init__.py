"""Does a marker follow errors? Continue a right trace and a copy with one wrong number."""
