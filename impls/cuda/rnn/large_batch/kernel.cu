// A persistent RNN kernel for large batches on Hopper: one launch runs a whole sequence of one layer, forward or
// backward, with wgmma. It reads and writes the same arrays as ../recurrence.cu, so either may run each pass.
//
// The idea. With hundreds of sequences there is work enough for the whole chip at each step, and what counts is the
// instructions and the bytes that each cell costs. So here no sum passes through shared memory, and global memory is
// read and written 16 bytes at a time. The forward pass can also multiply the input by its weights, which spares the
// gates a trip to memory and back.
//
// Who owns what. The hidden units are cut into SLICES slices of UNITS, and a block keeps one slice's weights, for all
// gates, in shared memory. A group of SLICES blocks (one row of the grid) works on one direction. Each of a block's
// WARPGROUPS warpgroups owns up to 64 sequences, and keeps their states for the block's units in registers in fp32.
// Warpgroups share nothing but the weights, so one's product overlaps another's pointwise work.
//
// A step. The weights are ordered so that wgmma leaves all the gates of a cell in one lane (cells_of_lane.cuh).
//   forward    fetch h from every slice, multiply, apply the cell's formulas, and publish this slice's h
//   backward   apply the formulas, multiply the gates' gradients by this slice's weights, send each slice its part of
//              dh, and add up the parts that arrive
// A lane exchanges data only with the same lane of the group's other blocks (exchange.cuh), so the loop has no barrier.
// Every sum has a fixed order, and results repeat bit for bit.
//
// NVRTC compiles this file for each shape, with these macros besides those that ../geometry.cuh lists for the layer:
//   SLICES, UNITS, WARPGROUPS   as above
//   INPUTS    the input's width if the forward pass multiplies it, or 0 if `gates` comes with that product
//   WINDOW    how many 16-byte pieces a lane fetches at once
//   CHUNK     how many slices' parts one backward product computes
//   AHEAD     for how many runs of cells the backward pass reads ahead
#include "../../../engine/types.cuh"
#include "../../../engine/cells.cuh"
#include "../../ptx.cuh"
#include "../../tiles_ptx.cuh"
#include "../../warpgroup_ptx.cuh"
#include "../arguments.cuh"
#include "../gate_math.cuh"
#include "../../global_ptx.cuh"
#include "cells_of_lane.cuh"
#include "exchange.cuh"
#include "weights.cuh"
#if BACKWARD
#include "backward.cuh"
#include "../bias_gradients.cuh"
#else
#include "forward.cuh"
#endif

// A warpgroup takes `rows` sequences. `x` is (T, B, INPUTS), and `input_weights` is (D, G * H, INPUTS).
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const __grid_constant__ Arguments in, int rows, const value* x, const value* input_weights) {
  const Place place(in, rows);
  load_weights(in, place.direction, input_weights);
  show_to_products();
  __syncthreads();
  Pass(in, place, x).run();
}
