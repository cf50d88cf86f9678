// Stands in for tiles_ptx.cuh.
#pragma once

inline char* shared_memory() { return running->block->memory; }

inline void meet() { __syncthreads(); }

inline const Words<4>& shared_piece(const void* pointer) {
  return *located<Words<4>>((const char*)pointer - shared_memory());
}

template <bool TRANSPOSED>
Words<4> load_matrices(const void* row) {
  const Words<4> own = shared_piece(row);
  auto& lanes = post({own.word[0], own.word[1], own.word[2], own.word[3]});
  const unsigned group = own_lane() / 4, quarter = own_lane() % 4;
  Words<4> words;
  for (int i = 0; i < 4; ++i) {
    const auto half = [&](unsigned row) { return lanes[8 * i + row][group / 2] >> group % 2 * 16 & 0xffff; };
    words.word[i] = TRANSPOSED ? half(2 * quarter) | half(2 * quarter + 1) << 16 : lanes[8 * i + group][quarter];
  }
  return words;
}

// The place is spoilt at once, since the copy may land at any time before it is awaited.
inline void start_wide_copy(void* to, const void* from, unsigned bytes) {
  if ((unsigned long)from % 16 || bytes > 16) fail("a copy from global memory was misaligned");
  memset((void*)&shared_piece(to), 0xff, 16);
  running->copies.back().push_back([=] { memcpy(memset(to, 0, 16), from, bytes); });
}

inline unsigned tf32_bits(float x) { return __float_as_uint(x != x ? x : round_to_tf32(x)); }
inline unsigned narrow_pair(float low, float high) { return unsigned(narrow(low)) | unsigned(narrow(high)) << 16; }
inline unsigned larger_pair(unsigned a, unsigned b) {
  const auto larger = [](unsigned short x, unsigned short y) -> unsigned {
    return widen(x) >= widen(y) || widen(x) != widen(x) ? x : y;
  };
  return larger(a, b) | larger(a >> 16, b >> 16) << 16;
}

// Kernels run one after another here.
inline void let_next_kernel_start() {}
inline void await_last_kernel() {}
#define __constant__
