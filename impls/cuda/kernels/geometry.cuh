// How the work is cut, and where things lie in shared memory. tiling.py defines the macros, and explains them.
#define LOCAL 0
#define CLUSTER 1
#define GLOBAL 2

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

constexpr int PRODUCT_THREADS = 32 * WARPS_M * WARPS_K, CELL_THREADS = 32 * CELL_WARPS;
constexpr int THREADS = PRODUCT_THREADS + CELL_THREADS;
constexpr int CLUSTER_BLOCKS = ROUTE == CLUSTER ? BLOCKS : SPLIT;

// A cell is one hidden unit of one sequence. Each step it takes sums from the product, and gives values to the vector.
constexpr int TAKES = BACKWARD ? 1 : GATES, GIVES = BACKWARD ? GATES : 1;
constexpr int CELLS = ROWS * UNITS, CELLS_PER_THREAD = divide_up(CELLS, CELL_THREADS);

// A block multiplies an M x K slice of the matrix. Both axes run over units first, then gates.
constexpr int OWN = TAKES * UNITS, M = SPLIT * OWN, K = BLOCKS * GIVES * UNITS / SPLIT;

// The vector is kept as [strip][row][64 bytes], which a warp reads with no bank conflict.
constexpr int PER_16_BYTES = 16 / sizeof(value), STRIP = 4 * PER_16_BYTES;
constexpr int TILES = divide_up(M, 16 * WARPS_M), STRIPS = divide_up(K, STRIP* WARPS_K);  // of one warp
constexpr int COLUMNS = divide_up(ROWS, 8), STRIP_BYTES = ROWS * 64, VECTOR_BYTES = WARPS_K * STRIPS * STRIP_BYTES;

DEVICE unsigned vector_offset(unsigned row, unsigned k) {
  return k / STRIP * STRIP_BYTES + row * 64 + k % STRIP * sizeof(value);
}

// A lane ends a product with runs of sums that are neighbours along M.
constexpr int RUN = TILES % 2 == 0 && OWN % 4 == 0 ? 4 : 2, RUNS = 2 * TILES / RUN;

// Partial sums are kept as [source][row][SUM_ROW_BYTES]. The padding spreads rows over the banks.
constexpr int SOURCES = SPLIT * WARPS_K, SUM_ROW_BYTES = 4 * (divide_up(OWN + 12, 16) * 16 - 12);
constexpr int SUMS_BYTES = SOURCES * ROWS * SUM_ROW_BYTES;

// A cell's inputs are copied from global memory this many turns ahead, as [turn][input][cell] words.
constexpr int AHEAD = 4, INPUTS = !BACKWARD ? GATES : CELL == LSTM || CELL == GRU ? 6 : 2;
constexpr int CELL_WORDS_BYTES = 4 * CELLS_PER_THREAD * CELL_THREADS;

// A turn is one chunk of one step. Nothing is overwritten early: no warp can be two steps ahead of another, whose
// results it needs to go on, and the buffers between warps have a slot for each chunk of two steps.
constexpr int SLOTS = 2 * CHUNKS;

struct Turn {
  int step = 0;
  unsigned chunk = 0;

  DEVICE unsigned slot() const { return (step & 1) * CHUNKS + chunk; }
  DEVICE unsigned phase() const { return step >> 1 & 1; }
  DEVICE Turn step_on() const { return {step + 1, chunk}; }
  DEVICE Turn next() const { return CHUNKS == 1 || chunk == CHUNKS - 1 ? Turn{step + 1, 0} : Turn{step, chunk + 1}; }
};

// Offsets in shared memory. On the global route only fp32 puts the vector there, each warp the part that it is using.
constexpr int VECTORS_AT = 0;
constexpr int SUMS_AT = ROUTE != GLOBAL ? SLOTS * VECTOR_BYTES
                        : DTYPE == FP32 ? WARPS_M * WARPS_K * POLLED * STRIP_BYTES
                                        : 0;
constexpr int INPUTS_AT = SUMS_AT + SLOTS * SUMS_BYTES;
constexpr int OUTBOX_AT = INPUTS_AT + AHEAD * INPUTS * CELL_WORDS_BYTES;
constexpr int BARRIERS_AT = OUTBOX_AT + GIVES * CELL_WORDS_BYTES;
// Each slot has three barriers: for bytes from the cluster, for its sums being ready, and for the cells having done
// with them. On the local route the cells' next vector is what says that.
constexpr int READY_AT = BARRIERS_AT + 8 * SLOTS, DONE_AT = READY_AT + 8 * SLOTS;
static_assert(DONE_AT + 8 * SLOTS == SHARED_BYTES, "tiling.py and geometry.cuh disagree");

// The first of the block's own barriers that hold polls back. Number 0 is __syncthreads().
constexpr int STORES_OUT = 1;

// Which part of the slice a product thread holds. mma fixes the order of lanes. For fp32, neighbours read the same part
// of the vector instead, which shared memory serves twice as fast.
constexpr int QUARTER_STRIDE = DTYPE == FP32 ? 8 : 1, GROUP_STRIDE = DTYPE == FP32 ? 1 : 4;

struct Lane {
  const unsigned group = threadIdx.x / GROUP_STRIDE % 8, quarter = threadIdx.x / QUARTER_STRIDE % 4;
  const unsigned warp_m = threadIdx.x / 32 % WARPS_M, warp_k = threadIdx.x / 32 / WARPS_M;

  DEVICE unsigned m_of(int i) const { return warp_m * TILES * 16 + i / RUN * 8 * RUN + group * RUN + i % RUN; }
  DEVICE unsigned k_of(int strip) const { return (warp_k * STRIPS + strip) * STRIP + quarter * PER_16_BYTES; }
};

template <int COUNT>
struct alignas(COUNT * sizeof(value)) Values {
  value at[COUNT];
};

// What the matrix units are given. They would cut a float short where it should be rounded.
DEVICE value operand(wide x) {
#if DTYPE == TF32
  return round_to_tf32(x);
#else
  return narrow(x);
#endif
}

DEVICE unsigned bits_of(value x) {
  if constexpr (sizeof(value) == 2) return x;
  else return __float_as_uint(x);
}

DEVICE value load_value(unsigned from) {
  if constexpr (sizeof(value) == 2) return load_shared_half(from);
  else return __uint_as_float(load_shared<1>(from).word[0]);
}

DEVICE void store_value(bool wanted, unsigned to, value x) {
  if constexpr (sizeof(value) == 2) store_shared_half(wanted, to, x);
  else store_shared<1>(wanted, to, {bits_of(x)});
}

// Waits for a turn's bytes from the cluster. One waiter readies the barrier for the turn that next uses it.
DEVICE void await_bytes(unsigned shared, Turn turn, bool readies, unsigned bytes) {
  const unsigned barrier = shared + BARRIERS_AT + 8 * turn.slot();
  await_barrier(barrier, turn.phase());
  expect_bytes(readies, barrier, bytes);
}
