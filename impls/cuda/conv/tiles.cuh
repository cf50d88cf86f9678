// An operand's tile on its way from global memory, through registers, to shared memory.
//
// It lies there as it lay in global memory: along k, or along its rows. The padding spreads it over the banks.

template <class Source, int RUN, int ROWS>
class Tile {
 public:
  static constexpr bool ALONG_K = Source::ALONG_K;
  static constexpr unsigned PITCH = ALONG_K ? TILE_K + 16 / sizeof(value) : ROWS + 8;
  static constexpr unsigned BYTES = (ALONG_K ? ROWS : TILE_K) * PITCH * sizeof(value);

  static DEVICE const value* at(const value* tile, unsigned row, unsigned k) {
    return tile + (ALONG_K ? row * PITCH + k : k * PITCH + row);
  }

 private:
  static constexpr unsigned ACROSS = (ALONG_K ? TILE_K : ROWS) / RUN, RUNS = ROWS * TILE_K / RUN;
  static constexpr int LOADS = (RUNS + THREADS - 1) / THREADS;

  const Source source;
  const unsigned first_row;
  decltype(source.fetch(0, 0)) fetched[AHEAD][LOADS];

  // All sizes are powers of two, so a thread's loads differ by constants.
  static DEVICE unsigned line(int load) { return threadIdx.x / ACROSS + load * THREADS / ACROSS; }
  static DEVICE unsigned along(int load) { return (threadIdx.x % ACROSS + load * THREADS % ACROSS) * RUN; }
  static DEVICE bool has_loads() { return RUNS >= THREADS || threadIdx.x < RUNS; }

 public:
  DEVICE Tile(const Arguments& a, unsigned first_row) : source{a}, first_row(first_row) {}

  DEVICE void fetch(int slot, unsigned first_k) {
    if (!has_loads()) return;
    UNROLL
    for (int i = 0; i < LOADS; ++i)
      fetched[slot][i] =
          source.fetch(first_row + (ALONG_K ? line(i) : along(i)), first_k + (ALONG_K ? along(i) : line(i)));
  }

  DEVICE void store(int slot, value* tile) const {
    if (!has_loads()) return;
    UNROLL
    for (int i = 0; i < LOADS; ++i) {
      auto values = source.finish(fetched[slot][i]);
#if DTYPE == TF32 && VERSION != TILED
      UNROLL
      for (int j = 0; j < RUN; ++j) values.at[j] = __uint_as_float(tf32_bits(values.at[j]));
#endif
      *(Run<value, RUN>*)(tile + line(i) * PITCH + along(i)) = values;
    }
  }
};

using LeftTile = Tile<Left<LEFT_RUN>, LEFT_RUN, TILE_M>;
using RightTile = Tile<Right<RIGHT_RUN>, RIGHT_RUN, TILE_N>;

// Once the tiles are used up, the sums take their place.
constexpr unsigned STAGE_BYTES = LeftTile::BYTES + RightTile::BYTES, SUMS_PITCH = TILE_N + 8;
static_assert((SHARE > TILE_K ? 2 : 1) * STAGE_BYTES <= SHARED_BYTES &&
                  WARPS_K * TILE_M * SUMS_PITCH * sizeof(wide) <= SHARED_BYTES,
              "tiling.py and tiles.cuh disagree");
