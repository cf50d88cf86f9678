"""PyTorch modules that run on the engine's ops. docs/pytorch.md describes them."""
