"""From a response to a grade, in five stages.

1. `response` sets the thinking aside, and cuts the reply where the model starts a new problem.
2. `normalise` gives look-alike characters their plain forms.
3. `statements` finds where the reply states an answer: a box, an answer line, a JSON field.
4. The grader of the task's kind parses the statement: `maths`, `choice`, `labels`, `text`,
   `countdown` or `code`.
5. The same grader compares the answer with the reference.

Only the last stage sees the reference, so the answer and its key never depend on it. `kinds`
decides which kind a task has, and `judged` lets a model do the comparing.
"""
