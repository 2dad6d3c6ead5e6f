"""`python -m samedraw`, which is also what `torchrun -m samedraw` runs."""

import sys

from samedraw.cli import main

if __name__ == "__main__":
    sys.exit(main())
