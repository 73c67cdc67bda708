"""For `python -m moeedge`, which is how torchrun starts it."""

import sys

from moeedge.cli.main import main

sys.exit(main())
