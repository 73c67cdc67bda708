"""The entry point of `python -m moeedge`, which torchrun uses."""

import sys

from moeedge.cli.main import main

sys.exit(main())
