"""What capprov says to its user: errors and progress."""

from capprov.messages.output import CapprovError, NotBuilt, WiringError, describe_error, first_few, suggest

from capprov.messages.output import raise_if_interrupted  # isort: skip
from capprov.messages.output import Advance, console, progress, quiet_libraries, tracked
