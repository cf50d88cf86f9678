// The tiled version's product: each thread keeps a PATCH x PATCH patch of sums, and multiplies without matrix units.

// A thread's rows of one operand. They are chosen so that its 16-byte reads, and its neighbours', meet in no bank.
template <class Tile, int ROWS>
struct Strip {
  static constexpr int THREADS_ALONG = ROWS / PATCH, DEPTH = sizeof(value) == 8 ? 2 : 4;
  const unsigned thread;
  wide values[PATCH][DEPTH];

  DEVICE unsigned row(int i) const {
    return Tile::ALONG_K ? i * THREADS_ALONG + thread : (i / DEPTH * THREADS_ALONG + thread) * DEPTH + i % DEPTH;
  }

  DEVICE void read(const value* tile, unsigned k) {
    UNROLL
    for (int i = 0; i < PATCH; ++i) {
      const int first = i / DEPTH * DEPTH, depth = i % DEPTH;
      const auto run = load<DEPTH>(Tile::ALONG_K ? Tile::at(tile, row(i), k) : Tile::at(tile, row(first), k + depth));
      UNROLL
      for (int j = 0; j < DEPTH; ++j) (Tile::ALONG_K ? values[i][j] : values[first + j][depth]) = widen(run.at[j]);
    }
  }
};

class Sums {
  static constexpr unsigned ACROSS = TILE_N / PATCH, DOWN = TILE_M / PATCH;
  static_assert(ACROSS * DOWN * WARPS_K == THREADS, "tiling.py and patches.cuh disagree");
  Strip<LeftTile, TILE_M> left{threadIdx.x / ACROSS % DOWN};
  Strip<RightTile, TILE_N> right{threadIdx.x % ACROSS};
  const unsigned part = threadIdx.x / (ACROSS * DOWN) % WARPS_K;
  wide sums[PATCH][PATCH] = {};

 public:
  DEVICE void add(const value* lefts, const value* rights) {
    constexpr int DEPTH = decltype(left)::DEPTH;
    UNROLL
    for (int k = 0; k < TILE_K; k += WARPS_K * DEPTH) {
      left.read(lefts, k + part * DEPTH), right.read(rights, k + part * DEPTH);
      UNROLL
      for (int depth = 0; depth < DEPTH; ++depth) {
        UNROLL
        for (int i = 0; i < PATCH * PATCH; ++i)
          sums[i / PATCH][i % PATCH] += left.values[i / PATCH][depth] * right.values[i % PATCH][depth];
      }
    }
  }

  DEVICE void store(wide* tile) const {
    UNROLL
    for (int i = 0; i < PATCH * PATCH; ++i)
      tile[(part * TILE_M + left.row(i / PATCH)) * SUMS_PITCH + right.row(i % PATCH)] = sums[i / PATCH][i % PATCH];
  }
};
