"""What capprov says to its user: errors and progress."""

from capprov.messages.errors import CapprovError, NotBuilt, WiringError, describe_error, first_few, suggest

from capprov.messages.errors import raise_if_interrupted  # isort: skip
from capprov.messages.showing import Advance, console, progress, quiet_libraries, tracked
