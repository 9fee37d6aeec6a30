"""Runs Python on the null GPU.

cd tests && python -m null_gpu [ARGUMENT ...]
"""

import sys
import tempfile

from .stand_in import NullGpu, obstacle

if reason := obstacle():
    sys.exit(f"The null GPU {reason}.")
with tempfile.TemporaryDirectory() as folder:
    status = NullGpu(folder).python(*sys.argv[1:]).returncode
sys.exit(status)
