"""Views as one offline HTML file.

`build` finds the views of some runs. `render` fills the template, with blocks as `encode` writes
them and rollouts as `library` chooses them. The scripts in `assets` only lay that data out.
"""
