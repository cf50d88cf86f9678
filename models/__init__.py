"""Using a network, as opposed to measuring it."""
