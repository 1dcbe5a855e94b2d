"""`python -m reflite`."""

import sys

from reflite.cli import main

sys.exit(main())
