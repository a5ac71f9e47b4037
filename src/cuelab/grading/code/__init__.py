"""Programs, graded by running their tests in the sandbox.

`extract` finds the program in a response. `confined` runs it in one process and the tests in
another, which `bridge` joins, so that the verdict is out of the program's reach.
"""
