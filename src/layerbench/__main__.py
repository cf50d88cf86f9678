"""`python -m layerbench`, for running under pdb or a profiler."""

from layerbench.cli import main

raise SystemExit(main())
