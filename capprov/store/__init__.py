"""The store, which holds each output at the fingerprint of its recipe, and the notes that it keeps beside them."""

from capprov.store.store import Checkpoints, DamagedOutput, Output, Recipe, Store, fingerprint, plain, table_files
