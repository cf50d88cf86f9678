// The chunks of weights, and of the input, on their way through a ring of stages in shared memory.

constexpr int WARP_ROWS = 16 * ROW_TILES, PITCH = layer_at(0).inputs * sizeof(value);
constexpr int INPUT_AT = INPUT_STEPS * step_bytes(0), INPUT_CHUNKS = chunks_of(0);
static_assert(INPUT_AT + WORKERS * WARP_ROWS * ROW_BYTES <= STAGE_BYTES, "op.py and stream.cuh disagree");

DEVICE bool is_worker() { return 32 * WORKERS == THREADS || threadIdx.x < 32 * WORKERS; }

// Rows may start anywhere, so each is copied from the 16-byte boundary before it. A lane's rows are neighbours, which
// makes the shift the same for the eight rows that a warp reads at once, and so keeps them in different banks.
struct Rows {
  static constexpr int PER_LANE = 2 * ROW_TILES, PIECES = PITCH % 16 ? 9 : 8;
  static DEVICE unsigned place(unsigned row) { return (row % PER_LANE * 8 + row / PER_LANE) * ROW_BYTES; }
  static DEVICE unsigned shift(unsigned row) { return row * PITCH % 16; }
};

class Stream {
  const char *const packed, *const input;
  const int input_bytes;
  char* const ring = shared_memory() + UNITS_BYTES;
  unsigned filling = 0, using_ = 0;

  static DEVICE void copy(char* to, const char* from, int bytes, int most) {
    UNROLL
    for (int done = 0; done < most; done += 16 * THREADS)
      if (const int at = done + 16 * threadIdx.x; at < bytes) start_wide_copy(to + at, from + at, 16);
  }

  DEVICE void copy_input(char* stage, int chunk) const {
    char* const own = stage + INPUT_AT + threadIdx.x / 32 * WARP_ROWS * ROW_BYTES;
    UNROLL
    for (int first = 0; first < WARP_ROWS * Rows::PIECES; first += 32) {
      const unsigned i = first + threadIdx.x % 32, row = i / Rows::PIECES, piece = i % Rows::PIECES * 16;
      const int at = int(row * PITCH - Rows::shift(row) + piece) + 128 * chunk;
      if (first + 32 <= WARP_ROWS * Rows::PIECES || row < WARP_ROWS)
        start_wide_copy(own + Rows::place(row) + piece, input + at, min(max(input_bytes - at, 0), 16));
    }
  }

  // `chunk` counts from this layer's first, and may lie in a later layer or past the last.
  template <int LAYER>
  DEVICE void start(char* stage, int chunk) const {
    if constexpr (LAYER < DEPTH) {
      constexpr int CHUNKS = chunks_of(LAYER), AT = fragments_at(LAYER), ALL = steps_of(LAYER) * step_bytes(LAYER);
      constexpr int BYTES = smaller(chunk_steps(LAYER) * step_bytes(LAYER), ALL);
      if (chunk >= CHUNKS) return start<LAYER + 1>(stage, chunk - CHUNKS);
      if (LAYER == 0 && is_worker()) copy_input(stage, chunk);
      copy(stage, packed + AT + chunk * BYTES, min(ALL - chunk * BYTES, BYTES), BYTES);
    }
  }

  template <int LAYER>
  DEVICE void fill(int chunk) {
    start<LAYER>(ring + filling * STAGE_BYTES, chunk);
    end_copy_group();
    filling = filling == STAGES - 1 ? 0 : filling + 1;
  }

 public:
  // Rows past the end of the batch are zeros.
  DEVICE Stream(const char* packed, const value* x, int64 first_row, int64 rows)
      : packed(packed),
        input((const char*)x + first_row * PITCH),
        input_bytes(int(min(max(rows - first_row, int64(0)), int64(WARP_ROWS))) * PITCH) {
    copy(shared_memory(), packed, UNITS_BYTES, UNITS_BYTES);
    UNROLL
    for (int chunk = 0; chunk < STAGES - 1; ++chunk) fill<0>(chunk);
  }

  // The barrier says both that this chunk has come, and that every warp has done with the one before.
  template <int LAYER>
  DEVICE const char* take(int chunk) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fill<LAYER>(chunk + STAGES - 1);
    const char* const stage = ring + using_ * STAGE_BYTES;
    using_ = using_ == STAGES - 1 ? 0 : using_ + 1;
    return stage;
  }
};
