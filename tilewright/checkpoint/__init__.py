"""FlexCheckpoint: checkpoints that load into another layout, or on another number of ranks."""

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.flex import FlexCheckpoint
from tilewright.checkpoint.planning.plan import Plan, Report
from tilewright.checkpoint.trainer import TrainerMixin

__all__ = ["CheckpointError", "FlexCheckpoint", "Plan", "Report", "TrainerMixin"]
