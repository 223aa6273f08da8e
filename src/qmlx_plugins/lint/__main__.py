"""Runs `qmlx-lint` as `python -m qmlx_plugins.lint`."""

import sys

from qmlx_plugins.lint.cli import main

sys.exit(main())
