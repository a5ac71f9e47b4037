"""One view for each type of result, in a module named after its study.

A module that is added here is found by `cuelab.report.registry`, with no list to edit.
"""
