"""The runtimes, compilers and libraries around TFLite. Each module declares one `Stack`."""

from reflite.plugins import import_all

import_all(__name__)
