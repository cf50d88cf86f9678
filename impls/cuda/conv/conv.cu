// One pass of a convolution, a dense layer or a matrix product, as an implicit matrix product: im2col is never stored.
//
// The versions, by VERSION. Each is built on the one before it, and impls/numpy/conv.py stands behind all three.
//   naive         a thread for each result, which reads its operands from global memory
//   tiled         a block stages tiles of both operands in shared memory, and each thread keeps a patch of results
//   tensor_core   the same tiles, multiplied by mma
//
// Who owns what. A block owns a TILE_M x TILE_N tile of one group's results, and one of SPLITS shares of the sum.
// With several shares it stores partial sums, which SUM_KERNEL adds in a fixed order, so results repeat bit for bit.
//
// Fusion. The forward pass adds the bias and any residual, applies the activation and takes the maximum of each pooling
// window before it stores anything (results.cuh), and notes which place won. The backward passes rebuild the
// convolution's own gradient from that as they load it (operands.cuh). So the unpooled image exists in neither
// direction.
#include "../../engine/types.cuh"
#include "../../engine/activations.cuh"
#include "../ptx.cuh"
#include "../global_ptx.cuh"
#include "../tiles_ptx.cuh"
#include "operands.cuh"
#include "results.cuh"

#if VERSION == NAIVE

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const Arguments a) {
  const int64 index = (int64)blockIdx.x * THREADS + threadIdx.x;
  if (index >= (int64)RESULT_ROWS * N) return;
  const unsigned row = unsigned(index) / N, n = unsigned(index) % N, first = blockIdx.y * SHARE;
  const Left<1> left{a};
  const Right<1> right{a};
  deliver<1>(a, row, n, [&](unsigned place) {
    wide sum = 0;
    for (unsigned k = first; k < min(first + SHARE, K); ++k)
      sum += widen(left.finish(left.fetch(row * POOLED_ROWS + place, k)).get(0)) *
             widen(right.finish(right.fetch(n, k)).get(0));
    return Pack<wide, 1>{{sum}};
  });
}

#else
#include "tiles.cuh"
#if VERSION == TILED
#include "patches.cuh"
#else
#include "fragments.cuh"
#endif

// Inference on a small batch reads each weight once, from DRAM. The first row of blocks asks for them all at once.
DEVICE void prefetch_weights(const Arguments& a, unsigned first_n, unsigned first_k, unsigned end_k) {
  constexpr unsigned LINE = 128 / sizeof(value), LINES = (TILE_N + LINE - 1) / LINE;
  for (unsigned i = threadIdx.x; i < (end_k - first_k) * LINES; i += THREADS) {
    const unsigned n = first_n + i % LINES * LINE;
    prefetch(n < N, a.kernel + (first_k + i / LINES) * FILTERS + group() * N + n);
  }
}

// While one pair of tiles is multiplied, the next AHEAD are on their way to registers. So a step needs one barrier.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) KERNEL(const Arguments a) {
  constexpr unsigned TILES_N = (N + TILE_N - 1) / TILE_N, TILE_ROWS = TILE_M / POOLED_ROWS;
  const unsigned first_row = blockIdx.x / TILES_N * TILE_ROWS, first_n = blockIdx.x % TILES_N * TILE_N;
  const unsigned first_k = blockIdx.y * SHARE, end_k = min(first_k + SHARE, K);
  LeftTile left(a, first_row * POOLED_ROWS);
  RightTile right(a, first_n);
  Sums sums;
  char* const shared = shared_memory();
  unsigned stage = 0;
#if EARLY
  if (PASS == FORWARD && !W_FLIPPED && first_row == 0) prefetch_weights(a, first_n, first_k, end_k);
  await_last_kernel(), let_next_kernel_start();
#endif
  UNROLL
  for (int slot = 0; slot < AHEAD; ++slot)
    if (const unsigned k = first_k + slot * TILE_K; !slot || k < end_k) left.fetch(slot, k), right.fetch(slot, k);
  for (unsigned k = first_k; k < end_k;) {
    UNROLL
    for (int slot = 0; slot < AHEAD && k < end_k; ++slot, k += TILE_K, stage ^= STAGE_BYTES) {
      value *const lefts = (value*)(shared + stage), *const rights = (value*)(shared + stage + LeftTile::BYTES);
      left.store(slot, lefts), right.store(slot, rights);
      __syncthreads();
      if (const unsigned next = k + AHEAD * TILE_K; next < end_k) left.fetch(slot, next), right.fetch(slot, next);
      sums.add(lefts, rights);
    }
  }
  __syncthreads();
  wide* const tile = (wide*)shared;
  sums.store(tile);
  __syncthreads();

  constexpr unsigned ACROSS = TILE_N / RESULT_RUN;
  for (unsigned i = threadIdx.x; i < TILE_ROWS * ACROSS; i += THREADS) {
    const unsigned row = RESULT_FLIPPED ? i % TILE_ROWS : i / ACROSS;
    const unsigned n = (RESULT_FLIPPED ? i / TILE_ROWS : i % ACROSS) * RESULT_RUN;
    if (first_row + row >= RESULT_ROWS || first_n + n >= N) continue;
    deliver<RESULT_RUN>(a, first_row + row, first_n + n, [&](unsigned place) {
      Pack<wide, RESULT_RUN> total = {};
      UNROLL
      for (int part = 0; part < WARPS_K; ++part) {
        const auto one = load<RESULT_RUN>(tile + (part * TILE_M + row * POOLED_ROWS + place) * SUMS_PITCH + n);
        UNROLL
        for (int j = 0; j < RESULT_RUN; ++j) total.at[j] += one.at[j];
      }
      return total;
    });
  }
}

#endif

#if SPLITS > 1
// ADDERS threads share each result's partial sums.
extern "C" __global__ void __launch_bounds__(256) SUM_KERNEL(const Arguments a) {
  constexpr unsigned RESULTS = 256 / ADDERS;
  wide* const parts = (wide*)shared_memory();
  const unsigned index = blockIdx.x * RESULTS + threadIdx.x % RESULTS;
#if EARLY
  await_last_kernel(), let_next_kernel_start();
#endif
  wide sum = 0;
  if (index < M * N) {
#pragma unroll 8
    for (unsigned split = threadIdx.x / RESULTS; split < SPLITS; split += ADDERS) sum += *partial_sum(a, split, index);
  }
  parts[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= RESULTS || index >= M * N) return;
  for (unsigned adder = 1; adder < ADDERS; ++adder) sum += parts[adder * RESULTS + threadIdx.x];
  write_result<1>(a, index / N, index % N, {{sum}}, {});
}
#endif
