"""The store, which holds each output at the fingerprint of its recipe, and the notes that it keeps beside them."""

from capprov.store.checkpoints import Checkpoints
from capprov.store.recipes import Recipe, fingerprint, plain
from capprov.store.store import DamagedOutput, Output, Store, table_files
