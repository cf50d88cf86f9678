"""Find the fastest correct way to run a neural network on this machine."""
