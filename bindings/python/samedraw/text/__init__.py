"""Converts between text and token ids in context, for the command and the engine adapters."""

from samedraw._codec import Codec
from samedraw.text.detokenizer import Detokenizer
from samedraw.text.thinking import ThinkingMarkers

__all__ = ["Codec", "Detokenizer", "ThinkingMarkers"]
