// Wrappers for the PTX instructions that our kernels need beyond plain C++: mma, shared memory, asynchronous copies,
// fences, barriers and clusters. Shared memory is addressed by 32-bit offsets. The CPU emulator of the tests replaces
// this file with its own ptx.hpp, so a new wrapper needs a twin there.
//
// Accesses take their condition as an argument. Given an `if`, the compiler branches, which is slow, and it has been
// seen to copy a following mma into both arms, where only part of the warp would run it.
#define DEVICE __device__ __forceinline__
#define WHEN "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p "

DEVICE unsigned shared_start() {
  extern __shared__ __align__(128) char memory[];
  return __cvta_generic_to_shared(memory);
}

// Keeps x in a register. The shuffle hides its origin from the compiler, which would otherwise recompute it every step.
DEVICE unsigned in_register(unsigned x) { return __shfl_sync(~0u, x, threadIdx.x % 32); }

template <class T>
DEVICE T* in_register(T* global) {
  const unsigned long long address = (unsigned long long)global;
  return (T*)((unsigned long long)in_register(unsigned(address >> 32)) << 32 | in_register(unsigned(address)));
}

// A scheduling barrier: makes the compiler compute x by here, and not after the wait that follows.
DEVICE void settle(float& x) { asm volatile("" : "+f"(x)); }

// min() in one instruction. For some limits the compiler would compare and select, which takes longer.
DEVICE unsigned at_most(unsigned x, unsigned limit) {
  asm("min.u32 %0, %0, %1;" : "+r"(x) : "r"(limit));
  return x;
}

DEVICE float approximate_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within two units in the last place.
DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within one unit in the last place.
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float round_to_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

// c (16 x 8) += a (16 x 32 bytes) * b (32 bytes x 8), across the warp.
DEVICE void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
#if DTYPE == FP16
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
#elif DTYPE == BF16
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
#else
#define MMA "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
#endif
  asm(MMA " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

template <int WORDS>
struct alignas(4 * WORDS) Words {
  unsigned word[WORDS];
};

#define FOUR(kind, v) kind(v.word[0]), kind(v.word[1]), kind(v.word[2]), kind(v.word[3])
#define TWO(kind, v) kind(v.word[0]), kind(v.word[1])

template <int WORDS>
DEVICE Words<WORDS> load_shared(unsigned from) {
  Words<WORDS> v;
  if constexpr (WORDS == 4) asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];" : FOUR("=r", v) : "r"(from));
  else if constexpr (WORDS == 2) asm volatile("ld.shared.v2.b32 {%0,%1}, [%2];" : TWO("=r", v) : "r"(from));
  else asm volatile("ld.shared.b32 %0, [%1];" : "=r"(v.word[0]) : "r"(from));
  return v;
}

// Zeros where it is not wanted. A quarter of the warp that loads nothing costs nothing.
DEVICE Words<4> load_shared_if(bool wanted, unsigned from) {
  Words<4> v = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.shared.v4.b32 {%0,%1,%2,%3}, [%5]; }"
               : FOUR("+r", v)
               : "r"((int)wanted), "r"(from));
  return v;
}

template <int WORDS>
DEVICE void store_shared(bool wanted, unsigned to, Words<WORDS> v) {
  if constexpr (WORDS == 4)
    asm volatile(WHEN "st.shared.v4.b32 [%1], {%2,%3,%4,%5}; }" ::"r"((int)wanted), "r"(to), FOUR("r", v));
  else if constexpr (WORDS == 2)
    asm volatile(WHEN "st.shared.v2.b32 [%1], {%2,%3}; }" ::"r"((int)wanted), "r"(to), TWO("r", v));
  else asm volatile(WHEN "st.shared.b32 [%1], %2; }" ::"r"((int)wanted), "r"(to), "r"(v.word[0]));
}

DEVICE unsigned short load_shared_half(unsigned from) {
  unsigned short x;
  asm volatile("ld.shared.b16 %0, [%1];" : "=h"(x) : "r"(from));
  return x;
}

DEVICE void store_shared_half(bool wanted, unsigned to, unsigned short x) {
  asm volatile(WHEN "st.shared.b16 [%1], %2; }" ::"r"((int)wanted), "r"(to), "h"(x));
}

// Copies a word from global to shared memory in the background. Copies end in groups, in order.
DEVICE void start_copy(bool wanted, unsigned to, const void* from) {
  asm volatile(WHEN "cp.async.ca.shared.global [%1], [%2], 4; }" ::"r"((int)wanted), "r"(to), "l"(from));
}

DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;"); }

template <int PENDING>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING));
}

// Relaxed accesses meet in L2, where every block sees them.
DEVICE void load_relaxed(bool wanted, Words<4>& v, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p ld.relaxed.gpu.global.v4.b32 {%0,%1,%2,%3}, [%5]; }"
               : FOUR("+r", v)
               : "r"((int)wanted), "l"(from));
}

template <int WORDS>
DEVICE void store_relaxed(bool wanted, void* to, Words<WORDS> v) {
#define STORE WHEN "st.relaxed.gpu.global"
  if constexpr (WORDS == 4)
    asm volatile(STORE ".v4.b32 [%1], {%2,%3,%4,%5}; }" ::"r"((int)wanted), "l"(to), FOUR("r", v));
  else if constexpr (WORDS == 2)
    asm volatile(STORE ".v2.b32 [%1], {%2,%3}; }" ::"r"((int)wanted), "l"(to), TWO("r", v));
  else asm volatile(STORE ".b32 [%1], %2; }" ::"r"((int)wanted), "l"(to), "r"(v.word[0]));
}

DEVICE unsigned cycle_count() { return clock(); }

DEVICE void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// The acquire half of that fence, which needs sm_90 and CUDA 12.8. It only invalidates L1, and waits for no store.
DEVICE void acquire_device(bool wanted) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile(WHEN "fence.acquire.gpu; }" ::"r"((int)wanted) : "memory");
#endif
}

// One of the block's 16 barriers. Those who signal go on, and those who await stop until `threads` have done either.
DEVICE void signal_block(unsigned id, unsigned threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void await_block(unsigned id, unsigned threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// An mbarrier whose phase ends when that many threads have arrived. compute-sanitizer follows these, but not the above.
DEVICE void init_arrival_barrier(unsigned barrier, unsigned threads) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void arrive_at(unsigned barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

DEVICE void await_barrier(unsigned barrier, unsigned parity) {
#if __CUDA_ARCH__ >= 900
#define TRY "mbarrier.try_wait"
#else
#define TRY "mbarrier.test_wait"
#endif
  asm volatile("{ .reg .pred done; again: " TRY ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

// The rest needs sm_90.

template <int REGISTERS>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in another block of the cluster.
DEVICE unsigned in_block(unsigned address, unsigned rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// An mbarrier whose phase ends when `expect_bytes` has been called once and that many bytes have been sent to it.
DEVICE void init_byte_barrier(unsigned barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
}

DEVICE void expect_bytes(bool wanted, unsigned barrier, unsigned bytes) {
  asm volatile(WHEN "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], %2; }" ::"r"((int)wanted), "r"(barrier),
               "r"(bytes));
}

// Store to another block's shared memory, and count the bytes on its barrier.
template <int WORDS>
DEVICE void send(unsigned to, Words<WORDS> v, unsigned barrier) {
#define SEND "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
  if constexpr (WORDS == 4)
    asm volatile(SEND ".v4.b32 [%0], {%2,%3,%4,%5}, [%1];" ::"r"(to), "r"(barrier), FOUR("r", v));
  else if constexpr (WORDS == 2) asm volatile(SEND ".v2.b32 [%0], {%2,%3}, [%1];" ::"r"(to), "r"(barrier), TWO("r", v));
  else asm volatile(SEND ".b32 [%0], %2, [%1];" ::"r"(to), "r"(barrier), "r"(v.word[0]));
}
