"""What capprov says to its user: errors and progress."""

from capprov.messages.output import (
    Advance,
    CapprovError,
    NotBuilt,
    WiringError,
    console,
    describe_error,
    first_few,
    progress,
    quiet_libraries,
    raise_if_interrupted,
    suggest,
    tracked,
)
