// What CUDA adds to C++, as far as our kernels use it.
#include "machine.hpp"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// One copy serves, as long as blocks run one at a time: not in a cluster or a cooperative launch.
#define __shared__ static thread_local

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
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

template <class T>
T __ldg(const T* from) {
  return *from;
}
template <class T>
void __stwb(T* to, T x) {
  *to = x;
}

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
inline unsigned __ballot_sync(unsigned, bool x) {
  auto& lanes = emulator::post({x});
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= (lanes[lane][0] & 1) << lane;
  return bits;
}
inline bool __any_sync(unsigned mask, bool x) { return __ballot_sync(mask, x); }
