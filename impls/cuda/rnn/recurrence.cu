// A persistent RNN kernel: one launch runs a whole sequence of one layer, forward or backward. Start reading here.
//
// The idea. Each step multiplies the recurrent weights by a vector that the step before has computed. A launch for
// each step would read the weights from memory every time. Here they are loaded into registers once, spread over as
// many blocks as it takes, and only the vector moves. The input's products do not depend on the state, so the host has
// cuBLAS compute them for all steps beforehand.
//
// Who owns what. A group of BLOCKS blocks (one row of the grid) owns CHUNKS x ROWS sequences of one direction, and
// shares nothing with other groups. The warps of a block are specialised:
//   product warps   hold the block's slice of the weights, and multiply it by the vector
//   cell warps      own UNITS hidden units, and keep their states in registers in fp32. A "cell" is one hidden unit of
//                   one sequence
//
// A step. The vector is h in the forward pass, and the gates' gradients in the backward pass.
//   product warps   wait for the vector (vector.cuh), multiply (product.cuh), and send partial sums (sums.cuh)
//   cell warps      add up the sums, apply the cell's formulas (passes.cuh), and publish the next vector
// Each kind waits only for the other's data, so the cell warps' traffic with global memory overlaps the product. With
// CHUNKS > 1 the steps are pipelined too: one chunk's vector travels while another chunk is multiplied. A "turn" is one
// step of one chunk. Every sum has a fixed order, so results repeat bit for bit.
//
// NVRTC compiles this file for each shape. geometry.cuh lists the macros, and arguments.cuh the kernel's arguments.
#include "../../engine/types.cuh"
#include "../../engine/cells.cuh"
#include "../ptx.cuh"
#include "arguments.cuh"
#include "gate_math.cuh"
#include "geometry.cuh"
#include "sums.cuh"
#include "vector.cuh"
#include "product.cuh"
#include "passes.cuh"

// All that a thread keeps for one of its cells: where it reads sums, where it publishes, and its state in each chunk.
// The states rotate so that `states[0]` is the current chunk's, since registers cannot be indexed at run time.
struct CellContext {
  PassCell cell;
  const SumReader sums;
  const VectorWriter vector;
  const unsigned prefetched;
  State states[CHUNKS];
  float published[VALUES_PER_CELL];

  DEVICE CellContext(const Arguments& in, unsigned index)
      : cell(in, index), sums(index), vector(index), prefetched(in_register(shared_start() + INPUTS_AT + 4 * index)) {
    UNROLL
    for (int chunk = 0; chunk < CHUNKS; ++chunk) states[chunk] = cell.initial(chunk);
  }

  DEVICE unsigned input_address(unsigned count, int input) const {
    return prefetched + (count % PREFETCH_DEPTH * INPUT_WORDS + input) * CELL_WORDS_BYTES;
  }

  // cp.async copies at least an aligned word, so a 16-bit value comes with its neighbour.
  static DEVICE const value* word_of(const value* at) {
    return sizeof(value) == 4 ? at : (const value*)((unsigned long long)at & ~3ull);
  }
  DEVICE unsigned misalignment(const value* at) const {
    return sizeof(value) == 4 ? 0 : HIDDEN % 2 == 0 ? cell.own_unit() % 2 * 2 : (unsigned long long)at % 4;
  }

  DEVICE void fetch(Turn turn, unsigned count) const {
    cell.each_input(turn, [&](int input, const value* at, int offset, bool wanted) {
      start_copy(wanted, input_address(count, input), HIDDEN % 2 == 0 ? word_of(at) + offset : word_of(at + offset));
    });
    if constexpr (FLAGGED) start_copy(cell.has_step(turn), input_address(count, INPUTS), cell.flags_of(turn));
  }

  DEVICE void prepare(Turn turn, unsigned count) {
    float inputs[INPUTS];
    cell.each_input(turn, [&](int input, const value* at, int offset, bool) {
      inputs[input] = widen(load_value(input_address(count, input) + misalignment(at + offset)));
    });
    unsigned flags = 0;
    if constexpr (FLAGGED) flags = cell.has_step(turn) ? load_shared<1>(input_address(count, INPUTS)).word[0] : 0;
    cell.prepare(turn, inputs, flags, states[0]);
  }

  DEVICE void rotate() {
    const State first = states[0];
    UNROLL
    for (int chunk = 1; chunk < CHUNKS; ++chunk) states[chunk - 1] = states[chunk];
    states[CHUNKS - 1] = first;
  }
};

// An array of a thread's cells, built by recursion because each element needs its own constructor arguments.
template <int COUNT = CELLS_PER_THREAD>
struct CellContexts : CellContexts<COUNT - 1> {
  CellContext context;

  DEVICE explicit CellContexts(const Arguments& in)
      : CellContexts<COUNT - 1>(in), context(in, (COUNT - 1) * CELL_THREADS + threadIdx.x - PRODUCT_THREADS) {}

  template <class Action>
  DEVICE void each(Action action) {
    CellContexts<COUNT - 1>::each(action);
    action(context);
  }
};

template <>
struct CellContexts<0> {
  DEVICE explicit CellContexts(const Arguments&) {}
  template <class Action>
  DEVICE void each(Action) {}
};

DEVICE void run_cells(const Arguments& in) {
  const unsigned shared = in_register(shared_start());
  const int steps = in.steps;
  CellContexts<> cells(in);
  Turn turn = {PassCell::FIRST_STEP, 0}, fetched = turn;
  unsigned count = 0;

  auto fetch = [&](unsigned place) {
    cells.each([&](CellContext& one) { one.fetch(fetched, place); });
    end_copy_group();
    fetched = fetched.next();
  };
  auto publish = [&](Turn next) {
    cells.each(
        [&](CellContext& one) { one.vector.publish(shared, in.ring_buffer, next, next.step < steps, one.published); });
    VectorWriter::finish(shared, next, next.step < steps, in.poll_delay);
  };
  auto take_turn = [&](bool has_sums) {
    await_copies<PREFETCH_DEPTH - 2>();
    cells.each([&](CellContext& one) { one.prepare(turn, count); });
    VectorWriter::await_slot(shared, turn.next_step());
    if (has_sums) SumReader::await(shared, turn);
    else __syncwarp();
    cells.each([&](CellContext& one) {
      float sums[SUMS_PER_CELL] = {};
      if (has_sums) one.sums.add(turn, sums);
      one.states[0] = one.cell.advance(sums, one.states[0], one.published);
    });
    publish(turn.next_step());
    if (has_sums) SumReader::finish(shared, turn);
    cells.each([&](CellContext& one) { one.cell.store(turn, one.states[0]), one.rotate(); });
    fetch(count + PREFETCH_DEPTH - 1);
    turn = turn.next(), ++count;
  };

  // Start the prefetches, publish each chunk's first vector, and then loop.
  NO_UNROLL
  for (unsigned place = 0; place < PREFETCH_DEPTH - 1; ++place) fetch(place);
  NO_UNROLL
  for (unsigned chunk = 0; chunk < CHUNKS; ++chunk) {
    if constexpr (BACKWARD) {
      take_turn(false);
    } else {
      cells.each([&](CellContext& one) { one.published[0] = one.states[0].h, one.rotate(); });
      publish({0, chunk});
      __syncwarp();
    }
  }
  NO_UNROLL
  while (turn.step < steps) take_turn(true);
  cells.each([&](CellContext& one) {
    UNROLL
    for (int chunk = 0; chunk < CHUNKS; ++chunk) one.cell.finish(chunk, one.states[chunk]);
  });
}

DEVICE void run_products(const Arguments& in) {
  const Lane lane;
  const WeightSlice slice(
      lane, in.recurrent_weights + (unsigned(in.first_group) + blockIdx.y) % DIRECTIONS * (GATES * HIDDEN * HIDDEN));
  VectorReader vector(lane, in.ring_buffer, in.poll_delay);
  NO_UNROLL
  for (Turn turn; turn.step < int(in.steps); turn = turn.next()) {
    SumWriter::await_slot(turn);
    slice.multiply(turn, vector);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) KERNEL(const __grid_constant__ Arguments in) {
  // Padding, in the vector and among the cells, meets zeros in the matrix, but must not be NaN.
  for (int at = 16 * threadIdx.x; at < SUMS_AT; at += 16 * THREADS) store_shared<4>(true, shared_start() + at, {});
  for (int at = INPUTS_AT + 16 * threadIdx.x; at < STAGING_AT; at += 16 * THREADS)
    store_shared<4>(true, shared_start() + at, {});
  const unsigned own = shared_start() + 8 * threadIdx.x;
  if (threadIdx.x < SLOTS) {
    init_arrival_barrier(own + READY_AT, PRODUCT_THREADS);
    init_arrival_barrier(own + DONE_AT, CELL_THREADS);
    if constexpr (CLUSTER_BLOCKS > 1) init_byte_barrier(own + BARRIERS_AT);
  }
  __syncthreads();
  if constexpr (CLUSTER_BLOCKS > 1) {
    expect_bytes(threadIdx.x < SLOTS, own + BARRIERS_AT, SPLIT > 1 ? SUMS_SENT_BYTES : VECTOR_SENT_BYTES);
    cluster_sync();
  }

  // The shuffle tells the compiler that the branch is uniform across the warp.
  if (__shfl_sync(~0u, threadIdx.x, 0) < PRODUCT_THREADS) {
    if constexpr (PRODUCT_REGISTERS) take_registers<PRODUCT_REGISTERS>();
    run_products(in);
    // No block may leave while its stores to another are under way.
    if constexpr (CLUSTER_BLOCKS > 1) cluster_sync();
  } else {
    if constexpr (PRODUCT_REGISTERS) give_registers<CELL_REGISTERS>();
    run_cells(in);
    if constexpr (CLUSTER_BLOCKS > 1) cluster_sync();
  }
}

#if BACKWARD
#include "bias_gradients.cuh"
#endif
