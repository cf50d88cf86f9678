// A chain of narrow dense layers, with their activations and batch norms, in one kernel. Only x is read and y written.
//
// Who owns what. Each of a block's WORKERS warps owns 16 ROW_TILES rows from the first layer to the last. mma leaves
// its sums just where it takes its next inputs, so activations never leave the warp's registers.
//
// A step. The weights are too many for shared memory, so all of the block's warps stream them from L2 in chunks, with
// the input beside the first layer's (stream.cuh). There is one barrier for each chunk.
#include "../../engine/types.cuh"
#include "../../engine/activations.cuh"
#include "../ptx.cuh"
#include "../tiles_ptx.cuh"
#include "plan.cuh"
#include "packing.cuh"
#include "../multiply.cuh"
#include "stream.cuh"

// Lane 4g + q holds rows PER_LANE g + j: sums[j / 2][tile][2 (j % 2) + i] is unit 8 tile + 2q + i.
template <int LAYER>
struct Sums {
  static constexpr int TILES = tiles_of(LAYER);
  const char* units;
  float sums[ROW_TILES][TILES][4];

  // `which` is 0 for the bias, 1 for the scale and 2 for the shift.
  DEVICE Words<2> of_units(int which, int tile) const {
    return *(const Words<2>*)(units + 32 * (which * TILES + tile));
  }

  DEVICE void start() {
    UNROLL
    for (int tile = 0; tile < TILES; ++tile) {
      const Words<2> bias = of_units(0, tile);
      UNROLL
      for (int i = 0; i < 4 * ROW_TILES; ++i) sums[i / 4][tile][i % 4] = __uint_as_float(bias.word[i % 2]);
    }
  }

  // Adds one chunk's steps, and meanwhile asks for a later chunk.
  template <int STEPS, bool MAY_FILL_INPUT>
  DEVICE void add(Words<4> (*inputs)[ROW_TILES], const char* stage, Stream& stream) {
    settle_all();
    begin_products();
    UNROLL
    for (int step = 0; step < STEPS; ++step) multiply(sums, inputs[step], stage + step * TILES * FRAGMENT_BYTES);
    commit_products();
    stream.fill<MAY_FILL_INPUT>();
    await_products();
    settle_all();
  }

  DEVICE void settle_all() {
    UNROLL
    for (int i = 0; i < 4 * TILES * ROW_TILES; ++i) settle(sums[i / 4 / TILES][i / 4 % TILES][i % 4]);
  }

  // Rows j and j + 1 of the lane's, for an even j.
  DEVICE void activated(int row_tile, int tile, float (&out)[4]) const {
    constexpr int ACTIVATION = layer_at(LAYER).activation;
    constexpr bool NORMED = layer_at(LAYER).after.gamma >= 0;
    const Words<2> scale = of_units(1, tile), shift = of_units(2, tile);
    UNROLL
    for (int i = 0; i < 4; ++i) {
      out[i] = activate<ACTIVATION>(sums[row_tile][tile][i]);
      if (NORMED) out[i] = out[i] * __uint_as_float(scale.word[i % 2]) + __uint_as_float(shift.word[i % 2]);
    }
  }

  // As the next layer's inputs.
  DEVICE void give(Words<4> (&inputs)[ROW_TILES], int step) const {
    UNROLL
    for (int i = 0; i < ROW_TILES; ++i) {
      float a[4], b[4] = {};
      if constexpr (DTYPE == TF32) {
        activated(i, step, a);
        inputs[i] = {{tf32_bits(a[0]), tf32_bits(a[2]), tf32_bits(a[1]), tf32_bits(a[3])}};
      } else {
        activated(i, 2 * step, a);
        if (2 * step + 1 < TILES) activated(i, smaller(2 * step + 1, TILES - 1), b);
        inputs[i] = {
            {narrow_pair(a[0], a[1]), narrow_pair(a[2], a[3]), narrow_pair(b[0], b[1]), narrow_pair(b[2], b[3])}};
      }
    }
  }
};

// A word of one row of x, at `input`. What lies past the row's end is the next row's, which may hold anything.
template <bool LAST>
DEVICE unsigned input_word(const char* at, int input) {
  constexpr int INPUTS = layer_at(0).inputs;
  if constexpr (DTYPE == TF32) return LAST && input >= INPUTS ? 0 : tf32_bits(*(const float*)at);
  const unsigned short* const halves = (const unsigned short*)at;
  const unsigned word = PITCH % 4 ? halves[0] | unsigned(halves[1]) << 16 : *(const unsigned*)at;
  return !LAST || input + 1 < INPUTS ? word : input < INPUTS ? word & 0xffff : 0;
}

template <bool LAST>
DEVICE void add_input_chunk(Sums<0>& sums, Stream& stream, int chunk) {
  constexpr int STEPS = LAST ? steps_of(0) - (INPUT_CHUNKS - 1) * INPUT_STEPS : INPUT_STEPS;
  const char* const stage = stream.take();
  const unsigned first_row = threadIdx.x % 32 / 4 * Rows::PER_LANE, quarter = threadIdx.x % 4;
  const char* const own = stage + INPUT_AT + threadIdx.x / 32 * WARP_ROWS * ROW_BYTES;
  Words<4> inputs[STEPS][ROW_TILES];
  UNROLL
  for (int step = 0; step < STEPS; ++step) {
    UNROLL
    for (int i = 0; i < 4 * ROW_TILES; ++i) {
      const unsigned row = first_row + i / 4 * 2 + i % 2, at = 32 * step + i / 2 % 2 * 16 + 4 * quarter;
      inputs[step][i / 4].word[i % 4] =
          input_word<LAST>(own + Rows::place(row) + Rows::shift(row) + at, (128 * chunk + at) / sizeof(value));
    }
  }
  sums.add<STEPS, !LAST>(inputs, stage, stream);
}

template <int NEXT, int FIRST = 0, class Next>
DEVICE void add_chunks(Next& next, Words<4> (*inputs)[ROW_TILES], Stream& stream) {
  constexpr int STEPS = smaller(chunk_steps(NEXT), steps_of(NEXT) - FIRST);
  next.template add<STEPS, false>(inputs + FIRST, stream.take(), stream);
  if constexpr (FIRST + STEPS < steps_of(NEXT)) add_chunks<NEXT, FIRST + STEPS>(next, inputs, stream);
}

// `next` has the shape of layer NEXT, and may be `done` itself. Its biases follow those of `done`.
template <int NEXT, class Done, class Next>
DEVICE void run_layer(const Done& done, Next& next, Stream& stream) {
  constexpr int STEPS = steps_of(NEXT);
  Words<4> inputs[STEPS][ROW_TILES];
  UNROLL
  for (int step = 0; step < STEPS; ++step) done.give(inputs[step], step);
  next.units = done.units + 3 * 32 * Done::TILES;
  next.start();
  add_chunks<NEXT>(next, inputs, stream);
}

// Whether a layer can run the code of the one before it, on what that code gave.
constexpr bool repeats(int index) {
  if (index < 1 || index >= DEPTH) return false;
  const Layer own = layer_at(index), last = layer_at(index - 1);
  return own.units == last.units && own.activation == last.activation &&
         (own.after.gamma < 0) == (last.after.gamma < 0);
}
constexpr int repeats_after(int layer) { return repeats(layer + 1) ? 1 + repeats_after(layer + 1) : 0; }

// Like layers share their code, which keeps it short to compile and to fetch.
template <int LAYER, class Done>
DEVICE void finish_from(Done& done, Stream& stream, value* y, int64 rows_left) {
  if constexpr (constexpr int REPEATS = repeats_after(LAYER); REPEATS > 0) {
#pragma unroll 1
    for (int i = 0; i < REPEATS; ++i) run_layer<LAYER + 1>(done, done, stream);
    finish_from<LAYER + REPEATS>(done, stream, y, rows_left);
  } else if constexpr (LAYER + 1 < DEPTH) {
    Sums<LAYER + 1> next;
    run_layer<LAYER + 1>(done, next, stream);
    finish_from<LAYER + 1>(next, stream, y, rows_left);
  } else {
    constexpr int UNITS = layer_at(LAYER).units;
    UNROLL
    for (int i = 0; i < ROW_TILES * Done::TILES; ++i) {
      float out[4];
      done.activated(i % ROW_TILES, i / ROW_TILES, out);
      UNROLL
      for (int j = 0; j < 4; ++j) {
        const int row = threadIdx.x % 32 / 4 * Rows::PER_LANE + i % ROW_TILES * 2 + j / 2;
        const int unit = i / ROW_TILES * 8 + threadIdx.x % 4 * 2 + j % 2;
        if (row < rows_left && unit < UNITS) y[row * UNITS + unit] = narrow(out[j]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    mlp_forward(int64 rows, value* y, const value* x, const char* packed) {
  constexpr int UNITS = layer_at(DEPTH - 1).units;
  const int64 first_row = ((int64)blockIdx.x * WORKERS + threadIdx.x / 32) * WARP_ROWS;
  Stream stream(packed, x, first_row, rows);
  if (!is_worker()) {
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk) stream.take(), stream.fill<true>();
    return;
  }
  // The first biases are wanted before they have come to shared memory.
  Sums<0> sums{packed + threadIdx.x % 4 * 8};
  sums.start();
  sums.units = shared_memory() + threadIdx.x % 4 * 8;
#pragma unroll 1
  for (int chunk = 0; chunk < INPUT_CHUNKS - 1; ++chunk) add_input_chunk<false>(sums, stream, chunk);
  add_input_chunk<true>(sums, stream, INPUT_CHUNKS - 1);
  finish_from<0>(sums, stream, y + first_row * UNITS, rows - first_row);
}
