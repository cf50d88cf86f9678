// The instructions that tiled products need beyond those in ptx.cuh. Here shared memory is addressed by pointers.

DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// As __syncthreads(), but warps may come to it at different places in the code.
DEVICE void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Four 8 x 16-byte matrices. Lane 8 i + r points at row r of matrix i, and lane 4 r + w gets word w of each one's row
// r.
template <bool TRANSPOSED>
DEVICE Words<4> load_matrices(const void* row) {
  Words<4> v;
  const unsigned from = __cvta_generic_to_shared(row);
#define LOAD_MATRICES(how) "ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0,%1,%2,%3}, [%4];"
  if constexpr (TRANSPOSED) asm volatile(LOAD_MATRICES(".trans") : FOUR("=r", v) : "r"(from) : "memory");
  else asm volatile(LOAD_MATRICES("") : FOUR("=r", v) : "r"(from) : "memory");
  return v;
}

// Fills 16 bytes of shared memory in the background: the first `bytes` from global memory, and the rest with zeros.
DEVICE void start_wide_copy(void* to, const void* from, unsigned bytes) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes)
               : "memory");
}

// Matrix units cut the last bits off, which would bias every product. On sm_90 rounding is one instruction.
DEVICE unsigned tf32_bits(float x) {
#if __CUDA_ARCH__ >= 900
  unsigned bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
#else
  return __float_as_uint(round_to_tf32(x));
#endif
}

// Two 16-bit values in a word.
DEVICE unsigned narrow_pair(float low, float high) {
  unsigned bits;
#if DTYPE == BF16
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#endif
  return bits;
}

// The larger of two 16-bit values, in each half of a word. NaN wins.
DEVICE unsigned larger_pair(unsigned a, unsigned b) {
#if DTYPE == BF16
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#else
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
#endif
  return a;
}

// Programmatic dependent launch, from sm_90 on. A kernel that is launched `early` may start once every block of the one
// before it has let it. It may then only prefetch, until it has awaited the end of that one.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_last_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
