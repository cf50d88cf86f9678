"""Our persistent RNN kernels, which keep the recurrent weights on the chip for a whole sequence.

Start with the opening of recurrence.cu, which explains the kernel. persistent.py is the entry from Python, op.py puts
the large matrix products around the kernel, and launch.py binds its arguments. planner.py lists the tilings that fit
the GPU, and tuning.py times the likeliest. estimator.py picks one without timing, for the drop-ins. A single step in
inference has its own kernel, in one_step.cu, and large_batch/ has one for large batches. wavefront.py overlaps the
layers of a stack.
"""
