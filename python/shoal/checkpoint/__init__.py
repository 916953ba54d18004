"""Checkpoints that load on any number of ranks. docs/checkpoints.md specifies the format."""

from shoal.checkpoint._errors import CheckpointError
from shoal.checkpoint._export import export_model
from shoal.checkpoint._folder import exists
from shoal.checkpoint._load import load_checkpoint
from shoal.checkpoint._save import save_checkpoint

__all__ = ["CheckpointError", "exists", "export_model", "load_checkpoint", "save_checkpoint"]
