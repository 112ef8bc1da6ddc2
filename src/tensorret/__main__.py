"""`python -m tensorret`."""

import sys

from tensorret.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
