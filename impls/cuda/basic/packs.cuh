// Values move in packs of -DWIDTH, which is up to 16 bytes' worth and divides the length of a row.
#include "../../engine/types.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define EACH_PLACE(k) \
  UNROLL              \
  for (int k = 0; k < WIDTH; ++k)

constexpr int THREADS = 256;

template <class T>
struct alignas(WIDTH * sizeof(T)) PackOf {
  T at[WIDTH];
};

struct Pack : PackOf<value> {
  DEVICE wide operator[](int k) const { return widen(at[k]); }
};

// The pack whose kth value is f(k).
template <class F>
DEVICE Pack pack_of(F f) {
  Pack pack;
  EACH_PLACE(k) pack.at[k] = narrow(f(k));
  return pack;
}

// Whether x takes over as the maximum. A NaN beats any number, and of equals the earlier stays.
DEVICE bool beats(wide x, wide best) { return x > best || (x != x && best == best); }
