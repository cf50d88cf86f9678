"""The Hydra config groups and their schemas."""
