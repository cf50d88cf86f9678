// Stands in for warpgroup_ptx.cuh. A product ends at once.
#pragma once

inline void show_to_products() {}
inline void begin_products() {}
inline void commit_products() {}
inline void await_products() {}

inline unsigned long long describe(const char* weights) {
  if ((weights - shared_memory()) % 16) fail("a product's weights were misaligned");
  return (weights - shared_memory()) / 16;
}

template <int TILES>
void start_product(float (&c)[TILES][4], Words<4>& a, unsigned long long descriptor) {
  for (int tile = 0; tile < TILES; ++tile) {
    const unsigned* b = located<unsigned>(16 * descriptor + 256 * tile + 4 * own_lane());
    mma(c[tile], a.word[0], a.word[1], a.word[2], a.word[3], b[0], b[32]);
  }
}
