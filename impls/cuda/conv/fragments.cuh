// The tensor-core version's product. Warps divide the tile WARPS_M x WARPS_N, and interleave along k in WARPS_K parts.

constexpr int STEP_K = 32 / sizeof(value);

// 16 rows by STEP_K, as mma's first operand or as two of its SECOND. Each wants its words in neighbouring registers.
template <class Tile, bool SECOND>
DEVICE Words<4> fragment(const value* tile, unsigned row, unsigned k) {
  const unsigned lane = threadIdx.x % 32;
  const auto row_of = [&](unsigned word) { return row + (SECOND ? word / 2 : word % 2) * 8; };
  const auto k_of = [&](unsigned word) { return k + (SECOND ? word % 2 : word / 2) * (STEP_K / 2); };
  if constexpr (Tile::ALONG_K) {
    return load_matrices<false>(Tile::at(tile, row_of(lane / 8) + lane % 8, k_of(lane / 8)));
  } else if constexpr (sizeof(value) == 2) {
    return load_matrices<true>(Tile::at(tile, row_of(lane / 8), k_of(lane / 8) + lane % 8));
  } else {
    Words<4> words;
    UNROLL
    for (int i = 0; i < 4; ++i)
      words.word[i] = *(const unsigned*)Tile::at(tile, row_of(i) + lane / 4, k_of(i) + lane % 4);
    return words;
  }
}

class Sums {
  static constexpr int DOWN = TILE_M / WARPS_M / 16, ACROSS = TILE_N / WARPS_N / 16;
  static_assert(32 * WARPS_M * WARPS_N * WARPS_K == THREADS, "tiling.py and fragments.cuh disagree");
  const unsigned first_m = threadIdx.x / 32 % WARPS_M * DOWN * 16;
  const unsigned first_n = threadIdx.x / (32 * WARPS_M) % WARPS_N * ACROSS * 16;
  const unsigned part = threadIdx.x / (32 * WARPS_M * WARPS_N) % WARPS_K;
  float sums[DOWN][2 * ACROSS][4] = {};

 public:
  DEVICE void add(const value* lefts, const value* rights) {
    UNROLL
    for (int turn = 0; turn < TILE_K; turn += WARPS_K * STEP_K) {
      const unsigned k = turn + part * STEP_K;
      Words<4> right[ACROSS];
      UNROLL
      for (int j = 0; j < ACROSS; ++j) right[j] = fragment<RightTile, true>(rights, first_n + 16 * j, k);
      UNROLL
      for (int i = 0; i < DOWN; ++i) {
        const Words<4> left = fragment<LeftTile, false>(lefts, first_m + 16 * i, k);
        UNROLL
        for (int j = 0; j < 2 * ACROSS; ++j)
          mma(sums[i][j], left.word[0], left.word[1], left.word[2], left.word[3], right[j / 2].word[j % 2 * 2],
              right[j / 2].word[j % 2 * 2 + 1]);
      }
    }
  }

  DEVICE void store(wide* tile) const {
    wide* const own =
        tile + (part * TILE_M + first_m + threadIdx.x % 32 / 4) * SUMS_PITCH + first_n + threadIdx.x % 4 * 2;
    UNROLL
    for (int i = 0; i < 2 * DOWN; ++i) {
      UNROLL
      for (int j = 0; j < 2 * ACROSS; ++j)
        *(Pack<wide, 2>*)(own + 8 * i * SUMS_PITCH +
                          8 * j) = {{sums[i / 2][j][i % 2 * 2], sums[i / 2][j][i % 2 * 2 + 1]}};
    }
  }
};
