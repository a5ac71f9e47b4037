"""The names that `import cuelab` offers, and the commands that the command line makes of them.

This is the one place where a feature is registered.
"""

from collections.abc import Callable
from typing import Any

from cuelab.core import calls
from cuelab.core.conditions import Condition as Condition
from cuelab.core.conditions import Example as Example
from cuelab.core.errors import CuelabError as CuelabError
from cuelab.core.types import Completion as Completion
from cuelab.core.types import Message as Message
from cuelab.core.types import Problem as Problem
from cuelab.core.types import Request as Request
from cuelab.core.types import Result as Result
from cuelab.core.types import Rollout as Rollout
from cuelab.core.types import Sampling as Sampling
from cuelab.corpus.count import count_corpus as count_corpus
from cuelab.corpus.edit import Edit as Edit
from cuelab.corpus.rewrite import edit_corpus as edit_corpus
from cuelab.engines import Engine as Engine
from cuelab.engines import EngineInfo as EngineInfo
from cuelab.engines.load import EngineSettings as EngineSettings
from cuelab.engines.load import engine_from_model as engine_from_model
from cuelab.engines.load import load_engine as load_engine
from cuelab.evaluation.evaluate import evaluate as evaluate
from cuelab.evaluation.grade_file import grade_file as grade_file
from cuelab.evaluation.settings import RunSettings as RunSettings
from cuelab.evaluation.shards import merge as merge
from cuelab.evaluation.show import show as show
from cuelab.evaluation.summary import Evaluation as Evaluation
from cuelab.evaluation.tasks import load_task as load_task
from cuelab.miniature.run import run_miniature as run_miniature
from cuelab.report import display
from cuelab.report.listing import list_runs as list_runs
from cuelab.report.page.build import write_report as write_report
from cuelab.runs import Run as Run
from cuelab.studies.audit.draw import draw_audit as draw_audit
from cuelab.studies.audit.judge import judge_audit as judge_audit
from cuelab.studies.audit.label import label_audit as label_audit
from cuelab.studies.audit.score import score_audit as score_audit
from cuelab.studies.compare.run import compare as compare
from cuelab.studies.counterfactual.run import CorpusTraining as CorpusTraining
from cuelab.studies.counterfactual.run import counterfactual as counterfactual
from cuelab.studies.cue_effects.implant import implant_cue as implant_cue
from cuelab.studies.cue_effects.insert import insert_cue as insert_cue
from cuelab.studies.cue_effects.transfer import transfer_cue as transfer_cue
from cuelab.studies.lineage.trace import trace_lineage as trace_lineage
from cuelab.studies.outcome.run import map_outcome as map_outcome
from cuelab.studies.priming.run import study_priming as study_priming
from cuelab.studies.probe.run import probe as probe
from cuelab.studies.routes.context import Efforts as Efforts
from cuelab.studies.routes.run import compare_routes as compare_routes
from cuelab.studies.search.find import find_cue as find_cue
from cuelab.studies.search.result import Search as Search
from cuelab.studies.search.settings import SearchSettings as SearchSettings
from cuelab.studies.trace.bank import BankSettings as BankSettings
from cuelab.studies.trace.run import trace_cue as trace_cue
from cuelab.tasks import Task as Task
from cuelab.text.tokenizer import Tokenizer as Tokenizer
from cuelab.traces.behaviours import measure_behaviours as measure_behaviours
from cuelab.traces.markers import count_markers as count_markers
from cuelab.traces.responses import Fields as Fields
from cuelab.training.export import export as export
from cuelab.training.recipe import TrainSettings as TrainSettings
from cuelab.training.reward import Reward as Reward
from cuelab.training.train import train as train

# By the heading that `cuelab --help` lists them under.
COMMANDS: dict[str, dict[str, Callable[..., Any]]] = {
    "Find and score cues and prompts": {
        "search": find_cue,
        "eval": evaluate,
        "show": show,
        "merge": merge,
        "grade": grade_file,
    },
    "Set them beside other routes": {
        "routes": compare_routes,
        "implant": implant_cue,
        "insert": insert_cue,
        "outcome": map_outcome,
        "transfer": transfer_cue,
    },
    "Train, and see what changed": {
        "train": train,
        "prime": study_priming,
        "compare": compare,
        "behaviours": measure_behaviours,
        "export": export,
    },
    "Trace them to the data": {
        "trace": trace_cue,
        "corpus count": count_corpus,
        "corpus edit": edit_corpus,
        "counterfactual": counterfactual,
    },
    "Measure markers": {
        "markers": count_markers,
        "lineage": trace_lineage,
        "probe": probe,
        "audit draw": draw_audit,
        "audit label": label_audit,
        "audit judge": judge_audit,
        "audit score": score_audit,
    },
    "See results": {
        "runs": list_runs,
        "report": write_report,
        "miniature": run_miniature,
    },
}
FAMILIES = {
    "corpus": "Count openings in training data, or edit it.",
    "audit": "Check a judge against people, on a blind sample.",
}

# A run's config names the command that repeats it.
for _commands in COMMANDS.values():
    calls.name_commands(_commands)

# Results are defined in lower layers than their display.
for _name, _method in {"_repr_html_": display.as_html, "__str__": display.as_text}.items():
    setattr(Result, _name, _method)
