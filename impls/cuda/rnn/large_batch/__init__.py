"""A second persistent RNN kernel, for batches of hundreds of sequences on Hopper.

Start with the opening of kernel.cu. tiling.py lists the ways to divide the work, launch.py binds the kernel's
arguments, and tuning.py times it against the kernel of the parent package, for each pass.
"""
