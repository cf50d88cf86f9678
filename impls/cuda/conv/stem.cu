// Inference of a network's first convolution in a 16-bit type, with its bias, its activation and max pooling.
//
// With so few channels, conv.cu would load each value of im2col alone. Here a block copies a patch of the image to
// shared memory once, and mma's operands are read straight from it: a row of taps is one run of neighbouring values.
// The sum runs over these rows, each padded to a whole number of runs of eight.
//
// Who owns what. A block keeps TILE_N filters in shared memory, and takes every gridDim.x-th tile of TILE_H x TILE_W
// pooled pixels. It computes all the pixels that their windows cover, so windows may overlap. A warp owns 32 of those.
#include "../../engine/types.cuh"
#include "../../engine/activations.cuh"
#include "../ptx.cuh"
#include "../global_ptx.cuh"
#include "../tiles_ptx.cuh"
#include "pairs.cuh"

// In the patch a pixel has PIXEL values, which may be one more than CHANNELS so that every window starts at a word.
constexpr unsigned SUMS_H = (TILE_H - 1) * POOL_STRIDE_H + POOL_H, SUMS_W = (TILE_W - 1) * POOL_STRIDE_W + POOL_W;
constexpr unsigned PATCH_H = (SUMS_H - 1) * STRIDE_H + TAPS_H, LINE = ((SUMS_W - 1) * STRIDE_W + TAPS_W) * PIXEL;
constexpr unsigned ROW = TAPS_W * PIXEL, ROW_RUNS = (ROW + 7) / 8, RUNS = TAPS_H * ROW_RUNS, STEPS = (RUNS + 1) / 2;
constexpr unsigned TILES_H = (POOLED_H + TILE_H - 1) / TILE_H, TILES_W = (POOLED_W + TILE_W - 1) / TILE_W;
constexpr int PACKS = TILE_N / 8, WORKERS = THREADS / 32, ROW_TILES = 2, FRAGMENT_BYTES = 256, STEPS_AT_ONCE = 4;
#include "../multiply.cuh"

// A pack is eight filters. One more in each row of results spreads the rows over the banks.
struct Shared {
  value weights[STEPS][PACKS][2][8][8];
  Words<4> results[THREADS][PACKS + 1];
  float bias[TILE_N];
  value patch[PATCH_H * PATCH_PITCH];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && SUMS_H * SUMS_W <= THREADS && LINE <= THREADS &&
                  LINE - ROW + 8 * ROW_RUNS <= PATCH_PITCH,
              "stem.py and stem.cu disagree");

// Its first pooled pixel, and the first of the convolution's pixels that it needs, which may lie in the padding.
struct Tile {
  unsigned image, row, column;
  DEVICE Tile(unsigned index)
      : image(index / (TILES_H * TILES_W)), row(index / TILES_W % TILES_H * TILE_H), column(index % TILES_W * TILE_W) {}
  DEVICE int top() const { return row * POOL_STRIDE_H - POOL_TOP; }
  DEVICE int left() const { return column * POOL_STRIDE_W - POOL_LEFT; }
};

// The patch on its way through registers. A thread keeps to one place in a line, so its loads differ by constants.
class Patch {
  static constexpr unsigned LINES = THREADS / LINE, LOADS = (PATCH_H + LINES - 1) / LINES;
  unsigned fetched[LOADS];

  static DEVICE unsigned line(unsigned load) { return threadIdx.x / LINE + load * LINES; }

 public:
  DEVICE void fetch(const value* x, const Tile& tile) {
    // Above or to the left of the image, these wrap round to beyond it.
    const unsigned top = tile.top() * STRIDE_H - TOP, channel = threadIdx.x % LINE % PIXEL;
    const unsigned column = tile.left() * STRIDE_W - LEFT + threadIdx.x % LINE / PIXEL;
    const int64 corner = ((int64(tile.image) * HEIGHT + int(top + line(0))) * WIDTH + column) * CHANNELS + channel;
    const bool inside = tile.image < IMAGES && column < WIDTH && channel < CHANNELS && line(0) < LINES;
    const value* const from = x + corner;
    UNROLL
    for (unsigned i = 0; i < LOADS; ++i)
      fetched[i] = load_global_half(inside && top + line(i) < HEIGHT, from + i * (LINES * WIDTH * CHANNELS));
  }

  DEVICE void store(value* patch) const {
    if (line(0) >= LINES) return;
    UNROLL
    for (unsigned i = 0; i < LOADS; ++i)
      if ((i + 1) * LINES <= PATCH_H || line(i) < PATCH_H)
        patch[line(i) * PATCH_PITCH + threadIdx.x % LINE] = fetched[i];
  }
};

DEVICE void stage_weights(Shared& shared, const value* kernel, const value* bias) {
  const unsigned first = blockIdx.y * TILE_N;
  UNROLL
  for (unsigned turn = 0; turn < 16 * STEPS * PACKS; turn += THREADS) {
    const unsigned k = (turn + threadIdx.x) % (16 * STEPS), pack = (turn + threadIdx.x) / (16 * STEPS);
    const unsigned row = k / (8 * ROW_RUNS), along = k % (8 * ROW_RUNS), filter = first + 8 * pack;
    const bool real = row < TAPS_H && along < ROW && along % PIXEL < CHANNELS && filter < FILTERS;
    const unsigned term = (row * TAPS_W + along / PIXEL) * CHANNELS + along % PIXEL;
    const Words<4> eight = load_global<4, false>(real, kernel + term * FILTERS + filter);
    UNROLL
    for (int i = 0; i < 8; ++i)
      if (pack < PACKS) shared.weights[k / 16][pack][k / 8 % 2][i][k % 8] = eight.word[i / 2] >> i % 2 * 16;
  }
  show_to_products();
  if (threadIdx.x < TILE_N)
    shared.bias[threadIdx.x] = BIAS && first + threadIdx.x < FILTERS ? widen(bias[first + threadIdx.x]) : 0;
}

DEVICE void convolve(Shared& shared) {
  const unsigned lane = threadIdx.x % 32, quarter = lane % 4, first_pixel = threadIdx.x / 32 * 32 + lane / 4;
  // A row's last run reaches past the window. A weight of zero would not do, since what lies there may be infinite.
  const unsigned last = 8 * (ROW_RUNS - 1) + 2 * quarter, mask = last + 1 < ROW ? ~0u : last < ROW ? 0xffffu : 0;
  const value* corners[4];
  float sums[2][PACKS][4];
  UNROLL
  for (int i = 0; i < 4; ++i) {
    const unsigned pixel = min(first_pixel + 8 * i, SUMS_H * SUMS_W - 1);
    corners[i] = shared.patch + pixel / SUMS_W * (STRIDE_H * PATCH_PITCH) + pixel % SUMS_W * (STRIDE_W * PIXEL);
    UNROLL
    for (int j = 0; j < 2 * PACKS; ++j)
      sums[i / 2][j / 2][i % 2 * 2 + j % 2] = shared.bias[j / 2 * 8 + 2 * quarter + j % 2];
  }
  const auto word = [&](int i, unsigned run) {
    if (run >= RUNS) return 0u;
    const unsigned bits = ((const unsigned*)(corners[i] + run / ROW_RUNS * PATCH_PITCH + run % ROW_RUNS * 8))[quarter];
    return run % ROW_RUNS == ROW_RUNS - 1 && ROW % 8 ? bits & mask : bits;
  };
  const auto settle_sums = [&] {
    UNROLL
    for (int i = 0; i < 8 * PACKS; ++i) settle(sums[i / 4 / PACKS][i / 4 % PACKS][i % 4]);
  };
  UNROLL
  for (unsigned first = 0; first < STEPS; first += STEPS_AT_ONCE) {
    Words<4> left[STEPS_AT_ONCE][ROW_TILES];
    UNROLL
    for (unsigned step = 0; step < STEPS_AT_ONCE && first + step < STEPS; ++step) {
      UNROLL
      for (int i = 0; i < 8; ++i)
        left[step][i / 4].word[i % 4] = word(i / 4 * 2 + i % 2, 2 * (first + step) + i % 4 / 2);
      settle(left[step][0]), settle(left[step][1]);
    }
    settle_sums();
    begin_products();
    UNROLL
    for (unsigned step = 0; step < STEPS_AT_ONCE && first + step < STEPS; ++step)
      multiply(sums, left[step], (const char*)shared.weights[first + step]);
    commit_products();
    await_products();
    settle_sums();
  }
  UNROLL
  for (int i = 0; i < 4; ++i) {
    UNROLL
    for (int j = 0; j < PACKS; ++j) {
      const float* const pair = sums[i / 2][j] + i % 2 * 2;
      shared.results[first_pixel + 8 * i][j].word[quarter] = activated_pair(pair[0], pair[1]);
    }
  }
}

// A window that hangs over the edge takes the edge's pixels again, which leaves its maximum as it is.
DEVICE void pool(const Shared& shared, const Tile& tile, value* y) {
  for (unsigned i = threadIdx.x; i < TILE_H * TILE_W * PACKS; i += THREADS) {
    const unsigned pack = i % PACKS, down = i / PACKS / TILE_W, across = i / PACKS % TILE_W;
    const unsigned filter = blockIdx.y * TILE_N + 8 * pack;
    if (tile.row + down >= POOLED_H || tile.column + across >= POOLED_W || filter >= FILTERS) continue;
    const auto at = [&](unsigned place) {
      const int row = min(max(int(down * POOL_STRIDE_H + place / POOL_W), -tile.top()), int(OUT_H) - 1 - tile.top());
      const int column =
          min(max(int(across * POOL_STRIDE_W + place % POOL_W), -tile.left()), int(OUT_W) - 1 - tile.left());
      return shared.results[row * SUMS_W + column][pack];
    };
    Words<4> best = at(0);
    UNROLL
    for (unsigned place = 1; place < POOL_H * POOL_W; ++place) {
      const Words<4> next = at(place);
      UNROLL
      for (int j = 0; j < 4; ++j) best.word[j] = larger_pair(best.word[j], next.word[j]);
    }
    const unsigned pixel = (tile.image * POOLED_H + tile.row + down) * POOLED_W + tile.column + across;
    *(Words<4>*)(y + pixel * FILTERS + filter) = best;
  }
}

// While one tile is pooled, the next one's patch is on its way.
extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    conv_stem(const value* x, const value* kernel, const value* bias, value* y) {
  Shared& shared = *(Shared*)shared_memory();
  Patch patch;
  patch.fetch(x, Tile(blockIdx.x));
  stage_weights(shared, kernel, bias);
  let_next_kernel_start();
  for (unsigned index = blockIdx.x; index < IMAGES * TILES_H * TILES_W; index += gridDim.x) {
    patch.store(shared.patch);
    __syncthreads();
    convolve(shared);
    patch.fetch(x, Tile(index + gridDim.x));
    __syncthreads();
    pool(shared, Tile(index), y);
  }
}
