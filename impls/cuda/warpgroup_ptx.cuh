// Hopper's wgmma: four warps multiply their 64 rows, in the background, by weights that it reads from shared memory.

// Comes between this thread's stores to shared memory, or its copies, and a product that reads them.
DEVICE void show_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// From `begin` until `await`, the products' registers must be left alone.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

#if DTYPE == TF32
#define TYPES "k8.f32.tf32.tf32"
#define AS_THEY_ARE ", 1, 1, 1;"
#else
#if DTYPE == FP16
#define TYPES "k16.f32.f16.f16"
#else
#define TYPES "k16.f32.bf16.bf16"
#endif
#define AS_THEY_ARE ", 1, 1, 1, 0;"
#endif

// The instruction names every register, so each width is written out.
#define NAMES_1 "%5,%6,%7,%8"
#define NAMES_2 NAMES_1 ",%9,%10,%11,%12"
#define NAMES_3 NAMES_2 ",%13,%14,%15,%16"
#define NAMES_4 NAMES_3 ",%17,%18,%19,%20"
#define NAMES_5 NAMES_4 ",%21,%22,%23,%24"
#define NAMES_6 NAMES_5 ",%25,%26,%27,%28"
#define NAMES_7 NAMES_6 ",%29,%30,%31,%32"
#define NAMES_8 NAMES_7 ",%33,%34,%35,%36"
#define NAMES_9 NAMES_8 ",%37,%38,%39,%40"
#define NAMES_10 NAMES_9 ",%41,%42,%43,%44"
#define NAMES_11 NAMES_10 ",%45,%46,%47,%48"
#define NAMES_12 NAMES_11 ",%49,%50,%51,%52"
#define NAMES_13 NAMES_12 ",%53,%54,%55,%56"
#define NAMES_14 NAMES_13 ",%57,%58,%59,%60"
#define NAMES_15 NAMES_14 ",%61,%62,%63,%64"
#define NAMES_16 NAMES_15 ",%65,%66,%67,%68"
#define TILE(t) "+f"(c[t][0]), "+f"(c[t][1]), "+f"(c[t][2]), "+f"(c[t][3])
#define SUMS_1 TILE(0)
#define SUMS_2 SUMS_1, TILE(1)
#define SUMS_3 SUMS_2, TILE(2)
#define SUMS_4 SUMS_3, TILE(3)
#define SUMS_5 SUMS_4, TILE(4)
#define SUMS_6 SUMS_5, TILE(5)
#define SUMS_7 SUMS_6, TILE(6)
#define SUMS_8 SUMS_7, TILE(7)
#define SUMS_9 SUMS_8, TILE(8)
#define SUMS_10 SUMS_9, TILE(9)
#define SUMS_11 SUMS_10, TILE(10)
#define SUMS_12 SUMS_11, TILE(11)
#define SUMS_13 SUMS_12, TILE(12)
#define SUMS_14 SUMS_13, TILE(13)
#define SUMS_15 SUMS_14, TILE(14)
#define SUMS_16 SUMS_15, TILE(15)
#define PRODUCT(tiles, units)                                                        \
  if constexpr (TILES == tiles)                                                      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #units TYPES " {" NAMES_##tiles \
                 "}, {%0,%1,%2,%3}, %4" AS_THEY_ARE                                  \
                 : FOUR("+r", a), "+l"(descriptor), SUMS_##tiles);

// `weights` has 256 bytes for each tile: mma's b0 for each lane, and then b1. Adding 1 to the result moves on 16 bytes.
DEVICE unsigned long long describe(const char* weights) {
  // In units of 16 bytes: the address, the step to the inputs' second half, and the step to the next eight units.
  return unsigned(__cvta_generic_to_shared(weights)) >> 4 | 8u << 16 | 16ull << 32;
}

// `a` and each tile of `c` are as for mma.
template <int TILES>
DEVICE void start_product(float (&c)[TILES][4], Words<4>& a, unsigned long long descriptor) {
  // clang-format off
  PRODUCT(1, 8) PRODUCT(2, 16) PRODUCT(3, 24) PRODUCT(4, 32)
  PRODUCT(5, 40) PRODUCT(6, 48) PRODUCT(7, 56) PRODUCT(8, 64)
  PRODUCT(9, 72) PRODUCT(10, 80) PRODUCT(11, 88) PRODUCT(12, 96)
  PRODUCT(13, 104) PRODUCT(14, 112) PRODUCT(15, 120) PRODUCT(16, 128)
  // clang-format on
}
