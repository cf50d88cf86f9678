// The pointwise half of a step: what one cell (one hidden unit of one sequence) reads, computes and writes, in the
// forward and in the backward pass. The formulas themselves are in cells.cuh. There and here, `a` is the input's term
// of a gate (x W + bias), `b` is the state's term (h R + bias), and a leading d means the loss's gradient.

// Addressing that both passes share. An object stands for one cell in each chunk: the same hidden unit, in sequences
// that lie ROWS apart.
class Cell {
 protected:
  const Arguments& in;
  const unsigned direction = (unsigned(in.first_group) + blockIdx.y) % DIRECTIONS;
  const int steps = in.steps;
  unsigned first_row, unit;
  int rows_left;
  value *gates, *saved, *y;  // at this cell's place in the first step and chunk

  DEVICE Cell(const Arguments& in, unsigned cell) : in(in) {
    first_row = in_register((unsigned(in.first_group) + blockIdx.y) / DIRECTIONS * CHUNKS * ROWS + cell / UNITS);
    unit = in_register(cell < CELLS ? blockIdx.x * UNITS + cell % UNITS : HIDDEN);
    rows_left = in_register(unsigned(unit < HIDDEN ? in.batch - first_row : 0));
    gates = own<GATES>(in.gates), saved = own(in.saved), y = own(along(in.y, place(start(), 0)));
  }

  DEVICE int start() const { return !IN_PIECES ? 0 : direction ? in.reverse_start : in.forward_start; }

  DEVICE unsigned row(unsigned chunk) const { return first_row + chunk * ROWS; }
  DEVICE bool exists(unsigned chunk) const { return int(chunk * ROWS) < rows_left; }
  DEVICE int length(unsigned chunk) const {
    return VARIABLE && exists(chunk) ? __ldg(in.lengths + row(chunk)) - start() : steps;
  }
  DEVICE int time(int step) const { return direction == BACKWARD ? step : steps - 1 - step; }

  // How many rows lie before a step's chunk. The host keeps their count within 32 bits.
  DEVICE unsigned place(int t, unsigned chunk) const { return t * unsigned(in.batch) + chunk * ROWS; }
  DEVICE unsigned state_place(unsigned chunk) const { return direction * unsigned(in.batch) + row(chunk); }

  template <int PARTS = 1, class T>
  DEVICE T* at(T* sequence, unsigned place) const {
    return sequence + ((unsigned long long)place * (PARTS * HIDDEN) + unit);
  }

  template <int PARTS = 1, class T>
  DEVICE T* own(T* sequence) const {
    return in_register(at<PARTS>(sequence, first_row * DIRECTIONS + direction));
  }

  template <int PARTS = 1, class T>
  static DEVICE T* along(T* own, unsigned place) {
    return own + (unsigned long long)place * (DIRECTIONS * PARTS * HIDDEN);
  }

  DEVICE State read_state(const value* h, const value* c, unsigned chunk) const {
    if (!exists(chunk)) return {};
    return {h ? widen(*at(h, state_place(chunk))) : 0, CELL == LSTM && c ? widen(*at(c, state_place(chunk))) : 0};
  }

  DEVICE void write_state(value* h, value* c, unsigned chunk, State state) const {
    if (exists(chunk) && h) *at(h, state_place(chunk)) = narrow(state.h);
    if (exists(chunk) && CELL == LSTM && c) *at(c, state_place(chunk)) = narrow(state.c);
  }

  // The state that a launch begins with, which in a later piece is the one that the piece before has left.
  DEVICE State first_state(const value* h, const value* c, unsigned chunk) const {
    if (!IN_PIECES || !in.resumes || !exists(chunk)) return read_state(h, c, chunk);
    const float* carried = at<2>(in.carried_states, state_place(chunk));
    return {carried[0], CELL == LSTM ? carried[HIDDEN] : 0};
  }

  DEVICE void leave_state(value* h, value* c, unsigned chunk, State state) const {
    write_state(h, c, chunk, state);
    if (!IN_PIECES || !in.carried_states || !exists(chunk)) return;
    float* carried = at<2>(in.carried_states, state_place(chunk));
    carried[0] = state.h;
    if (CELL == LSTM) carried[HIDDEN] = state.c;
  }

  // It has y's shape, so this needs no pointer of its own in a register.
  DEVICE value* entering_h(unsigned place) const { return along(y, place) + (in.entering_h - in.y); }

 public:
  DEVICE unsigned own_unit() const { return unit; }

  // Whether a turn works on a step of a sequence. A backward turn works on the step after its own number.
  DEVICE bool has_step(Turn turn) const { return exists(turn.chunk) && turn.step + BACKWARD < steps; }
  DEVICE const int* flags_of(Turn turn) const {
    return in.step_flags + (place(start() + time(turn.step + BACKWARD), turn.chunk) + first_row);
  }
};

// Both passes define a PassCell with these methods. Only `advance` is on the critical path between two products.
//   each_input   names what a turn reads from global memory, each as a pointer and a constant offset
//   prepare      works out what it can before the sums have come
//   advance      takes the sums, and gives the new state and the values for the vector
//   store        writes to global memory

#if !BACKWARD

class PassCell : public Cell {
  float bias[GATES] = {}, candidate_bias = 0, a[GATES], to_save, old_h;
  bool active, reset;

 public:
  static constexpr int FIRST_STEP = 0;

  DEVICE PassCell(const Arguments& in, unsigned cell) : Cell(in, cell) {
    if (unit >= HIDDEN) return;
    UNROLL
    for (int gate = 0; gate < GATES; ++gate) {
      if (in.input_bias) bias[gate] = widen(*at(in.input_bias, direction * GATES + gate));
      if (in.recurrent_bias)
        (CELL == GRU && gate == 2 ? candidate_bias : bias[gate]) +=
            widen(*at(in.recurrent_bias, direction * GATES + gate));
    }
  }

  DEVICE State initial(unsigned chunk) const { return first_state(in.h0, in.c0, chunk); }

  template <class Action>
  DEVICE void each_input(Turn turn, Action action) const {
    const value* from = along<GATES>(gates, place(time(turn.step), turn.chunk));
    UNROLL
    for (int gate = 0; gate < GATES; ++gate) action(gate, from, gate * HIDDEN, has_step(turn));
  }

  DEVICE void prepare(Turn turn, const float (&inputs)[INPUTS], unsigned flags, State) {
    UNROLL
    for (int gate = 0; gate < GATES; ++gate) settle(a[gate] = inputs[gate] + bias[gate]);
    active = (!VARIABLE || time(turn.step) < length(turn.chunk)) && !(flags & FLAG_SKIP);
    reset = flags & FLAG_RESET;
  }

  DEVICE State advance(float (&b)[SUMS_PER_CELL], State old, float (&published)[VALUES_PER_CELL]) {
    // The product with a state of zero is zero. So a reset drops the sums, and the product warps need not know of it.
    UNROLL
    for (int gate = 0; gate < GATES; ++gate) b[gate] = reset ? 0 : b[gate];
    old = reset ? State{} : old;
    old_h = old.h;
    if (CELL == GRU) b[GATES - 1] += candidate_bias;
    const State stepped = step_forward<Math>(a, b, old), state = active ? stepped : old;
    to_save = CELL == LSTM ? old.c : b[GATES - 1];
    published[0] = state.h;
    return state;
  }

  DEVICE void store(Turn turn, State state) const {
    if (!exists(turn.chunk)) return;
    const unsigned here = place(time(turn.step), turn.chunk);
    __stwb(along(y, here), narrow(active ? state.h : 0));
    if (TRAINING && FLAGGED) __stwb(entering_h(here), narrow(old_h));
    if (TRAINING && GATES > 1) {
      UNROLL
      for (int gate = 0; gate < GATES; ++gate) __stwb(along<GATES>(gates, here) + gate * HIDDEN, narrow(a[gate]));
      __stwb(along(saved, here), narrow(to_save));
    }
  }

  DEVICE void finish(unsigned chunk, State state) const { leave_state(in.h, in.c, chunk, state); }
};

#else

// The sums of turn s serve step s + 1. So there is a turn -1 with no sums, and the last turn only adds its sums.
class PassCell : public Cell {
  static constexpr int DY = GATES, SAVED = GATES + 1, OLD_H = GATES + 2;
  const value* const dy = own(in.dy);
  float dbias_partials[BIAS_GATES] = {}, derivatives[DERIVATIVES], incoming, da[GATES], db[GATES];
  bool active, reset;

  DEVICE bool is_first(int t, unsigned chunk) const { return t == (direction ? length(chunk) - 1 : -start()); }
  DEVICE bool is_active(Turn turn) const {
    return has_step(turn) && (!VARIABLE || time(turn.step + 1) < length(turn.chunk));
  }

 public:
  static constexpr int FIRST_STEP = -1;

  DEVICE PassCell(const Arguments& in, unsigned cell) : Cell(in, cell) {}

  DEVICE State initial(unsigned chunk) const { return first_state(in.dh, in.dc, chunk); }

  template <class Action>
  DEVICE void each_input(Turn turn, Action action) const {
    const int t = time(turn.step + 1);
    const unsigned here = place(t, turn.chunk);
    const bool wanted = is_active(turn);
    const value* from = GATES > 1 ? along<GATES>(gates, here) : along(y, here);
    UNROLL
    for (int gate = 0; gate < GATES; ++gate) action(gate, from, gate * HIDDEN, wanted);
    action(DY, along(dy, here), 0, wanted);
    if constexpr (GATES > 1) action(SAVED, along(saved, here), 0, wanted);
    if constexpr (CELL == GRU && FLAGGED) {
      action(OLD_H, entering_h(here), 0, wanted);
    } else if constexpr (CELL == GRU) {
      const bool first = is_first(t, turn.chunk);
      // In a piece, which has only the forward direction, it may lie before the piece's first step.
      const value* before = IN_PIECES ? along(y, here) - in.batch * HIDDEN
                                      : along(y, place(direction ? t + 1 : t - 1, turn.chunk));
      action(OLD_H, STATES && first ? at(in.h0, state_place(turn.chunk)) : before, 0, wanted && (STATES || !first));
    }
  }

  DEVICE void prepare(Turn turn, const float (&inputs)[INPUTS], unsigned flags, State carried) {
    float gate[GATES];
    UNROLL
    for (int i = 0; i < GATES; ++i) gate[i] = inputs[i];
    const bool from_zero = !STATES && !FLAGGED && is_first(time(turn.step + 1), turn.chunk);
    const State old = {CELL == GRU && !from_zero ? inputs[OLD_H % INPUTS] : 0, inputs[SAVED % INPUTS]};
    find_derivatives<Math>(gate, CELL == LSTM ? gate[1 % GATES] * old.c + gate[0] * gate[2 % GATES] : old.c, old,
                           derivatives);
    UNROLL
    for (int i = 0; i < DERIVATIVES; ++i) settle(derivatives[i]);
    active = is_active(turn) && !(flags & FLAG_SKIP);
    reset = flags & FLAG_RESET;
    settle(incoming = carried.h + (active ? inputs[DY] : 0));
  }

  DEVICE State advance(float (&sum)[SUMS_PER_CELL], State carried, float (&published)[VALUES_PER_CELL]) {
    const State arrived = {incoming + sum[0], carried.c}, direct = step_backward(derivatives, arrived, da, db);
    UNROLL
    for (int i = 0; i < GATES; ++i) da[i] = active ? da[i] : 0, published[i] = db[i] = active ? db[i] : 0;
    if (!reset) return active ? direct : arrived;
    // No gradient crosses a reset, either directly or through the product.
    UNROLL
    for (int i = 0; i < GATES; ++i) published[i] = 0;
    return {};
  }

  DEVICE void store(Turn turn, State) {
    UNROLL
    for (int i = 0; i < GATES; ++i) dbias_partials[i] += da[i];
    if (CELL == GRU) dbias_partials[BIAS_GATES - 1] += db[GATES - 1];
    if (!exists(turn.chunk) || turn.step + 1 == steps) return;
    const int t = time(turn.step + 1);
    const unsigned here = place(t, turn.chunk);
    UNROLL
    for (int i = 0; i < GATES; ++i) __stwb(along<GATES>(gates, here) + i * HIDDEN, narrow(da[i]));
    if (CELL == GRU) __stwb(along(saved, here), narrow(db[GATES - 1]));
    if (STATES && is_first(t, turn.chunk)) {
      UNROLL
      for (int i = 0; i < GATES; ++i) at<GATES>(in.dgates_at_h0, state_place(turn.chunk))[i * HIDDEN] = narrow(db[i]);
    }
  }

  DEVICE void finish(unsigned chunk, State gradient) const {
    leave_state(in.dh0, in.dc0, chunk, gradient);
    if (chunk > 0 || unit >= HIDDEN) return;
    const unsigned part = first_row / (CHUNKS * ROWS) * ROWS + first_row % ROWS;
    UNROLL
    for (int i = 0; i < BIAS_GATES; ++i) {
      float& sum = at<BIAS_GATES>(in.dbias_partials, part * DIRECTIONS + direction)[i * HIDDEN];
      sum = IN_PIECES && in.resumes ? sum + dbias_partials[i] : dbias_partials[i];
    }
  }
};

#endif
