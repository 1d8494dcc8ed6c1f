from .api import blend as blend, compare as compare, concat as concat, fit as fit, run as run
from .data.layout import Layout as Layout
from .data.options import Location as Location
from .data.pool import Labels as Labels, Pool as Pool
from .embedding import embed as embed
from .errors import Cancelled as Cancelled, EnsemblerError as EnsemblerError
from .hookspecs import hookimpl as hookimpl
from .io.dataset import Dataset as Dataset
from .io.source import Source as Source
from .probing.probe import Head as Head, Probe as Probe
from .registry import Registry as Registry
from .results.comparison import Comparison as Comparison
from .results.result import Result as Result, deserialize_result as deserialize_result, load as load
from .runtime.progress import Progress as Progress
from .scoring.callable_metric import Function as Function
from .scoring.metric import Metric as Metric
from .scoring.sweep import Estimates as Estimates, Sweep as Sweep, Trials as Trials
from .search.ensemble import Ensemble as Ensemble
from .search.problem import Problem as Problem
from .search.strategy import Plan as Plan, Strategy as Strategy
from .vision.base import Backbone as Backbone, View as View
from .vision.encoder import Encoder as Encoder
