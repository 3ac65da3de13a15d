"""What every layer shares: batches of data and of fits, statuses, the contract, errors."""

from simstudy.core.arrays import Bools, Floats, Ints, Texts, spread
from simstudy.core.batch import Batch, Columns, Deferred, Memo, check_columns
from simstudy.core.columns import RESULT_COLUMNS
from simstudy.core.engine import Capabilities, Code, Engine, Origin, Settings, SharePlot
from simstudy.core.errors import InputError, Unrepeatable, describe, pass_on_interrupt, suggest
from simstudy.core.estimator import Compared, Estimator, check_truth_names
from simstudy.core.fits import (
    CONVERGED,
    FELL_BACK,
    MEASURES,
    BatchFit,
    Comparison,
    Estimates,
    Likelihood,
    Outcome,
    Report,
    Span,
    Status,
    Test,
    Truth,
    likelihood_measures,
)
from simstudy.core.population import Population
from simstudy.core.process import WORKER_FLAG, keep_freed_memory, rare_collections, try_writing
from simstudy.core.resampling import Derived, Original, Resampler, Resampling, Scheme, Units
from simstudy.core.streams import Purpose, Streams
