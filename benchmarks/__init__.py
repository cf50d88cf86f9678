"""asv's suites and plugins, and scripts that measure layerbench itself. None of it is installed."""
