"""Ways to run a network. Importing this package imports no framework."""
