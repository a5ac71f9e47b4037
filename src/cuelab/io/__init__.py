"""Every way to read records from a file, for tasks, logs and corpora alike.

`files` opens a path or URL and undoes its compression. Each format has a small reader that turns
the open file into rows, and `records.READERS` picks one by the file's name. `table` holds all of
a file's rows in memory, and finds their columns.
"""
