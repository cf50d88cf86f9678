// The backward pass of one lane. `a` is the input's term of a gate, `b` is the state's, and a leading d means the
// loss's gradient, as in cells.cuh.
//
// A block multiplies only the db that it has computed itself, so the operands never leave its registers. That gives a
// part of dh for every unit, and the parts travel, rounded to the layer's type. Sending db to every block would move
// GATES / 2 times as many bytes.

// The biases' gradients. A sum for each of a lane's units would take too many registers, so at each step the lanes that
// own the same units add up their terms, and each keeps one unit of each run.
class BiasSums {
  float sums[RUNS][BIAS_GATES] = {};

 public:
  DEVICE void add(int run, int gate, float (&terms)[RUN]) {
    UNROLL
    for (int reach = 1; reach < RUN; reach *= 2) {
      const bool upper = threadIdx.x / 4 & reach;
      UNROLL
      for (int i = 0; i < RUN; i += 2 * reach) {
        const float low = terms[i], high = terms[i + reach];
        terms[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, 4 * reach);
      }
    }
    sums[run][gate] += terms[0];
  }

  // `part` is (BIAS_GATES, H), and is this warp's alone.
  DEVICE void write(float* part) const {
    UNROLL
    for (int i = 0; i < RUNS * BIAS_GATES; ++i) {
      float sum = sums[i % RUNS][i / RUNS];
      UNROLL
      for (int reach = RUN; reach < 8; reach *= 2) sum += __shfl_xor_sync(~0u, sum, 4 * reach);
      const unsigned group = threadIdx.x % 32 / 4;
      const unsigned unit = blockIdx.x * UNITS + unit_of(i % RUNS * RUN + group, threadIdx.x % 4);
      if (group < RUN && unit < HIDDEN) part[i / RUNS * HIDDEN + unit] = sum;
    }
  }
};

class Pass {
  // What a cell reads at each step. A cell of one gate finds that gate in y.
  static constexpr int DY = GATES, SAVED = GATES + 1, OLD_H = GATES + 2;
  static constexpr int READS = CELL == GRU ? OLD_H + 1 : CELL == LSTM ? SAVED + 1 : DY + 1;

  const Arguments& in;
  const Place& place;
  const Exchange exchange;
  float dh[2][OWN], dc[2][OWN];
  BiasSums dbias;
  unsigned flags[2];
  // A step works on run i / 2 of sequence i % 2, for each i in turn.
  Run read[2 * RUNS][READS];
  Words<4> operands[OPERANDS];

  // Calls `action` with the number of each thing that a run of cells reads, whether it exists, and its address.
  template <class Action>
  DEVICE void each_read(int step, int row, int run, Action action) const {
    const int t = place.time(step);
    const bool wanted = step < place.steps() && place.has(row, run);
    UNROLL
    for (int gate = 0; gate < GATES; ++gate)
      action(gate, wanted, place.in_sequence<GATES>(GATES > 1 ? in.gates : in.y, t, row, run, gate));
    action(DY, wanted, place.in_sequence(in.dy, t, row, run));
    if constexpr (GATES > 1) action(SAVED, wanted, place.in_sequence(in.saved, t, row, run));
    if constexpr (CELL == GRU && FLAGGED) {
      action(OLD_H, wanted, place.in_sequence(in.entering_h, t, row, run));
    } else if constexpr (CELL == GRU) {
      // In the padding of a reversed sequence, the step before may lie outside the array.
      const bool first = place.is_first(t, row), has_before = !first && step + 1 < place.steps();
      const value* before = place.in_sequence(in.y, place.time(step + 1), row, run);
      action(OLD_H, wanted && (has_before || (STATES && first)),
             STATES && first ? place.in_state(in.h0, row, run) : before);
    }
  }

  DEVICE void start_reading(int step, int i) {
    each_read(step, i % 2, i / 2, [&](int which, bool wanted, const value* from) {
      read[i][which] = load_global<RUN_WORDS>(wanted, from);
    });
  }

  DEVICE void read_ahead(int step) {
    UNROLL
    for (int i = 0; i < AHEAD; ++i) start_reading(step, i);
    flags[0] = place.flags(step, 0), flags[1] = place.flags(step, 1);
  }

  // Takes a run of cells back through a step. It stores their da, adds it to `bias_terms`, and gives db as operands.
  DEVICE void advance(int t, int row, int run, float (&bias_terms)[BIAS_GATES][RUN], Run (&published)[GATES]) {
    const bool active = !(flags[row] & FLAG_SKIP), reset = flags[row] & FLAG_RESET, wanted = place.has(row, run);
    const Run* const found = read[2 * run + row];
    float das[GATES][RUN], dbs[GATES][RUN];
    UNROLL
    for (int i = 0, own = run * RUN; i < RUN; ++i, ++own) {
      float gate[GATES], derivatives[DERIVATIVES], da[GATES], db[GATES];
      UNROLL
      for (int g = 0; g < GATES; ++g) gate[g] = value_in(found[g].word, i);
      const State old = {value_in(found[OLD_H % READS].word, i), value_in(found[SAVED % READS].word, i)};
      find_derivatives<Math>(gate, CELL == LSTM ? gate[1 % GATES] * old.c + gate[0] * gate[2 % GATES] : old.c, old,
                             derivatives);
      // A lane with no sequence has gathered another lane's parts, which must stay out of the biases' sums.
      const State arrived = {place.has(0) ? dh[row][own] + value_in(found[DY].word, i) : 0, dc[row][own]};
      const State direct = step_backward(derivatives, arrived, da, db);
      // No gradient crosses a reset, either directly or through the product.
      dh[row][own] = reset ? 0 : active ? direct.h : dh[row][own];
      dc[row][own] = reset ? 0 : active ? direct.c : dc[row][own];
      UNROLL
      for (int g = 0; g < GATES; ++g) das[g][i] = active ? da[g] : 0, dbs[g][i] = active ? db[g] : 0;
      UNROLL
      for (int g = 0; g < BIAS_GATES; ++g)
        bias_terms[g][i] = (row ? bias_terms[g][i] : -0.0f) + (g < GATES ? das[g % GATES][i] : dbs[GATES - 1][i]);
    }
    UNROLL
    for (int gate = 0; gate < GATES; ++gate) {
      store_global(wanted, place.in_sequence<GATES>(in.gates, t, row, run, gate), run_of(das[gate]));
      if constexpr (STATES)
        store_global(wanted && place.is_first(t, row), place.in_state<GATES>(in.dgates_at_h0, row, run, gate),
                     run_of(dbs[gate]));
      published[gate] = reset ? Run{} : run_of<true>(dbs[gate]);
    }
    if (CELL == GRU) store_global(wanted, place.in_sequence(in.saved, t, row, run), run_of(dbs[GATES - 1]));
  }

  // The runs from INDEX on, in both sequences.
  template <int INDEX>
  DEVICE void advance_from(int step) {
    Run db[2][GATES];
    float bias_terms[BIAS_GATES][RUN];
    UNROLL
    for (int row = 0; row < 2; ++row) {
      if (2 * INDEX + row + AHEAD < 2 * RUNS) start_reading(step, 2 * INDEX + row + AHEAD);
      advance(place.time(step), row, INDEX, bias_terms, db[row]);
    }
    UNROLL
    for (int gate = 0; gate < BIAS_GATES; ++gate) dbias.add(INDEX, gate, bias_terms[gate]);
    UNROLL
    for (int i = 0; i < GATES * RUN_PIECES; ++i) {
      const int gate = i / RUN_PIECES, piece = i % RUN_PIECES;
      operands[gate * PIECES + INDEX * RUN_PIECES + piece] = piece_of(db[0][gate], db[1][gate], piece);
    }
    if constexpr (INDEX + 1 < RUNS) advance_from<INDEX + 1>(step);
  }

  // Computes the parts of dh for COUNT slices, and sends them.
  template <int COUNT>
  DEVICE void scatter(int step, unsigned first) {
    Sums<COUNT * UNIT_TILES> parts = {};
    parts.template add<OPERANDS>(operands, shared_memory() + first * UNIT_TILES * TILE_BYTES, TILES);
    UNROLL
    for (int i = 0; i < COUNT * PIECES; ++i) {
      Words<4> piece;
      UNROLL
      for (int word = 0; word < 4; ++word)
        piece.word[word] = word_of(&parts.at(i / PIECES, word % 2, (i % PIECES * 2 + word / 2) * PER_WORD));
      exchange.publish(true, step, first + i / PIECES, i % PIECES, piece);
    }
  }

  // Adds up the parts in the windows from INDEX on, each while the next travels. `window` has been fetched.
  template <int INDEX>
  DEVICE void gather_from(int step, Words<4> (&window)[WINDOW]) {
    constexpr bool LAST = INDEX + 1 == Exchange::WINDOWS;
    Words<4> next[WINDOW];
    exchange.await<INDEX>(step, window);
    if constexpr (!LAST) exchange.fetch<INDEX + 1>(step, next);
    UNROLL
    for (int i = 0; i < 4 * PER_WORD * Exchange::count(INDEX); ++i) {
      const int piece = i / PER_WORD / 4, word = i / PER_WORD % 4;
      const int own = ((INDEX * WINDOW + piece) % PIECES * 2 + word / 2) * PER_WORD + i % PER_WORD;
      dh[word % 2][own] += value_in(window[piece].word + word, i % PER_WORD);
    }
    if constexpr (!LAST) gather_from<INDEX + 1>(step, next);
  }

 public:
  DEVICE Pass(const Arguments& in, const Place& place, const value*)
      : in(in), place(place), exchange(in.ring_buffer, place.has(0)) {}

  DEVICE void run() {
    place.read_state(in.dh, dh), place.read_state(CELL == LSTM ? in.dc : nullptr, dc);
    read_ahead(0);
    int step = 0;
    NO_UNROLL
    do {
      advance_from<0>(step);
      UNROLL
      for (int i = 0; i < 2 * RUNS; ++i)
        each_read(step + 1, i % 2, i / 2, [](int, bool wanted, const value* from) { prefetch(wanted, from); });
      NO_UNROLL
      for (unsigned first = 0; first + CHUNK <= SLICES; first += CHUNK) scatter<CHUNK>(step, first);
      if constexpr (SLICES % CHUNK > 0) scatter<SLICES % CHUNK>(step, SLICES - SLICES % CHUNK);
      read_ahead(step + 1);
      Words<4> window[WINDOW];
      exchange.fetch<0>(step, window);
      gather_from<0>(step, window);
    } while (++step < place.steps());
    place.write_state(in.dh0, dh), place.write_state(CELL == LSTM ? in.dc0 : nullptr, dc);
    const unsigned long long part = (place.batch_group * WARPS + threadIdx.x / 32) * DIRECTIONS + place.direction;
    dbias.write(in.dbias_partials + part * (BIAS_GATES * HIDDEN));
  }
};
