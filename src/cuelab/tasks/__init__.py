"""Tasks: problems with their grader, read from files, the Hub, generators or a user's class.

`load` finds a task by its name. For a table, `from_table` asks `questions`, `options`,
`references` and `programs` for each row's parts. `templates` and `examples` make the prompts.
"""

from cuelab.tasks.task import Task

__all__ = ["Task"]
