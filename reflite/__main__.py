"""`python -m reflite`."""

import sys

if not getattr(sys.flags, "safe_path", False) and not sys.flags.isolated:
    del sys.path[0]  # the current folder, which may hold anyone's files

from reflite.cli import main

sys.exit(main())
