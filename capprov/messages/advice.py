"""Completes the commands that a message names, so that they run as printed."""

import os
import re
import shlex

_INCOMPLETE = re.compile(r"(`capprov (?:run|status|plan|query|pins|clean))(?=`| --)|(capprov \w+) STUDY\b")
"""A bare command in backticks, or one that has the word STUDY."""


def study_arguments(study: object, root: object) -> str:
    """Without its study a command would run the built-in example, and without its root it would use another store."""
    words = [str(study)] * os.path.isfile(str(study or "")) + ["--root", str(root)] * bool(root)
    return "".join(f" {shlex.quote(word)}" for word in words)


def on_this_study(text: str, study: object, root: object) -> str:
    return _INCOMPLETE.sub(lambda command: (command[1] or command[2]) + study_arguments(study, root), text)


def fitting_budget(corpus_tokens: int) -> str:
    """A budget of about the corpus's size, such as `900K`. It leaves a mixture room to move its weights."""
    digits = str(max(corpus_tokens, 1))
    thousands = min((len(digits) - 1) // 3, 4)
    return digits[0].ljust(len(digits) - 3 * thousands, "0") + " KMBT"[thousands].strip()
