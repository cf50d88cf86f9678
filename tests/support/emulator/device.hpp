// A GPU on one CPU thread, enough to run the persistent kernels. It stands in for types.cuh and ptx.cuh.
//
// Each CUDA thread is a fiber that runs until it must wait. Warps are resumed in a random order, some far more often
// than others, and stores to other blocks arrive late and out of order, so that a missing barrier changes the results.
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define DEVICE inline
#define __launch_bounds__(...)
using std::max;
using std::min;

struct Index {
  unsigned x, y;
};
Index threadIdx, blockIdx, blockDim, gridDim;

struct Gate {
  unsigned waiting = 0, passes = 0;
};
struct Warp {
  Gate gate;
  unsigned posted[2][32][6], eagerness;
};
struct Block {
  Index index;
  Gate gates[16], cluster_gate;
  std::vector<Warp> warps;
  char* memory;
};
struct Fiber {
  ucontext_t context;
  Block* block;
  unsigned thread;
  bool done = false;
  std::function<bool()> ready;
  std::deque<std::vector<std::function<void()>>> copies{1};
};

ucontext_t scheduler;
Fiber* running;
unsigned cluster_size;
bool faulted;
std::vector<std::function<void()>> in_flight;
std::function<void()> kernel_body;

void wait_until(std::function<bool()> ready) {
  running->ready = std::move(ready);
  swapcontext(&running->context, &scheduler);
}
void arrive(Gate& gate, unsigned count) {
  if (++gate.waiting == count) gate.waiting = 0, ++gate.passes;
}
void pass(Gate& gate, unsigned count) {
  const unsigned before = gate.passes;
  arrive(gate, count);
  wait_until([&gate, before] { return gate.passes != before; });
}
void __trap() {
  faulted = true, wait_until([] { return false; });
}
Warp& own_warp() { return running->block->warps[threadIdx.x / 32]; }
Block* cluster_peer(unsigned rank) { return running->block - blockIdx.x % cluster_size + rank; }
void __syncthreads() { pass(running->block->gates[0], blockDim.x); }
void __syncwarp() { pass(own_warp().gate, 32); }
void signal_block(unsigned id, unsigned threads) { __syncwarp(), arrive(running->block->gates[id], threads); }
void await_block(unsigned id, unsigned threads) { pass(running->block->gates[id], threads); }
void cluster_sync() { pass(cluster_peer(0)->cluster_gate, blockDim.x * cluster_size); }
void fence_device() {}
unsigned cycle_count() {
  static unsigned cycles;
  return cycles += 100;
}
void settle(float&) {}
unsigned pinned(unsigned x) { return x; }
template <class T>
T* pinned(T* pointer) {
  return pointer;
}
template <class T>
void __stwb(T* to, T x) {
  *to = x;
}
int __ldg(const int* from) { return *from; }
template <int>
void take_registers() {}
template <int>
void give_registers() {}

// Every lane's words, once all have posted theirs.
auto& post(std::initializer_list<unsigned> words) {
  auto& board = own_warp().posted[own_warp().gate.passes % 2];
  std::copy(words.begin(), words.end(), board[threadIdx.x % 32]);
  __syncwarp();
  return board;
}

float __uint_as_float(unsigned x) {
  float y;
  return memcpy(&y, &x, 4), y;
}
unsigned __float_as_uint(float x) {
  unsigned y;
  return memcpy(&y, &x, 4), y;
}
unsigned __shfl_sync(unsigned, unsigned x, int lane) { return post({x})[lane][0]; }
bool __any_sync(unsigned, bool x) {
  auto& lanes = post({x});
  return std::any_of(lanes, lanes + 32, [](auto& lane) { return lane[0]; });
}
float __shfl_xor_sync(unsigned, float x, int reach) {
  return __uint_as_float(post({__float_as_uint(x)})[threadIdx.x % 32 ^ reach][0]);
}

#define FP32 1
#define TF32 2
#define FP16 3
#define BF16 4
#define EACH(i, count) for (int64 i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)
typedef long long int64;
typedef float wide;
#if DTYPE == FP16
typedef unsigned short value;
float widen(value x) {
  _Float16 y;
  return memcpy(&y, &x, 2), y;
}
value narrow(float x) {
  _Float16 y = x;
  value z;
  return memcpy(&z, &y, 2), z;
}
#else
typedef float value;
float widen(value x) { return x; }
value narrow(float x) { return x; }
#endif
float sigmoid(float x) { return 1 / (1 + expf(-x)); }
float relu(float x) { return x < 0 ? 0 : x; }
float approximate_tanh(float x) { return tanhf(x); }
float reciprocal(float x) { return 1 / x; }
float round_to_tf32(float x) { return __uint_as_float((__float_as_uint(x) + 0x1000) & ~0x1fffu); }

// The fragments are laid out as the PTX manual has them for m16n8k16 and m16n8k8.
void mma(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  auto& lanes = post({a0, a1, a2, a3, b0, b1});
  const unsigned group = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 8; ++k) {
      value a[4 / sizeof(value)], b[4 / sizeof(value)];
      memcpy(a, &lanes[group * 4 + k % 4][i / 2 + k / 4 * 2], 4);
      memcpy(b, &lanes[(2 * quarter + i % 2) * 4 + k % 4][4 + k / 4], 4);
      for (unsigned j = 0; j < 4 / sizeof(value); ++j) c[i] += widen(a[j]) * widen(b[j]);
    }
}

template <int WORDS>
struct alignas(4 * WORDS) Words {
  unsigned word[WORDS];
};

// An address in a cluster is the block's rank plus one in the top byte, over an offset.
unsigned shared_start() { return 0; }
unsigned in_block(unsigned address, unsigned rank) { return address | (rank + 1) << 24; }
template <class T>
T* located(unsigned address) {
  if (address % (1 << 24) + sizeof(T) > SHARED_BYTES || address % sizeof(T) || address >> 24 > cluster_size) __trap();
  return (T*)((address >> 24 ? cluster_peer((address >> 24) - 1) : running->block)->memory + address % (1 << 24));
}
template <int WORDS>
Words<WORDS> load_shared(unsigned from) {
  return *located<Words<WORDS>>(from);
}
Words<4> load_shared_if(bool wanted, unsigned from) { return wanted ? load_shared<4>(from) : Words<4>{}; }
template <int WORDS>
void store_shared(bool wanted, unsigned to, Words<WORDS> v) {
  if (wanted) *located<Words<WORDS>>(to) = v;
}
unsigned short load_shared_half(unsigned from) { return *located<unsigned short>(from); }
void store_shared_half(bool wanted, unsigned to, unsigned short x) {
  if (wanted) *located<unsigned short>(to) = x;
}

// A copy lands at the last moment.
void start_copy(bool wanted, unsigned to, const void* from) {
  if (wanted) running->copies.back().push_back([to = located<unsigned>(to), from] { *to = *(const unsigned*)from; });
}
void end_copy_group() { running->copies.emplace_back(); }
template <int PENDING>
void await_copies() {
  for (auto& groups = running->copies; groups.size() > PENDING + 1; groups.pop_front())
    for (auto& copy : groups.front()) copy();
}

struct Barrier {
  int bytes;
  short expected, phase;
  void count(int change) {
    if ((bytes += change) == 0 && expected) expected = 0, phase ^= 1;
  }
};
void init_barrier(unsigned barrier) { *located<Barrier>(barrier) = {}; }
void expect_bytes(bool wanted, unsigned address, unsigned bytes) {
  if (!wanted) return;
  if (located<Barrier>(address)->expected++) __trap();
  located<Barrier>(address)->count(bytes);
}
void await_barrier(unsigned address, unsigned parity) {
  wait_until([barrier = located<Barrier>(address), parity] { return (unsigned)barrier->phase != parity; });
}
template <int WORDS>
void send(unsigned address, Words<WORDS> v, unsigned barrier) {
  in_flight.push_back([to = located<Words<WORDS>>(address), counted = located<Barrier>(barrier), v] {
    *to = v;
    counted->count(-(int)sizeof v);
  });
}
void load_relaxed(bool wanted, Words<4>& v, const void* from) {
  if (wanted) v = *(const Words<4>*)from;
}
template <int WORDS>
void store_relaxed(bool wanted, void* to, Words<WORDS> v) {
  if (wanted) *(Words<WORDS>*)to = v;
}

// False if the kernel trapped, or made no progress.
bool launch(std::function<void()> body, Index grid, unsigned threads, unsigned cluster, unsigned shared_bytes) {
  constexpr size_t STACK = 64 << 10;
  std::mt19937 random(threads);
  kernel_body = body, gridDim = grid, blockDim = {threads, 1}, cluster_size = cluster, faulted = false;
  std::vector<Block> blocks(grid.x * grid.y);
  std::vector<Fiber> fibers(blocks.size() * threads);
  std::unique_ptr<char[]> stacks(new char[fibers.size() * STACK]);
  for (unsigned b = 0; b < blocks.size(); ++b) {
    blocks[b] = {{b % grid.x, b / grid.x},
                 {},
                 {},
                 std::vector<Warp>(threads / 32),
                 (char*)aligned_alloc(128, shared_bytes + 128)};
    memset(blocks[b].memory, 0xff, shared_bytes);
    for (Warp& warp : blocks[b].warps) warp.eagerness = random() % 3 ? 16 : 1;
  }
  for (unsigned f = 0; f < fibers.size(); ++f) {
    Fiber& fiber = fibers[f];
    fiber.block = &blocks[f / threads], fiber.thread = f % threads;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {&stacks[f * STACK], 0, STACK}, fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, [] { kernel_body(), running->done = true; }, 0);
  }
  size_t left = fibers.size();
  for (long tries = 0; left && !faulted; faulted |= ++tries > 20000 * (long)fibers.size()) {
    const unsigned first = random() % (fibers.size() / 32) * 32;
    if (random() % 16 >= fibers[first].block->warps[first % threads / 32].eagerness) continue;
    for (unsigned count = random() % 24; count-- && !in_flight.empty(); in_flight.pop_back()) {
      std::swap(in_flight[random() % in_flight.size()], in_flight.back());
      in_flight.back()();
    }
    for (running = &fibers[first]; running < &fibers[first] + 32; ++running) {
      if (running->done || (running->ready && !running->ready())) continue;
      threadIdx = {running->thread, 0}, blockIdx = running->block->index;
      swapcontext(&scheduler, &running->context);
      left -= running->done;
    }
  }
  for (Block& block : blocks) free(block.memory);
  faulted |= !in_flight.empty();
  in_flight.clear();
  return !faulted;
}
