"""FlexCheckpoint: checkpoints that load into another layout, or on another number of ranks."""

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.flex import FlexCheckpoint
from tilewright.checkpoint.planning.plan import Plan, Report

__all__ = ["CheckpointError", "FlexCheckpoint", "Plan", "Report"]
