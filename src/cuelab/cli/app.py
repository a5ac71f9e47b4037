"""The list of commands. Their docstrings are their help."""

from cyclopts import App, Parameter

from cuelab.cli import audit, corpus, cues, markers, report, routes, training

app = App(
    name="cuelab",
    help="Find out whether a model's reasoning came from its data, its prompt or RL.",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    config=training.fill_preset,
)
app.command(cues.evaluate, name="eval")
for _command in (
    cues.search,
    cues.grade,
    cues.merge,
    markers.markers,
    markers.lineage,
    markers.probe,
    training.train,
    training.prime,
    training.compare,
    training.export,
    report.report,
    routes.routes,
    routes.implant,
    routes.insert,
    routes.transfer,
    corpus.counterfactual,
    corpus.miniature,
    training.behaviours,
):
    app.command(_command)

_audit = app.command(App(name="audit", help="Check a judge against people, on a blind sample."))
for _step in (audit.draw, audit.label, audit.judge, audit.score):
    _audit.command(_step)

_corpus = app.command(App(name="corpus", help="Count openings in training data, or edit it."))
_corpus.command(corpus.count)
_corpus.command(corpus.edit)
