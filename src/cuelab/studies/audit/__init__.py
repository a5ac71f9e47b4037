"""Check a judge against people, on a blind stratified sample of sentences."""
