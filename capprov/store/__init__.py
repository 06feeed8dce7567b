"""The recipe-addressed store, and the notes that it keeps beside the outputs."""

from capprov.store.checkpoints import Checkpoints
from capprov.store.store import DamagedOutput, Output, Store, describe_files, table_files

__all__ = ["Checkpoints", "DamagedOutput", "Output", "Store", "describe_files", "table_files"]
