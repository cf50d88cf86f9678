// Stands in for ptx.cuh.
#pragma once
#define DEVICE inline

inline void signal_block(unsigned id, unsigned threads) { __syncwarp(), arrive(running->block->gates[id], threads); }
inline void await_block(unsigned id, unsigned threads) { pass(running->block->gates[id], threads); }
inline void cluster_sync() { pass(cluster_peer(0)->cluster_gate, blockDim.x * current.cluster); }
inline void fence_device() { release(), acquire(); }
inline void acquire_device(bool wanted) {
  if (wanted) acquire();
}
inline unsigned cycle_count() {
  static unsigned cycles;
  return cycles += 100;
}
inline void settle(float&) {}
inline unsigned in_register(unsigned x) { return x; }
template <class T>
T* in_register(T* pointer) {
  return pointer;
}
template <int>
void take_registers() {}
template <int>
void give_registers() {}

inline unsigned at_most(unsigned x, unsigned limit) { return min(x, limit); }
inline float approximate_tanh(float x) { return tanhf(x); }
inline float power_of_two(float x) { return exp2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float round_to_tf32(float x) { return x != x ? x : __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu); }

// The fragments are laid out as the PTX manual has them for m16n8k16 and m16n8k8. TF32 ignores the last 13 bits.
inline void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  auto& lanes = post({a0, a1, a2, a3, b0, b1});
  const unsigned group = own_lane() / 4, quarter = own_lane() % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k) {
      const unsigned a = lanes[group * 4 + k % 4][i / 2 + k / 4 * 2];
      const unsigned b = lanes[(2 * quarter + i % 2) * 4 + k % 4][4 + k / 4];
      if (sizeof(value) == 2) c[i] += widen(a & 0xffff) * widen(b & 0xffff) + widen(a >> 16) * widen(b >> 16);
      else c[i] += __uint_as_float(a & ~0x1fffu) * __uint_as_float(b & ~0x1fffu);
    }
}

template <int WORDS>
struct alignas(4 * WORDS) Words {
  unsigned word[WORDS];
};

// An address in a cluster is the block's rank plus one in the top byte, over an offset.
inline unsigned shared_start() { return 0; }
inline unsigned in_block(unsigned address, unsigned rank) { return address | (rank + 1) << 24; }
template <class T>
T* located(unsigned address) {
  if (address % (1 << 24) + sizeof(T) > current.shared_bytes || address % sizeof(T) || address >> 24 > current.cluster)
    fail("an access to shared memory was misaligned or out of range");
  return (T*)((address >> 24 ? cluster_peer((address >> 24) - 1) : running->block)->memory + address % (1 << 24));
}
template <int WORDS>
Words<WORDS> load_shared(unsigned from) {
  return *located<Words<WORDS>>(from);
}
inline Words<4> load_shared_if(bool wanted, unsigned from) { return wanted ? load_shared<4>(from) : Words<4>{}; }
template <int WORDS>
void store_shared(bool wanted, unsigned to, Words<WORDS> v) {
  if (wanted) *located<Words<WORDS>>(to) = v;
}
inline unsigned short load_shared_half(unsigned from) { return *located<unsigned short>(from); }
inline void store_shared_half(bool wanted, unsigned to, unsigned short x) {
  if (wanted) *located<unsigned short>(to) = x;
}

// A copy lands at the last moment.
inline void start_copy(bool wanted, unsigned to, const void* from) {
  if (wanted) running->copies.back().push_back([to = located<unsigned>(to), from] { *to = *(const unsigned*)from; });
}
inline void end_copy_group() { running->copies.emplace_back(); }
template <int PENDING>
void await_copies() {
  for (auto& groups = running->copies; groups.size() > PENDING + 1; groups.erase(groups.begin()))
    for (auto& copy : groups.front()) copy();
}

struct Barrier {
  int bytes;
  short expected, phase;
  void count(int change) {
    if ((bytes += change) == 0 && expected) expected = 0, phase ^= 1;
  }
};
inline void init_byte_barrier(unsigned barrier) { *located<Barrier>(barrier) = {}; }
// This kind counts its threads in `bytes`.
inline void init_arrival_barrier(unsigned barrier, unsigned threads) { *located<Barrier>(barrier) = {0, short(threads), 0}; }
inline void arrive_at(unsigned address) {
  Barrier& barrier = *located<Barrier>(address);
  if (++barrier.bytes == barrier.expected) barrier.bytes = 0, barrier.phase ^= 1;
}
inline void expect_bytes(bool wanted, unsigned address, unsigned bytes) {
  if (!wanted) return;
  if (located<Barrier>(address)->expected++) __trap();
  located<Barrier>(address)->count(bytes);
}
inline void await_barrier(unsigned address, unsigned parity) {
  wait_until([barrier = located<Barrier>(address), parity] { return (unsigned)barrier->phase != parity; });
}
template <int WORDS>
void send(unsigned address, Words<WORDS> v, unsigned barrier) {
  in_flight.push_back([to = located<Words<WORDS>>(address), counted = located<Barrier>(barrier), v] {
    *to = v;
    counted->count(-(int)sizeof v);
  });
}

// A kernel that is built without the acquire fence assumes that loads are never stale, so there they are not.
inline void load_relaxed(bool wanted, Words<4>& v, const void* from) {
  if (wanted) v = *(const Words<4>*)from;
#if ACQUIRE_FENCE
  for (int i = 0; wanted && i < 4; ++i) v.word[i] = load_weakly((const unsigned*)from + i);
#endif
}
template <int WORDS>
void store_relaxed(bool wanted, void* to, Words<WORDS> v) {
  for (int i = 0; wanted && i < WORDS; ++i) store_weakly(&((Words<WORDS>*)to)->word[i], v.word[i]);
}
