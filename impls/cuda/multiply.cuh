// One step's product: by wgmma on Hopper, and otherwise by mma, which needs no waiting.
// Each of WORKERS warps has ROW_TILES tiles of 16 rows. `fragments` has FRAGMENT_BYTES for each eight columns.
#if WARPGROUPS
#include "warpgroup_ptx.cuh"

template <int TILES>
DEVICE void multiply(float (&sums)[ROW_TILES][TILES][4], Words<4> (&inputs)[ROW_TILES], const char* fragments) {
  static_assert(WORKERS % 4 == 0, "wgmma takes four warps");
  UNROLL
  for (int i = 0; i < ROW_TILES; ++i) start_product(sums[i], inputs[i], describe(fragments));
}

#else
DEVICE void show_to_products() {}
DEVICE void begin_products() {}
DEVICE void commit_products() {}
DEVICE void await_products() {}

template <int TILES>
DEVICE void multiply(float (&sums)[ROW_TILES][TILES][4], Words<4> (&inputs)[ROW_TILES], const char* fragments) {
  UNROLL
  for (int tile = 0; tile < TILES; ++tile) {
    const unsigned* const b = (const unsigned*)(fragments + tile * FRAGMENT_BYTES) + threadIdx.x % 32;
    UNROLL
    for (int i = 0; i < ROW_TILES; ++i) {
      const unsigned* const a = inputs[i].word;
      mma(sums[i][tile], a[0], a[1], a[2], a[3], b[0], b[32]);
    }
  }
}
#endif
