// What CUDA adds to C++.
#include "machine.hpp"

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// One copy serves, as long as blocks run one at a time: not in a cluster or a cooperative launch.
#define __shared__ static thread_local

#define VECTORS(name, T)                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(double, double)
VECTORS(int, int)
VECTORS(uint, unsigned)
#undef VECTORS

// As on a GPU, a NaN loses to a number.
template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) {
  return a < b || a != a ? b : a;
}
template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) {
  return b < a || a != a ? b : a;
}

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
#define __expf expf
#define __logf logf

template <class T>
T __ldg(const T* from) {
  return *from;
}
#define __ldcg __ldg
#define __ldcs __ldg
template <class T>
void __stwb(T* to, T x) {
  *to = x;
}
#define __stcg __stwb
#define __stcs __stwb
template <class T, class U>
T atomicAdd(T* to, U x) {
  return std::exchange(*to, *to + x);
}
template <class T, class U>
T atomicExch(T* to, U x) {
  return std::exchange(*to, x);
}
template <class T, class U>
T atomicMax(T* to, U x) {
  return std::exchange(*to, max(*to, x));
}
inline unsigned atomicInc(unsigned* to, unsigned limit) { return std::exchange(*to, *to >= limit ? 0 : *to + 1); }

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __trap() { emulator::fail("it trapped"); }
inline void __syncthreads() {
  emulator::Gate& gate = emulator::running->block->gates[0];
  emulator::pass(gate, gate.members);
}
inline void __syncwarp() { emulator::post({}); }

template <class T>
T __shfl_sync(unsigned mask, T x, int lane, int width = 32) {
  if (mask != ~0u) emulator::fail("the emulator shuffles only across whole warps");
  unsigned words[2] = {};
  memcpy(words, &x, sizeof x);
  lane = emulator::own_lane() / width * width + (lane & (width - 1));
  memcpy(&x, emulator::post({words[0], words[1]})[lane], sizeof x);
  return x;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T x, int reach, int width = 32) {
  return __shfl_sync(mask, x, emulator::own_lane() ^ reach, width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T x, int reach, int width = 32) {
  const int lane = emulator::own_lane() % width;
  return __shfl_sync(mask, x, lane + reach < width ? lane + reach : lane, width);
}
template <class T>
T __shfl_up_sync(unsigned mask, T x, int reach, int width = 32) {
  const int lane = emulator::own_lane() % width;
  return __shfl_sync(mask, x, lane >= reach ? lane - reach : lane, width);
}
inline unsigned __ballot_sync(unsigned, bool x) {
  auto& lanes = emulator::post({x});
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= (lanes[lane][0] & 1) << lane;
  return bits;
}
inline bool __any_sync(unsigned mask, bool x) { return __ballot_sync(mask, x); }
inline bool __all_sync(unsigned mask, bool x) { return !__ballot_sync(mask, !x); }
