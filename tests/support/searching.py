"""A search of a scripted model."""

import cuelab
from support.scripted import ScriptedEngine, sums

OKAY = ".\n\nOkay"
TASK = sums(700)
FIELD = [f" {letter}" for letter in "abcdefghijklmnopqrst"]


def search(script, cues=(), task=TASK, **more):
    options = {"out": "run", "template": "rlzero"} | more
    return cuelab.find_cue(ScriptedEngine(script), task, cues, **options)


def task_of(problems):
    class Given:
        def problems(self):
            return list(problems)

    return cuelab.load_task(Given)


def unlabelled(task):
    return task_of(cuelab.Problem(problem.text) for problem in task.problems)


def candidate(found, cue):
    return next(entry for entry in found.candidates if entry.cue == cue)
