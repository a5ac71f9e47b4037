"""The names that `import cuelab` offers, with results that display in a notebook."""

from cuelab.core.errors import CuelabError as CuelabError
from cuelab.core.types import Problem as Problem
from cuelab.core.types import Request as Request
from cuelab.core.types import Result
from cuelab.core.types import Sampling as Sampling
from cuelab.corpus.count import count_corpus as count_corpus
from cuelab.corpus.edit import Edit as Edit
from cuelab.corpus.rewrite import edit_corpus as edit_corpus
from cuelab.engines import Engine as Engine
from cuelab.engines.load import engine_from_model as engine_from_model
from cuelab.engines.load import load_engine as load_engine
from cuelab.evaluation.evaluate import evaluate as evaluate
from cuelab.evaluation.grade_file import grade_file as grade_file
from cuelab.evaluation.shards import merge as merge
from cuelab.evaluation.summary import Evaluation as Evaluation
from cuelab.evaluation.tasks import load_task as load_task
from cuelab.miniature.run import run_miniature as run_miniature
from cuelab.report.display import as_html, as_text
from cuelab.report.page.build import write_report as write_report
from cuelab.runs import Run as Run
from cuelab.studies.audit.draw import draw_audit as draw_audit
from cuelab.studies.audit.judge import judge_audit as judge_audit
from cuelab.studies.audit.label import label_audit as label_audit
from cuelab.studies.audit.score import score_audit as score_audit
from cuelab.studies.compare.run import compare as compare
from cuelab.studies.counterfactual.run import counterfactual as counterfactual
from cuelab.studies.cue_effects.implant import implant_cue as implant_cue
from cuelab.studies.cue_effects.insert import insert_cue as insert_cue
from cuelab.studies.cue_effects.transfer import transfer_cue as transfer_cue
from cuelab.studies.lineage.trace import trace_lineage as trace_lineage
from cuelab.studies.priming.run import study_priming as study_priming
from cuelab.studies.probe.run import probe as probe
from cuelab.studies.routes.course import Efforts as Efforts
from cuelab.studies.routes.run import compare_routes as compare_routes
from cuelab.studies.search.find import find_cue as find_cue
from cuelab.studies.search.result import Search as Search
from cuelab.tasks import Task as Task
from cuelab.traces.behaviours import measure_behaviours as measure_behaviours
from cuelab.traces.markers import count_markers as count_markers
from cuelab.traces.responses import Fields as Fields
from cuelab.training.export import export as export
from cuelab.training.reward import Reward as Reward
from cuelab.training.train import train as train

for _name, _method in {"_repr_html_": as_html, "__str__": as_text}.items():
    setattr(Result, _name, _method)
