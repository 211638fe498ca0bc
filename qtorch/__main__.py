"""`python -m qtorch`."""

import sys

from qtorch.cli import main

if __name__ == "__main__":
    sys.exit(main())
