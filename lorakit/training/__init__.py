"""Connects an engine to the trainers of TRL and transformers. Neither part imports TRL itself."""

from lorakit.training.callback import EvaluateCallback
from lorakit.training.rollout import rollout_func

__all__ = ["EvaluateCallback", "rollout_func"]
