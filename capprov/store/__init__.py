"""The recipe-addressed store, and the notes that it keeps beside the outputs."""

from capprov.store.checkpoints import Checkpoints
from capprov.store.recipes import Recipe, fingerprint, plain
from capprov.store.store import DamagedOutput, Output, Store, content_digest, describe_files, table_files
