// What a persistent kernel is given. `Buffers` in launch.py has the pointers in the same order. In the shapes, T is
// steps, B is batch, D is DIRECTIONS, G is GATES and H is HIDDEN. All arrays are contiguous. `a` and `b` are the
// input's and the state's terms of a gate, as in cells.cuh.
struct Arguments {
  int64 steps, batch;
  // A large batch takes several launches. This is the first group of blocks in this one.
  int64 first_group;
  // On the global route, the cycles between this block's publishing and its first poll, or -1 to poll at once.
  int64 poll_delay;
  // A launch may take only a piece of the sequence, in a wavefront or so that inference need hold only a piece's gates.
  // These are the piece's first step in each direction, which apply to `y`, `entering_h`, `lengths` and `step_flags`.
  // `gates`, `saved` and `dy` begin at the piece.
  int64 forward_start, reverse_start;
  int64 resumes;  // whether the states come from `carried_states`, and `dbias_partials` are added to

  const value* recurrent_weights;  // (D, G * H, H)
  const value* input_bias;         // (D, G * H), or null
  const value* recurrent_bias;     // (D, G * H), or null
  const int* lengths;              // (B): the steps of each sequence. Read only if VARIABLE
  // (T, B), read only if FLAGGED. With FLAG_RESET the state is zero on entering the step. With FLAG_SKIP the state then
  // stands still and the output is zero. Padding is marked as skipped, so FLAGGED and VARIABLE never come together.
  const int* step_flags;
  // (T, B, D, G, H), reused in place. It comes with x W. In training the forward pass overwrites that with the
  // activated gates, and the backward pass overwrites those with da.
  value* gates;
  // (T, B, D, H): saved for backward, in training only. For an LSTM it is the c that entered the step. For a GRU it is
  // the candidate gate's b, which the backward pass overwrites with its gradient.
  value* saved;
  // (T, B, D, H): the h that entered each step, saved for backward if FLAGGED. Otherwise it is the neighbouring y.
  value* entering_h;
  value* y;                   // (T, B, D, H): the output, which is zero past a sequence's length
  const value *h0, *c0;       // (D, B, H): the initial states, or null for zeros
  value *h, *c;               // (D, B, H): the final states, or null if not wanted
  const value *dy, *dh, *dc;  // the gradients of y, h and c. The last two may be null for zeros
  value *dh0, *dc0;           // the gradients of h0 and c0, or null if not wanted
  // (D, B, G * H): db at the step that h0 entered, from which the host computes h0's share of the weights' gradient.
  // Written only if STATES.
  value* dgates_at_h0;
  // (parts, D, BIAS_GATES, H): the biases' gradients as each cell summed them over time, with a part for each row of
  // each group. `rnn_bias_gradients` adds the parts.
  float* dbias_partials;
  float* carried_states;  // (D, B, 2, H): h and c or their gradients between pieces, unrounded, or null
  char* ring_buffer;      // on the global route, what the blocks exchange the vector through (vector.cuh)
};

// A GRU's two biases have different gradients in the candidate gate, so that one is summed twice.
constexpr int BIAS_GATES = CELL == GRU ? 4 : GATES;
