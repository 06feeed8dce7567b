"""Completes the commands that a message names, so that they run as printed."""

import os
import re
import shlex

_BARE_COMMAND = re.compile(r"`capprov (run|status|plan|query|pins|clean)(?=`| --)")


def on_this_study(text: str, study: object, root: object) -> str:
    """Without its study a command would run the built-in example, and without its root it would use another store."""
    arguments = [str(study)] * os.path.isfile(str(study or "")) + ["--root", str(root)] * bool(root)
    return _BARE_COMMAND.sub(lambda command: f"`{shlex.join(['capprov', command[1], *arguments])}", text)
