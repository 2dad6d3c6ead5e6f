"""What the adapters share. Nothing here imports an engine."""

from samedraw._adapter.extras import ExtraControls
from samedraw._adapter.metrics import Metrics, cause_of
from samedraw._adapter.settings import major_minor, read_on_nan
from samedraw._adapter.table import RequestTable

__all__ = ["ExtraControls", "Metrics", "RequestTable", "cause_of", "major_minor", "read_on_nan"]
