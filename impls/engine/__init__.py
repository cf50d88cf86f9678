"""Runs a chain of ops over preallocated buffers: the backward pass, the loss, the update and graph capture."""
