// Inference of a 1 x 1 convolution of many pixels in a 16-bit type, with its bias, a residual add and its activation.
//
// With few channels such a layer is bound by memory, so the pixels go straight between global memory and registers.
// A block keeps TILE_N filters in shared memory. Each warp takes 16 pixels at a time, starts all of their loads at
// once, and never meets the other warps again.
//
// If the residual is itself a 1 x 1 convolution, of SHORTCUT channels, those just lengthen the sum. It is never stored.
//
// mma would give a lane pairs of channels and of filters that lie apart. The order of a sum's terms is free, and so is
// that of its columns, so here a lane has eight neighbours of every 32 instead. Every access is then of 16 bytes.
#include "../../engine/types.cuh"
#include "../../engine/activations.cuh"
#include "../ptx.cuh"
#include "../global_ptx.cuh"
#include "../tiles_ptx.cuh"
#include "pairs.cuh"

constexpr unsigned PIXELS = IMAGES * HEIGHT * WIDTH, TILES = (PIXELS + 15) / 16, COLUMNS = FILTERS / TILE_N;
constexpr unsigned OWN_DEEP = CHANNELS / 32, DEEP = OWN_DEEP + SHORTCUT / 32, ACROSS = TILE_N / 32,
                   WARPS = THREADS / 32;
constexpr bool READS_RESIDUAL = ADDS && !SHORTCUT;

// The weights lie as the lanes read them: by 32 filters, by 32 channels, and then by the four products in those.
struct Shared {
  Words<4> weights[ACROSS][DEEP][4][32];
  alignas(16) float bias[TILE_N];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "pointwise.py and pointwise.cu disagree");

// `kernel` is (filters, channels).
struct Layer {
  const value *x, *kernel, *bias;
};

template <unsigned RUNS>
DEVICE void stage_kernel(Shared& shared, const value* kernel, unsigned first_filter, unsigned first_run) {
  for (unsigned i = threadIdx.x; i < TILE_N * RUNS; i += THREADS) {
    const unsigned filter = i / RUNS, run = first_run + i % RUNS, column = filter % 32 / 8 * 2 + filter % 2;
    start_wide_copy(&shared.weights[filter / 32][run / 4][filter % 8 / 2][column * 4 + run % 4],
                    kernel + 8 * (first_filter * RUNS + i), 16);
  }
}

DEVICE void stage_weights(Shared& shared, const Layer& layer, const Layer& shortcut, unsigned first) {
  stage_kernel<CHANNELS / 8>(shared, layer.kernel, first, 0);
  if constexpr (SHORTCUT > 0) stage_kernel<SHORTCUT / 8>(shared, shortcut.kernel, first, CHANNELS / 8);
  end_copy_group();
  const auto bias = [](const Layer& of, unsigned filter) { return of.bias ? widen(of.bias[filter]) : 0; };
  for (unsigned i = threadIdx.x; i < TILE_N; i += THREADS)
    shared.bias[i] = bias(layer, first + i) + bias(shortcut, first + i);
  await_copies<0>();
  __syncthreads();
}

// `other` is the shortcut, or else its `x` is any residual. With either, the pixels are taken from the last to the
// first. The layers before and after go the other way, so each starts on what the one before it left in L2.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    conv_pointwise(const Layer layer, const Layer other, value* y) {
  Shared& shared = *(Shared*)shared_memory();
  const unsigned lane = threadIdx.x % 32, own = lane % 4 * 8, first = blockIdx.x % COLUMNS * TILE_N;
  stage_weights(shared, layer, other, first);
  for (unsigned turn = blockIdx.x / COLUMNS * WARPS + threadIdx.x / 32; turn < TILES;
       turn += gridDim.x / COLUMNS * WARPS) {
    const int64 pixel = (ADDS ? TILES - 1 - turn : turn) * 16 + lane / 4;
    const auto real = [&](int half) { return PIXELS % 16 == 0 || pixel + 8 * half < PIXELS; };
    const auto load = [&](const value* from, unsigned width, int i) {
      return load_global<4, false>(real(i % 2), from + pixel * width + own + (i % 2 * 8 * width + i / 2 * 32));
    };
    Words<4> left[DEEP][2], added[ACROSS][2];
    UNROLL
    for (int i = 0; i < 2 * DEEP; ++i)
      left[i / 2][i % 2] = i < 2 * OWN_DEEP ? load(layer.x, CHANNELS, i) : load(other.x, SHORTCUT, i - 2 * OWN_DEEP);
    UNROLL
    for (int i = 0; i < 2 * ACROSS * READS_RESIDUAL; ++i) added[i / 2][i % 2] = load(other.x + first, FILTERS, i);
    // The barrier keeps every load ahead of the products. mma wants the two pixels' words in turn, and unless they pass
    // through an instruction, the compiler copies them into that order again for each product.
    __syncwarp();
    UNROLL
    for (int i = 0; i < 8 * DEEP; ++i) left[i / 8][i / 4 % 2].word[i % 4] *= gridDim.y;
    UNROLL
    for (int n = 0; n < ACROSS; ++n) {
      float sums[4][4];
      UNROLL
      for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = shared.bias[32 * n + own + i / 4 * 2 + i % 2];
      UNROLL
      for (int k = 0; k < DEEP; ++k) {
        const unsigned *const upper = left[k][0].word, *const lower = left[k][1].word;
        UNROLL
        for (int j = 0; j < 4; ++j) {
          const Words<4> right = load_shared<4>(shared_start() + 16 * (((n * DEEP + k) * 4 + j) * 32 + lane));
          mma(sums[j], upper[0], lower[0], upper[1], lower[1], right.word[0], right.word[1]);
          mma(sums[j], upper[2], lower[2], upper[3], lower[3], right.word[2], right.word[3]);
        }
      }
      UNROLL
      for (int half = 0; half < 2; ++half) {
        Words<4> results;
        UNROLL
        for (int j = 0; j < 4; ++j) {
          float low = sums[j][2 * half], high = sums[j][2 * half + 1];
          if (READS_RESIDUAL)
            low += widen(value(added[n][half].word[j])), high += widen(value(added[n][half].word[j] >> 16));
          results.word[j] = activated_pair(low, high);
        }
        if (real(half)) *(Words<4>*)(y + pixel * FILTERS + first + own + (half * 8 * FILTERS + 32 * n)) = results;
      }
    }
  }
}
