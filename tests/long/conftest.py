"""Collects this directory only with QMLX_LONG=1."""

import os

collect_ignore_glob = [] if os.environ.get("QMLX_LONG") else ["test_*.py"]
