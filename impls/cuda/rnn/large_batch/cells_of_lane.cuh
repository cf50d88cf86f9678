// Which cells a lane owns, and how it holds them. A cell is one hidden unit of one sequence.
//
// Lane 4g + q of a warp owns two neighbouring sequences, which are wgmma's rows g and g + 8, and a quarter of the
// slice's units. Permuting K does not change a dot product, and permuting N only renames the outputs. So a lane's units
// are chosen to lie in runs of up to 16 bytes, and the four lanes' runs side by side. weights.cuh orders the weights to
// match.

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

constexpr int THREADS = 128 * WARPGROUPS, PER_WORD = 4 / sizeof(value);
constexpr int OWN = UNITS / 4, UNIT_TILES = UNITS / 8, TILE_BYTES = 256;
constexpr int RUN_WORDS = OWN % (4 * PER_WORD) == 0 && HIDDEN % (4 * PER_WORD) == 0 ? 4 : 2;
constexpr int RUN = RUN_WORDS * PER_WORD, RUNS = OWN / RUN;
// A piece is a lane's first operand for one wgmma: two words of each of its sequences.
constexpr int RUN_PIECES = RUN_WORDS / 2, PIECES = RUNS * RUN_PIECES;
static_assert(OWN % RUN == 0 && HIDDEN % RUN == 0, "a run must be whole");

using Run = Words<RUN_WORDS>;

// The unit that is number `own` among those of a quarter's lanes.
DEVICE unsigned unit_of(unsigned own, unsigned quarter) { return (own / RUN * 4 + quarter) * RUN + own % RUN; }

DEVICE float value_in(const unsigned* words, int i) {
  if constexpr (PER_WORD == 1) return __uint_as_float(words[i]);
  else return widen(value(words[i / 2] >> i % 2 * 16));
}

// An OPERAND is for the tensor cores, which would truncate a float to tf32 where it should be rounded.
template <bool OPERAND = false>
DEVICE unsigned word_of(const float* values) {
  if constexpr (PER_WORD == 2) return narrow_pair(values[0], values[1]);
  else return OPERAND ? tf32_bits(values[0]) : __float_as_uint(values[0]);
}

DEVICE unsigned as_operand(unsigned word) { return PER_WORD == 2 ? word : tf32_bits(__uint_as_float(word)); }

template <bool OPERAND = false>
DEVICE Run run_of(const float (&values)[RUN]) {
  Run run;
  UNROLL
  for (int i = 0; i < RUN_WORDS; ++i) run.word[i] = word_of<OPERAND>(values + i * PER_WORD);
  return run;
}

template <int WORDS>
DEVICE Words<4> piece_of(const Words<WORDS>& first, const Words<WORDS>& second, int piece) {
  return {first.word[2 * piece], second.word[2 * piece], first.word[2 * piece + 1], second.word[2 * piece + 1]};
}

// wgmma's sums for TILES tiles of 8 columns. One instruction takes at most 16 of them.
template <int TILES>
struct Sums {
  static constexpr int PARTS = divide_up(TILES, 16), WIDTH = TILES / PARTS;
  static_assert(TILES % PARTS == 0, "the parts must be alike");
  float sums[PARTS][WIDTH][4];

  // A slice's columns, or a gate's, are one section.
  DEVICE float& at(int section, int row, int own) {
    const int tile = section * UNIT_TILES + own / 2;
    return sums[tile / WIDTH][tile % WIDTH][2 * row + own % 2];
  }

  DEVICE void settle_all() {
    UNROLL
    for (int i = 0; i < 4 * TILES; ++i) settle(sums[i / 4 / WIDTH][i / 4 % WIDTH][i % 4]);
  }

  // The weights of one piece lie `stride` tiles after those of the piece before.
  template <int COUNT>
  DEVICE void add(Words<4>* pieces, const char* weights, int stride) {
    const unsigned long long first = describe(weights);
    settle_all();
    UNROLL
    for (int i = 0; i < COUNT; ++i) settle(pieces[i]);
    begin_products();
    UNROLL
    for (int i = 0; i < COUNT; ++i) {
      UNROLL
      for (int part = 0; part < PARTS; ++part)
        start_product(sums[part], pieces[i], first + (i * stride + part * WIDTH) * (TILE_BYTES / 16));
    }
    commit_products();
    await_products();
    settle_all();
  }
};

// Where a lane's cells lie in the arrays of arguments.cuh. `row` is 0 or 1, for one of its two sequences.
class Place {
  const Arguments& in;
  int rows_left, lengths[2];
  unsigned first_unit;

 public:
  unsigned direction, batch_group, first_row;

  DEVICE Place(const Arguments& in, int rows) : in(in) {
    const unsigned group = unsigned(in.first_group) + blockIdx.y, within = threadIdx.x % 128 / 4 * 2;
    direction = group % DIRECTIONS, batch_group = group / DIRECTIONS;
    first_row = in_register((batch_group * WARPGROUPS + threadIdx.x / 128) * rows + within);
    rows_left = in_register(unsigned(min(rows - int(within), int(in.batch) - int(first_row))));
    first_unit = in_register(blockIdx.x * UNITS + unit_of(0, threadIdx.x % 4));
    UNROLL
    for (int row = 0; row < 2; ++row)
      lengths[row] = VARIABLE && has(row) ? __ldg(in.lengths + first_row + row) - start() : steps();
  }

  DEVICE int steps() const { return in.steps; }
  DEVICE int start() const { return TRAINING ? 0 : direction ? in.reverse_start : in.forward_start; }
  DEVICE int time(int step) const { return direction == BACKWARD ? step : steps() - 1 - step; }
  DEVICE bool has(int row) const { return row < rows_left; }
  DEVICE bool has(int row, int run) const {
    return has(row) && (SLICES * UNITS == HIDDEN || first_unit + 4 * RUN * run < HIDDEN);
  }
  DEVICE bool is_first(int t, int row) const { return t == (direction ? lengths[row] - 1 : 0); }

  // Padding counts as skipped. Past the last step there are no flags.
  DEVICE unsigned flags(int step, int row) const {
    if (FLAGGED && has(row) && step < steps()) return __ldg(in.step_flags + line(start() + time(step)) + row);
    return VARIABLE && time(step) >= lengths[row] ? FLAG_SKIP : 0;
  }

  // How many rows of a sequence's array lie before the lane's. The host keeps their count within 32 bits.
  DEVICE unsigned line(int t) const { return t * unsigned(in.batch) + first_row; }

  // In an array of (T, B, D, PARTS, H), and in one of (D, B, PARTS, H).
  template <int PARTS = 1, class T>
  DEVICE T* in_sequence(T* array, int t, int row, int run, int part = 0) const {
    const unsigned long long first = (unsigned long long)(line(t) * DIRECTIONS + direction) * (PARTS * HIDDEN);
    return array + (first + first_unit) + ((row * DIRECTIONS * PARTS + part) * HIDDEN + 4 * RUN * run);
  }
  template <int PARTS = 1, class T>
  DEVICE T* in_state(T* array, int row, int run, int part = 0) const {
    const unsigned long long first = (unsigned long long)line(direction) * (PARTS * HIDDEN);
    return array + (first + first_unit) + ((row * PARTS + part) * HIDDEN + 4 * RUN * run);
  }

  // Null stands for zeros.
  DEVICE void read_state(const value* state, float (&cells)[2][OWN]) const {
    UNROLL
    for (int i = 0; i < 2 * RUNS; ++i) {
      const int row = i / RUNS, run = i % RUNS;
      const Run found = load_global<RUN_WORDS>(state && has(row, run), in_state(state, row, run));
      UNROLL
      for (int j = 0; j < RUN; ++j) cells[row][run * RUN + j] = value_in(found.word, j);
    }
  }

  DEVICE void write_state(value* state, const float (&cells)[2][OWN]) const {
    UNROLL
    for (int i = 0; i < 2 * RUNS; ++i) {
      const int row = i / RUNS, run = i % RUNS;
      float values[RUN];
      UNROLL
      for (int j = 0; j < RUN; ++j) values[j] = cells[row][run * RUN + j];
      store_global(state && has(row, run), in_state(state, row, run), run_of(values));
    }
  }
};
