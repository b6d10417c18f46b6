"""`python -m npufuse`."""

import sys

from npufuse.cli import main

sys.exit(main(sys.argv[1:]))
