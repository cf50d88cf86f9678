// A whole sequence of one recurrent layer, forward or backward, in one kernel.
//
// Who owns what. A group of BLOCKS blocks owns CHUNKS x ROWS sequences of one direction, and shares nothing with other
// groups. Its product warps hold the recurrent matrix between them, in registers, from the first step to the last.
// Each block's cell warps own UNITS hidden units, whose states stay in registers in fp32.
//
// A step. Both passes are a product with a vector (h, or the gates' gradients), and then pointwise work:
//   product warps   wait for the vector (vector.cuh), multiply (product.cuh), and send partial sums (sums.cuh)
//   cell warps      add the sums, step each cell (passes.cuh), and publish the next vector
// Each waits only for the other's data. So the cell warps' traffic with global memory overlaps the product, and where
// there are enough sequences the chunks take turns: one's vector travels while another is multiplied.
// Every sum has a fixed order, so results repeat bit for bit.
#include "../../engine/types.cuh"
#include "../../engine/cells.cuh"
#include "ptx.cuh"
#include "geometry.cuh"
#include "sums.cuh"
#include "vector.cuh"
#include "product.cuh"
#include "passes.cuh"

// One of a thread's cells, with its ends of the channels. `states[0]` is that of the chunk whose turn it is.
struct Station {
  PassCell cell;
  const SumReader sums;
  const VectorWriter vector;
  const unsigned inbox;
  State states[CHUNKS];
  float given[GIVES];

  DEVICE Station(const Arguments& in, unsigned index)
      : cell(in, index), sums(index), vector(index), inbox(pinned(shared_start() + INPUTS_AT + 4 * index)) {
    UNROLL
    for (int chunk = 0; chunk < CHUNKS; ++chunk) states[chunk] = cell.initial(chunk);
  }

  DEVICE unsigned input_address(unsigned count, int input) const {
    return inbox + (count % AHEAD * INPUTS + input) * CELL_WORDS_BYTES;
  }

  // No less than an aligned word can be copied, so a 16-bit value comes with its neighbour.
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
  }

  DEVICE void prepare(Turn turn, unsigned count) {
    float inputs[INPUTS];
    cell.each_input(turn, [&](int input, const value* at, int offset, bool) {
      inputs[input] = widen(load_value(input_address(count, input) + misalignment(at + offset)));
    });
    cell.prepare(turn, inputs, states[0]);
  }

  DEVICE void rotate() {
    const State first = states[0];
    UNROLL
    for (int chunk = 1; chunk < CHUNKS; ++chunk) states[chunk - 1] = states[chunk];
    states[CHUNKS - 1] = first;
  }
};

template <int COUNT = CELLS_PER_THREAD>
struct Stations : Stations<COUNT - 1> {
  Station station;

  DEVICE explicit Stations(const Arguments& in)
      : Stations<COUNT - 1>(in), station(in, (COUNT - 1) * CELL_THREADS + threadIdx.x - PRODUCT_THREADS) {}

  template <class Action>
  DEVICE void each(Action action) {
    Stations<COUNT - 1>::each(action);
    action(station);
  }
};

template <>
struct Stations<0> {
  DEVICE explicit Stations(const Arguments&) {}
  template <class Action>
  DEVICE void each(Action) {}
};

DEVICE void run_cells(const Arguments& in) {
  const unsigned shared = pinned(shared_start());
  const int steps = in.steps;
  Stations<> stations(in);
  Turn turn = {PassCell::FIRST_STEP, 0}, fetched = turn;
  unsigned count = 0;

  auto fetch = [&](unsigned place) {
    stations.each([&](Station& one) { one.fetch(fetched, place); });
    end_copy_group();
    fetched = fetched.next();
  };
  auto publish = [&](Turn next) {
    stations.each([&](Station& one) { one.vector.publish(shared, in.rings, next, next.step < steps, one.given); });
    VectorWriter::finish(shared, next, next.step < steps, in.hold);
  };
  auto take_turn = [&](bool has_sums) {
    await_copies<AHEAD - 2>();
    stations.each([&](Station& one) { one.prepare(turn, count); });
    VectorWriter::await_slot(shared, turn.step_on());
    if (has_sums) SumReader::await(shared, turn);
    else __syncwarp();
    stations.each([&](Station& one) {
      float sums[TAKES] = {};
      if (has_sums) one.sums.add(turn, sums);
      one.states[0] = one.cell.advance(sums, one.states[0], one.given);
    });
    publish(turn.step_on());
    if (has_sums) SumReader::finish(shared, turn);
    stations.each([&](Station& one) { one.cell.store(turn, one.states[0]), one.rotate(); });
    fetch(count + AHEAD - 1);
    turn = turn.next(), ++count;
  };

  NO_UNROLL
  for (unsigned place = 0; place < AHEAD - 1; ++place) fetch(place);
  NO_UNROLL
  for (unsigned chunk = 0; chunk < CHUNKS; ++chunk) {
    if constexpr (BACKWARD) {
      take_turn(false);
    } else {
      stations.each([&](Station& one) { one.given[0] = one.states[0].h, one.rotate(); });
      publish({0, chunk});
      __syncwarp();
    }
  }
  NO_UNROLL
  while (turn.step < steps) take_turn(true);
  stations.each([&](Station& one) {
    UNROLL
    for (int chunk = 0; chunk < CHUNKS; ++chunk) one.cell.finish(chunk, one.states[chunk]);
  });
}

DEVICE void run_products(const Arguments& in) {
  const Lane lane;
  const Slice slice(lane, in.matrix + (unsigned(in.first_group) + blockIdx.y) % DIRECTIONS * (GATES * HIDDEN * HIDDEN));
  VectorReader vector(lane, in.rings, in.hold);
  NO_UNROLL
  for (Turn turn; turn.step < int(in.steps); turn = turn.next()) {
    SumWriter::await_slot(turn);
    slice.multiply(turn, vector);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) KERNEL(const __grid_constant__ Arguments in) {
  // Padding, in the vector and among the cells, meets zeros in the matrix, but must not be NaN.
  for (int at = 16 * threadIdx.x; at < SUMS_AT; at += 16 * THREADS) store_shared<4>(true, shared_start() + at, {});
  for (int at = INPUTS_AT + 16 * threadIdx.x; at < OUTBOX_AT; at += 16 * THREADS)
    store_shared<4>(true, shared_start() + at, {});
  const unsigned own = shared_start() + 8 * threadIdx.x;
  if (threadIdx.x < SLOTS) {
    init_meeting(own + READY_AT, PRODUCT_THREADS);
    init_meeting(own + DONE_AT, CELL_THREADS);
    if constexpr (CLUSTER_BLOCKS > 1) init_barrier(own + BARRIERS_AT);
  }
  __syncthreads();
  if constexpr (CLUSTER_BLOCKS > 1) {
    expect_bytes(threadIdx.x < SLOTS, own + BARRIERS_AT, SPLIT > 1 ? SUMS_SENT_BYTES : VECTOR_SENT_BYTES);
    cluster_sync();
  }

  // Asking the warp tells the compiler that it takes one branch as a whole.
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
// The biases' gradients, from what each cell summed over time. A GRU's two differ in the last gate.
extern "C" __global__ void rnn_bias_gradients(int64 count, int parts, const float* sums, value* input,
                                              value* recurrent) {
  EACH(i, count) {
    const int direction = i / (BIAS_SUMS * HIDDEN), gate = i / HIDDEN % BIAS_SUMS;
    float total = 0;
#pragma unroll 8
    for (int part = 0; part < parts; ++part) total += sums[part * count + i];
    const int to = (direction * GATES + min(gate, GATES - 1)) * HIDDEN + i % HIDDEN;
    if (input && gate < GATES) input[to] = narrow(total);
    if (recurrent && !(CELL == GRU && gate == 2)) recurrent[to] = narrow(total);
  }
}
#endif
