// The forward pass of one lane. `a` is the input's term of a gate and `b` is the state's, as in cells.cuh. They go into
// the same sum, except in a GRU's candidate gate.

class Pass {
  // The input is read in runs of 16 bytes from each of the two sequences, which make two pieces.
  static constexpr int X_RUN = 4 * PER_WORD, INPUT_WINDOWS = divide_up(INPUT_PIECES, WINDOW);
  static constexpr int WINDOWS = INPUT_WINDOWS + Exchange::WINDOWS, WINDOW_BYTES = WINDOW * TILES * TILE_BYTES;
  static_assert(WINDOW % 2 == 0, "a window must hold both sequences' runs");

  const Arguments& in;
  const Place& place;
  const value* const x;
  const Exchange exchange;
  const unsigned biases = in_register(shared_start() + BIASES_AT + threadIdx.x % 4 * OWN * 4);
  float h[2][OWN], c[2][OWN], candidate_a[2][OWN];
  Sums<TILES> sums;

  static constexpr int input_count(int window) {
    return window + 1 < INPUT_WINDOWS ? WINDOW : INPUT_PIECES - window * WINDOW;
  }

  DEVICE const value* input_at(int step, int row) const {
    return x + (unsigned long long)place.line(place.start() + place.time(step)) * INPUTS + row * INPUTS;
  }

  DEVICE void start_from_bias(int gate, int bias) {
    UNROLL
    for (int own = 0; own < OWN; own += 2) {
      const Words<2> pair = load_shared<2>(biases + 4 * (bias * UNITS + own));
      UNROLL
      for (int i = 0; i < 4; ++i) sums.at(gate, i / 2, own + i % 2) = __uint_as_float(pair.word[i % 2]);
    }
  }

  // Adds the products that cuBLAS left in `gates`.
  DEVICE void add_projected(int step) {
    Run runs[2 * GATES * RUNS];
    UNROLL
    for (int i = 0; i < 2 * GATES * RUNS; ++i) {
      const int row = i / RUNS / GATES, gate = i / RUNS % GATES, run = i % RUNS;
      const value* from = place.in_sequence<GATES>(in.gates, place.time(step), row, run, gate);
      runs[i] = load_global<RUN_WORDS>(place.has(row, run), from);
    }
    UNROLL
    for (int gate = 0; gate < GATES; ++gate) start_from_bias(gate, gate);
    UNROLL
    for (int i = 0; i < 2 * GATES * OWN; ++i)
      sums.at(i / OWN % GATES, i / OWN / GATES, i % OWN) += value_in(runs[i / RUN].word, i % RUN);
  }

  // From memory into L2. All slices read the same input, so the first does this for them.
  DEVICE void prefetch_step(int step) const {
    UNROLL
    for (int row = 0; row < 2; ++row) {
      const bool wanted = step < place.steps() && place.has(row);
      UNROLL
      for (int first = 0; first < INPUTS; first += 16 * X_RUN) {
        const int column = first + threadIdx.x % 4 * 4 * X_RUN;
        prefetch(wanted && blockIdx.x == 0 && column < INPUTS, input_at(step, row) + column);
      }
      UNROLL
      for (int i = 0; i < (INPUTS ? 0 : GATES * RUNS); ++i)
        prefetch(wanted && place.has(row, i % RUNS),
                 place.in_sequence<GATES>(in.gates, place.time(step), row, i % RUNS, i / RUNS));
    }
  }

  template <int INDEX>
  DEVICE void fetch(int step, Words<4> (&pieces)[WINDOW]) const {
    if constexpr (INDEX < INPUT_WINDOWS) {
      UNROLL
      for (int i = 0; i < input_count(INDEX); ++i) {
        const int first = (INDEX * WINDOW + i) / 2 * 4 * X_RUN, column = first + threadIdx.x % 4 * X_RUN;
        const bool wanted = place.has(i % 2) && (first + 4 * X_RUN <= INPUTS || column < INPUTS);
        pieces[i] = load_global<4, false>(wanted, input_at(step, i % 2) + column);
      }
    } else if constexpr (INDEX < WINDOWS) {
      exchange.fetch<INDEX - INPUT_WINDOWS>(step, pieces);
    }
  }

  // Multiplies the windows from INDEX on, each while the next travels. `window` has been fetched.
  template <int INDEX>
  DEVICE void multiply_from(int step, Words<4> (&window)[WINDOW]) {
    constexpr int OF_STATE = INDEX - INPUT_WINDOWS;
    Words<4> next[WINDOW];
    if constexpr (OF_STATE < 0) {
      Words<4> pieces[WINDOW];
      fetch<INDEX + 1>(step, next);
      UNROLL
      for (int i = 0; i < input_count(INDEX); ++i) {
        pieces[i] = piece_of(window[i / 2 * 2], window[i / 2 * 2 + 1], i % 2);
        UNROLL
        for (int word = 0; word < 4; ++word) pieces[i].word[word] = as_operand(pieces[i].word[word]);
      }
      sums.add<input_count(INDEX)>(pieces, shared_memory() + INDEX * WINDOW_BYTES, TILES);
    } else {
      if constexpr (CELL == GRU && OF_STATE == 0) {
        UNROLL
        for (int i = 0; i < 2 * OWN; ++i) candidate_a[i / OWN][i % OWN] = sums.at(GATES - 1, i / OWN, i % OWN);
        start_from_bias(GATES - 1, BIAS_GATES - 1);
      }
      exchange.await<OF_STATE>(step, window);
      fetch<INDEX + 1>(step, next);
      sums.add<Exchange::count(OF_STATE)>(window, shared_memory() + RECURRENT_AT + OF_STATE * WINDOW_BYTES, TILES);
    }
    if constexpr (INDEX + 1 < WINDOWS) multiply_from<INDEX + 1>(step, next);
  }

  // The input comes first. It does not depend on the other blocks, and by the time that it is in, their h mostly is.
  DEVICE void multiply(int step) {
    Words<4> window[WINDOW];
    if constexpr (INPUTS == 0) add_projected(step);
    fetch<0>(step, window);
    UNROLL
    for (int gate = 0; gate < (INPUTS ? GATES : 0); ++gate) start_from_bias(gate, gate);
    multiply_from<0>(step, window);
  }

  // Applies a step's resets to a run of the state, and publishes it.
  DEVICE void enter(int step, int run, const unsigned (&flags)[2]) {
    const bool exists = step < place.steps();
    Run operands[2];
    UNROLL
    for (int row = 0; row < 2; ++row) {
      float entering[RUN];
      UNROLL
      for (int i = 0, own = run * RUN; i < RUN; ++i, ++own) {
        entering[i] = h[row][own] = flags[row] & FLAG_RESET ? 0 : h[row][own];
        c[row][own] = flags[row] & FLAG_RESET ? 0 : c[row][own];
      }
      operands[row] = run_of<true>(entering);
      if constexpr (TRAINING && FLAGGED)
        store_global(exists && place.has(row, run), place.in_sequence(in.entering_h, place.time(step), row, run),
                     run_of(entering));
    }
    UNROLL
    for (int i = 0; i < RUN_PIECES; ++i)
      exchange.publish(exists, step, 0, run * RUN_PIECES + i, piece_of(operands[0], operands[1], i));
  }

  struct Results {
    Run y, saved, gates[GATES];
  };

  DEVICE Results advance(int row, int run, bool active) {
    float y[RUN], saved[RUN], gates[GATES][RUN];
    UNROLL
    for (int i = 0, own = run * RUN; i < RUN; ++i, ++own) {
      float a[GATES], b[GATES];
      // Adding minus zero changes no float, so the compiler leaves it out.
      UNROLL
      for (int gate = 0; gate < GATES; ++gate) a[gate] = sums.at(gate, row, own), b[gate] = -0.0f;
      if (CELL == GRU) b[GATES - 1] = a[GATES - 1], a[GATES - 1] = candidate_a[row][own];
      const State old = {h[row][own], c[row][own]}, stepped = step_forward<Math>(a, b, old);
      h[row][own] = active ? stepped.h : old.h, c[row][own] = active ? stepped.c : old.c;
      y[i] = active ? stepped.h : 0, saved[i] = CELL == LSTM ? old.c : b[GATES - 1];
      UNROLL
      for (int gate = 0; gate < GATES; ++gate) gates[gate][i] = a[gate];
    }
    Results results = {run_of(y), run_of(saved)};
    UNROLL
    for (int gate = 0; gate < GATES; ++gate) results.gates[gate] = run_of(gates[gate]);
    return results;
  }

  DEVICE void store(int t, int row, int run, const Results& results) const {
    const bool wanted = place.has(row, run);
    store_global(wanted, place.in_sequence(in.y, place.start() + t, row, run), results.y);
    if constexpr (TRAINING && GATES > 1) {
      store_global(wanted, place.in_sequence(in.saved, t, row, run), results.saved);
      UNROLL
      for (int gate = 0; gate < GATES; ++gate)
        store_global(wanted, place.in_sequence<GATES>(in.gates, t, row, run, gate), results.gates[gate]);
    }
  }

  // `action` gets each state of an existing cell, and its place between the pieces of a long sequence.
  template <class Action>
  DEVICE void each_carried(Action action) {
    UNROLL
    for (int i = 0; i < 2 * OWN; ++i) {
      const int row = i / OWN, own = i % OWN;
      if (!place.has(row, own / RUN)) continue;
      float* const carried = place.in_state<2>(in.carried_states, row, own / RUN) + own % RUN;
      action(h[row][own], carried[0]);
      if (CELL == LSTM) action(c[row][own], carried[HIDDEN]);
    }
  }

 public:
  DEVICE Pass(const Arguments& in, const Place& place, const value* x)
      : in(in), place(place), x(x), exchange(in.ring_buffer, place.has(0)) {}

  DEVICE void run() {
    place.read_state(in.h0, h), place.read_state(CELL == LSTM ? in.c0 : nullptr, c);
    if (!TRAINING && in.resumes) each_carried([](float& state, float& carried) { state = carried; });
    unsigned flags[2] = {place.flags(0, 0), place.flags(0, 1)};
    UNROLL
    for (int run = 0; run < RUNS; ++run) enter(0, run, flags);
    int step = 0;
    NO_UNROLL
    do {
      const unsigned next[2] = {place.flags(step + 1, 0), place.flags(step + 1, 1)};
      prefetch_step(step + 1);
      multiply(step);
      UNROLL
      for (int run = 0; run < RUNS; ++run) {
        const Results results[2] = {advance(0, run, !(flags[0] & FLAG_SKIP)), advance(1, run, !(flags[1] & FLAG_SKIP))};
        enter(step + 1, run, next);
        UNROLL
        for (int row = 0; row < 2; ++row) store(place.time(step), row, run, results[row]);
      }
      flags[0] = next[0], flags[1] = next[1];
    } while (++step < place.steps());
    place.write_state(in.h, h), place.write_state(CELL == LSTM ? in.c : nullptr, c);
    if (!TRAINING && in.carried_states) each_carried([](float& state, float& carried) { carried = state; });
  }
};
