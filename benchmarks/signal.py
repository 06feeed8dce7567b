"""The signal yardstick. `signal_yardstick.py` has its code and its options."""

import sysconfig
from pathlib import Path

if __name__ == "__main__":
    from signal_yardstick import main

    main()
else:  # Every script in this folder finds this file when it, or a library, asks for the standard module.
    standard = Path(sysconfig.get_path("stdlib"), "signal.py")
    exec(compile(standard.read_bytes(), standard, "exec"))
