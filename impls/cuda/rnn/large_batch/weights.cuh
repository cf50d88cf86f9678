// Copies a block's slice of the weights into shared memory, in the order of cells_of_lane.cuh.
//
// wgmma's second operand lies as [piece][tile][half][lane] words. Lane 4n + q has column n of the tile, and the word
// that it has meets the first or the second word of quarter q's piece.

constexpr int WARPS = THREADS / 32;

// Each warp takes its share of ITEMS, and has many loads under way before it stores the first.
template <int ITEMS, int AT_ONCE, class Load, class Store>
DEVICE void share_out(Load load, Store store) {
  NO_UNROLL
  for (unsigned first = threadIdx.x / 32 * AT_ONCE; first < ITEMS; first += WARPS * AT_ONCE) {
    decltype(load(0)) loaded[AT_ONCE];
    UNROLL
    for (int i = 0; i < AT_ONCE; ++i) loaded[i] = load(min(first + i, ITEMS - 1u));
    UNROLL
    for (int i = 0; i < AT_ONCE; ++i) store(min(first + i, ITEMS - 1u), loaded[i]);
  }
}

#if !BACKWARD

// The columns are the block's units, gate by gate. The input's weights come first, then the state's, then the biases.
constexpr int TILES = GATES * UNIT_TILES, INPUT_PIECES = 2 * divide_up(INPUTS, 16 * PER_WORD);
constexpr int RECURRENT_AT = INPUT_PIECES * TILES * TILE_BYTES,
              BIASES_AT = RECURRENT_AT + RECEIVED * TILES * TILE_BYTES;
static_assert(BIASES_AT + 4 * BIAS_GATES * UNITS == SHARED_BYTES, "tiling.py and weights.cuh disagree");
static_assert(INPUTS % (4 * PER_WORD) == 0, "the input is read 16 bytes at a time");

// `matrix` is (G * H, WIDTH), and a lane's operands come from runs of WORDS words along a row of that width.
template <int WIDTH, int COUNT, int WORDS>
DEVICE void load_matrix(const value* matrix, unsigned to) {
  constexpr unsigned ALONG = 2 * COUNT / WORDS;
  const unsigned lane = threadIdx.x % 32;
  share_out<TILES * ALONG, 16>(
      [&](unsigned item) {
        const unsigned tile = item / ALONG, column = (item % ALONG * 4 + lane % 4) * WORDS * PER_WORD;
        const unsigned unit = blockIdx.x * UNITS + unit_of(tile % UNIT_TILES * 2 + lane / 4 % 2, lane / 8);
        const value* from = matrix + ((tile / UNIT_TILES * HIDDEN + unit) * WIDTH + column);
        return load_global<WORDS, false>(unit < HIDDEN && column < WIDTH, from);
      },
      [&](unsigned item, Words<WORDS> run) {
        const unsigned first = to + (item % ALONG * (WORDS / 2) * TILES + item / ALONG) * TILE_BYTES + 4 * lane;
        UNROLL
        for (int i = 0; i < WORDS; ++i)
          store_shared<1>(true, first + i / 2 * TILES * TILE_BYTES + i % 2 * 128, {as_operand(run.word[i])});
      });
}

// As [gate][quarter][own unit] floats. A GRU's candidate gate keeps its two biases apart.
DEVICE void load_biases(const Arguments& in, unsigned direction) {
  for (unsigned i = threadIdx.x; i < BIAS_GATES * UNITS; i += THREADS) {
    const unsigned gate = i / UNITS, unit = blockIdx.x * UNITS + unit_of(i % OWN, i % UNITS / OWN);
    const unsigned at = (direction * GATES + min(gate, GATES - 1u)) * HIDDEN + unit;
    float bias = 0;
    if (unit < HIDDEN && in.input_bias && gate < GATES) bias = widen(in.input_bias[at]);
    if (unit < HIDDEN && in.recurrent_bias && !(CELL == GRU && gate == 2)) bias += widen(in.recurrent_bias[at]);
    store_shared<1>(true, shared_start() + BIASES_AT + 4 * i, {__float_as_uint(bias)});
  }
}

DEVICE void load_weights(const Arguments& in, unsigned direction, const value* input_weights) {
  load_biases(in, direction);
  if constexpr (INPUTS > 0)
    load_matrix<INPUTS, INPUT_PIECES, 4>(input_weights + direction * (GATES * HIDDEN * INPUTS), shared_start());
  load_matrix<HIDDEN, RECEIVED, RUN_WORDS>(in.recurrent_weights + direction * (GATES * HIDDEN * HIDDEN),
                                           shared_start() + RECURRENT_AT);
}

#else

// The same slice, transposed: the pieces are the block's units, gate by gate, and the columns are all the units.
constexpr int TILES = SLICES * UNIT_TILES, OPERANDS = GATES * PIECES;
static_assert(OPERANDS * TILES * TILE_BYTES == SHARED_BYTES, "tiling.py and weights.cuh disagree");

DEVICE void load_weights(const Arguments& in, unsigned direction, const value*) {
  constexpr unsigned ALONG = SLICES * RUNS;
  struct Rows {
    Run of[PER_WORD];
  };
  const unsigned quarter = threadIdx.x % 4, owner = threadIdx.x / 4 % 4, half = threadIdx.x / 16 % 2;
  const value* const matrix = in.recurrent_weights + direction * (GATES * HIDDEN * HIDDEN);
  share_out<OPERANDS * ALONG, 16 / PER_WORD>(
      [&](unsigned item) {
        const unsigned piece = item / ALONG, column = unit_of(item % ALONG * RUN, owner);
        const unsigned unit = blockIdx.x * UNITS + unit_of((piece % PIECES * 2 + half) * PER_WORD, quarter);
        const value* from = matrix + ((piece / PIECES * HIDDEN + unit) * HIDDEN + column);
        Rows rows;
        UNROLL
        for (int i = 0; i < PER_WORD; ++i)
          rows.of[i] = load_global<RUN_WORDS, false>(unit < HIDDEN && column < HIDDEN, from + i * HIDDEN);
        return rows;
      },
      [&](unsigned item, const Rows& rows) {
        const unsigned tile = item / ALONG * TILES + item % ALONG * (RUN / 2);
        const unsigned first = shared_start() + tile * TILE_BYTES + half * 128 + owner * 32 + quarter * 4;
        UNROLL
        for (int i = 0; i < RUN; ++i) {
          const unsigned low = rows.of[0].word[i / PER_WORD], high = rows.of[PER_WORD - 1].word[i / PER_WORD];
          const unsigned pair = i % 2 ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16;
          store_shared<1>(true, first + i / 2 * TILE_BYTES + i % 2 * 16, {PER_WORD == 2 ? pair : as_operand(low)});
        }
      });
}

#endif
