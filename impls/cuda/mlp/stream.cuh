// The chunks of weights, and of the input, on their way through a ring of stages in shared memory.

// A chunk of the first layer shares its stage with those steps of the input: 128 bytes of each row, and 16 to spare.
constexpr int INPUT_STEPS = 4, ROW_BYTES = 144;
constexpr int chunk_steps(int layer) { return layer ? STAGE_BYTES / step_bytes(layer) : INPUT_STEPS; }
constexpr int chunks_of(int layer) { return divide_up(steps_of(layer), chunk_steps(layer)); }

constexpr int WARP_ROWS = 16 * ROW_TILES, PITCH = layer_at(0).inputs * sizeof(value);
constexpr int INPUT_AT = INPUT_STEPS * step_bytes(0), INPUT_CHUNKS = chunks_of(0);
static_assert(INPUT_AT + WORKERS * WARP_ROWS * ROW_BYTES <= STAGE_BYTES &&
                  UNITS_BYTES + STAGES * STAGE_BYTES == SHARED_BYTES,
              "launch.py and stream.cuh disagree");

constexpr int chunks_before(int layer) { return layer ? chunks_before(layer - 1) + chunks_of(layer - 1) : 0; }
constexpr int CHUNKS = chunks_before(DEPTH), INPUT_FRAGMENTS_END = fragments_at(1);

struct ChunkSizes {
  int bytes[CHUNKS - INPUT_CHUNKS];
};
constexpr ChunkSizes later_chunks() {
  ChunkSizes sizes = {};
  for (int layer = 1, chunk = 0; layer < DEPTH; ++layer)
    for (int left = steps_of(layer); left > 0; left -= chunk_steps(layer))
      sizes.bytes[chunk++] = smaller(left, chunk_steps(layer)) * step_bytes(layer);
  return sizes;
}
__constant__ const ChunkSizes LATER_CHUNKS = later_chunks();

DEVICE bool is_worker() { return 32 * WORKERS == THREADS || threadIdx.x < 32 * WORKERS; }

// Rows may start anywhere, so each is copied from the 16-byte boundary before it. A lane's rows are neighbours, which
// makes the shift the same for the eight rows that a warp reads at once, and so keeps them in different banks.
struct Rows {
  static constexpr int PER_LANE = 2 * ROW_TILES;
  static DEVICE unsigned place(unsigned row) { return (row % PER_LANE * 8 + row / PER_LANE) * ROW_BYTES; }
  static DEVICE unsigned shift(unsigned row) { return row * PITCH % 16; }
};

class Stream {
  static constexpr int REACH = WARP_ROWS * PITCH + 2 * ROW_BYTES;
  const char *const packed, *const input;
  const int input_bytes;
  char* const ring = shared_memory() + UNITS_BYTES;
  unsigned asked = 0;
  int next_byte = UNITS_BYTES;

  static DEVICE void copy(char* to, const char* from, int bytes) {
#pragma unroll 1
    for (int at = 16 * threadIdx.x; at < bytes; at += 16 * THREADS) start_wide_copy(to + at, from + at, 16);
  }

  // Eight lanes take a row's 128 bytes. Eight rows on, the shift is the same, so the addresses differ by constants.
  template <bool NEAR_END>
  DEVICE void copy_input(char* stage, int chunk) const {
    char* const own = stage + INPUT_AT + threadIdx.x / 32 * WARP_ROWS * ROW_BYTES;
    const unsigned lane = threadIdx.x % 32;
    const auto copy_piece = [&](unsigned row, unsigned piece, unsigned eights) {
      const int at = int(row * PITCH - Rows::shift(row) + piece) + 128 * chunk, further = 8 * eights * PITCH;
      start_wide_copy(own + Rows::place(row) + piece + 8 * eights / Rows::PER_LANE * ROW_BYTES, input + at + further,
                      NEAR_END ? min(max(input_bytes - at - further, 0), 16) : 16);
    };
    UNROLL
    for (int i = 0; i < WARP_ROWS / 4; ++i) copy_piece(lane / 8 + i % 2 * 4, lane % 8 * 16, i / 2);
    if (PITCH % 16 && lane < WARP_ROWS) copy_piece(lane, 128, 0);
  }

 public:
  // Rows past the end of the batch are zeros.
  DEVICE Stream(const char* packed, const value* x, int64 first_row, int64 rows)
      : packed(packed),
        input((const char*)x + first_row * PITCH),
        input_bytes(int(min(max(rows - first_row, int64(0)) * PITCH, int64(REACH)))) {
    copy(shared_memory(), packed, UNITS_BYTES);
#pragma unroll 1
    while (asked < STAGES - 1) fill<true>();
  }

  // The barrier says both that this chunk has come, and that every warp has done with the one before. So a `fill` of
  // that one's stage comes after each `take`.
  DEVICE const char* take() const {
    await_copies<STAGES - 2>();
    show_to_products();
    meet();
    return ring + (asked + 1) % STAGES * STAGE_BYTES;
  }

  // MAY_BE_INPUT is false once every chunk of the first layer has been asked for.
  template <bool MAY_BE_INPUT>
  DEVICE void fill() {
    char* const stage = ring + asked % STAGES * STAGE_BYTES;
    if (MAY_BE_INPUT && asked < INPUT_CHUNKS) {
      if (is_worker()) input_bytes < REACH ? copy_input<true>(stage, asked) : copy_input<false>(stage, asked);
      const int bytes = min(INPUT_FRAGMENTS_END - next_byte, INPUT_AT);
      UNROLL
      for (int done = 0; done < INPUT_AT; done += 16 * THREADS)
        if (const int at = done + 16 * threadIdx.x; at < bytes)
          start_wide_copy(stage + at, packed + next_byte + at, 16);
      next_byte += bytes;
    } else if (asked < CHUNKS) {
      const int bytes = LATER_CHUNKS.bytes[asked - INPUT_CHUNKS];
      copy(stage, packed + next_byte, bytes);
      next_byte += bytes;
    }
    end_copy_group();
    ++asked;
  }
};
