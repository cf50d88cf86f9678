// Accesses of global memory beyond those in ptx.cuh, for kernels that stream through it.

// All 16 bytes are one access in the memory model, so a reader sees all of a store or none of it.
DEVICE Words<4> load_whole(const void* from) {
  Words<4> v;
  asm volatile("{ .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%4]; mov.b128 {%0,%1,%2,%3}, all; }"
               : FOUR("=r", v)
               : "l"(from));
  return v;
}

DEVICE void store_whole(bool wanted, void* to, Words<4> v) {
  asm volatile(
      "{ .reg .pred p; .reg .b128 all; setp.ne.b32 p, %0, 0; mov.b128 all, {%2,%3,%4,%5};"
      "@p st.relaxed.gpu.global.b128 [%1], all; }" ::"r"((int)wanted),
      "l"(to), FOUR("r", v));
}

// Zeros where it is not wanted. What is STREAMED is the first to leave L2, which keeps the exchange's buffer there.
template <int WORDS, bool STREAMED = true>
DEVICE Words<WORDS> load_global(bool wanted, const void* from) {
  Words<WORDS> v = {};
#define LOAD(how)                                                                                          \
  if constexpr (WORDS == 4)                                                                                \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.global" how ".v4.b32 {%0,%1,%2,%3}, [%5]; }" \
                 : FOUR("+r", v)                                                                           \
                 : "r"((int)wanted), "l"(from));                                                           \
  else                                                                                                     \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global" how ".v2.b32 {%0,%1}, [%3]; }"       \
                 : TWO("+r", v)                                                                            \
                 : "r"((int)wanted), "l"(from));
  if constexpr (STREAMED) {
    LOAD(".cs")
  } else {
    LOAD(".cg")
  }
  return v;
}

// In a word of its own. The compiler would pack two 16-bit values into one, and so wait for their loads.
DEVICE unsigned load_global_half(bool wanted, const void* from) {
  unsigned x = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.u16 %0, [%2]; }"
               : "+r"(x)
               : "r"((int)wanted), "l"(from));
  return x;
}

template <int WORDS>
DEVICE void store_global(bool wanted, void* to, Words<WORDS> v) {
  if constexpr (WORDS == 4)
    asm volatile(WHEN "st.global.cs.v4.b32 [%1], {%2,%3,%4,%5}; }" ::"r"((int)wanted), "l"(to), FOUR("r", v));
  else asm volatile(WHEN "st.global.cs.v2.b32 [%1], {%2,%3}; }" ::"r"((int)wanted), "l"(to), TWO("r", v));
}

DEVICE void prefetch(bool wanted, const void* from) {
  asm volatile(WHEN "prefetch.global.L2 [%1]; }" ::"r"((int)wanted), "l"(from));
}

// As for a float in ptx.cuh. wgmma's operands must be complete before `begin_products`.
DEVICE void settle(Words<4>& v) { asm volatile("" : FOUR("+r", v)); }
