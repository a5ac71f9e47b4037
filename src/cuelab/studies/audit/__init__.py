"""Check a judge against people, on a blind stratified sample of sentences.

A rate that a judge reports can move the opposite way to the truth. An audit has four steps: `draw`
takes the sample, people `label` it, each `judge` labels it too, and `score` compares their rates.
"""
