// The sizes that follow from a tiling, and the layout of shared memory. `Geometry` in tiling.py derives the same sizes
// on the host, and `defines` in launch.py sets these macros:
//   CELL, HIDDEN, DIRECTIONS, DTYPE   the layer and its number type
//   BACKWARD, TRAINING                which pass this is, and whether a forward pass saves values for the backward one
//   VARIABLE, STATES                  whether there are `lengths`, and whether a backward pass reads h0
//   FLAGGED, FLAG_RESET, FLAG_SKIP    whether there are `step_flags` (resets and masks), and their two bits
//   IN_PIECES                         whether a launch may take only a piece of the sequence (arguments.cuh)
//   BLOCKS, UNITS                     the blocks of a group, and the hidden units that each of them owns
//   CHUNKS, ROWS                      a group's sequences are CHUNKS chunks of ROWS, and one product takes one chunk
//   SPLIT                             split-K: a cluster of this many blocks shares its outputs, and each block
//                                     multiplies one part of the vector
//   WARPS_M, WARPS_K, CELL_WARPS      the product warps along the outputs and along the vector, and the cell warps
//   PRODUCT_REGISTERS, CELL_REGISTERS the arguments of setmaxnreg, or 0 to leave the registers evenly shared
//   ROUTE                             how the vector reaches the blocks: LOCAL, CLUSTER or GLOBAL (vector.cuh)
//   SHARED_STRIPS                     how many of a warp's strips of weights lie in shared memory, not in registers
//   RING, POLLED_STRIPS               on the global route: the ring buffer's steps, and the strips polled at once
//   ACQUIRE_FENCE                     whether the ring's readers use the acquire-only fence

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

constexpr int PRODUCT_THREADS = 32 * WARPS_M * WARPS_K, CELL_THREADS = 32 * CELL_WARPS;
constexpr int THREADS = PRODUCT_THREADS + CELL_THREADS;
constexpr int CLUSTER_BLOCKS = ROUTE == CLUSTER ? BLOCKS : SPLIT;

// A cell is one hidden unit of one sequence. Each step it reads sums from the product, and adds values to the vector.
constexpr int SUMS_PER_CELL = BACKWARD ? 1 : GATES, VALUES_PER_CELL = BACKWARD ? GATES : 1;
constexpr int CELLS = ROWS * UNITS, CELLS_PER_THREAD = divide_up(CELLS, CELL_THREADS);

// A block multiplies an M x K slice of the matrix. Both axes run over units first, then gates.
constexpr int SUMS_PER_ROW = SUMS_PER_CELL * UNITS, M = SPLIT * SUMS_PER_ROW,
              K = BLOCKS * VALUES_PER_CELL * UNITS / SPLIT;

// A strip is 64 bytes along K, a tile is 16 outputs along M, and a column is the 8 sequences of one mma.
// The vector is stored as [strip][row][64 bytes], which a warp reads with no bank conflict.
constexpr int PER_16_BYTES = 16 / sizeof(value), STRIP = 4 * PER_16_BYTES;
constexpr int TILES = divide_up(M, 16 * WARPS_M), STRIPS = divide_up(K, STRIP* WARPS_K);  // of one warp
constexpr int COLUMNS = divide_up(ROWS, 8), STRIP_BYTES = ROWS * 64, VECTOR_BYTES = WARPS_K * STRIPS * STRIP_BYTES;

DEVICE unsigned vector_offset(unsigned row, unsigned k) {
  return k / STRIP * STRIP_BYTES + row * 64 + k % STRIP * sizeof(value);
}

// A lane ends a product with runs of sums that are neighbours along M.
constexpr int RUN = TILES % 2 == 0 && SUMS_PER_ROW % 4 == 0 ? 4 : 2, RUNS = 2 * TILES / RUN;

// Partial sums are stored as [source][row][SUM_ROW_BYTES], where a source is one of the parts that K is cut into. The
// padding spreads rows over the banks.
constexpr int SOURCES = SPLIT * WARPS_K, SUM_ROW_BYTES = 4 * (divide_up(SUMS_PER_ROW + 12, 16) * 16 - 12);
constexpr int SUMS_BYTES = SOURCES * ROWS * SUM_ROW_BYTES;

// A cell's inputs are prefetched from global memory this many turns ahead, as [turn][input][cell] words. The
// step's flags, if there are any, come after the other inputs.
constexpr int PREFETCH_DEPTH = 4, INPUTS = !BACKWARD ? GATES : CELL == LSTM || CELL == GRU ? 6 : 2;
constexpr int INPUT_WORDS = INPUTS + FLAGGED;
constexpr int CELL_WORDS_BYTES = 4 * CELLS_PER_THREAD * CELL_THREADS;

// A turn is one chunk of one step. Nothing is overwritten early: no warp can be two steps ahead of another, whose
// results it needs to go on, and the buffers between warps have a slot for each chunk of two steps.
constexpr int SLOTS = 2 * CHUNKS;

struct Turn {
  int step = 0;
  unsigned chunk = 0;

  DEVICE unsigned slot() const { return (step & 1) * CHUNKS + chunk; }
  DEVICE unsigned phase() const { return step >> 1 & 1; }
  DEVICE Turn next_step() const { return {step + 1, chunk}; }
  DEVICE Turn next() const { return CHUNKS == 1 || chunk == CHUNKS - 1 ? Turn{step + 1, 0} : Turn{step, chunk + 1}; }
};

// Offsets in shared memory. On the global route only fp32 puts the vector there, each warp the part that it is using.
constexpr int VECTORS_AT = 0;
constexpr int SUMS_AT = ROUTE != GLOBAL ? SLOTS * VECTOR_BYTES
                        : DTYPE == FP32 ? WARPS_M * WARPS_K * POLLED_STRIPS * STRIP_BYTES
                                        : 0;
constexpr int INPUTS_AT = SUMS_AT + SLOTS * SUMS_BYTES;
constexpr int STAGING_AT = INPUTS_AT + PREFETCH_DEPTH * INPUT_WORDS * CELL_WORDS_BYTES;
constexpr int BARRIERS_AT = STAGING_AT + VALUES_PER_CELL * CELL_WORDS_BYTES;
// Each slot has three mbarriers: one counts bytes from the cluster, READY says that its sums are written, and DONE that
// the cells have read them. On the local route DONE also says that the cells have published the next vector.
constexpr int READY_AT = BARRIERS_AT + 8 * SLOTS, DONE_AT = READY_AT + 8 * SLOTS;
// Weights that the registers cannot hold, as [strip][tile][half][thread] 16 bytes. Each thread reads only its own.
constexpr int WEIGHTS_AT = DONE_AT + 8 * SLOTS;
static_assert(WEIGHTS_AT + SHARED_STRIPS * TILES * 32 * PRODUCT_THREADS == SHARED_BYTES,
              "tiling.py and geometry.cuh disagree");

// The first of the named barriers, one for each chunk, at which polling waits until this block has published. Number 0
// is __syncthreads().
constexpr int PUBLISHED_BARRIER = 1;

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

// A value as the tensor cores get it. They would truncate a float to tf32, where it should be rounded.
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

// Waits for a turn's bytes from the cluster. One waiter re-arms the barrier for the turn that next uses it.
DEVICE void await_bytes(unsigned shared, Turn turn, bool rearms, unsigned bytes) {
  const unsigned barrier = shared + BARRIERS_AT + 8 * turn.slot();
  await_barrier(barrier, turn.phase());
  expect_bytes(rearms, barrier, bytes);
}
