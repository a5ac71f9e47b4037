"""Answers that are numbers, quantities or mathematical expressions.

`finding` picks the value out of a statement or a sentence. `values` parses it into parts, each a
quantity, a date or time, words, or a formula. `grader` compares the parts by their sort, and only
formulas go to SymPy, in the process of `worker`.
"""
