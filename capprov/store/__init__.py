"""The recipe-addressed store, and the notes that it keeps beside the outputs."""

from capprov.store.store import (
    Checkpoints,
    DamagedOutput,
    Output,
    Recipe,
    Store,
    content_digest,
    describe_files,
    fingerprint,
    plain,
    table_files,
)
