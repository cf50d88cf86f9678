// From sums to what a pass stores.

// A row of results comes from this many rows of sums.
constexpr unsigned POOLED_ROWS = PASS == FORWARD ? PLACES : 1, RESULT_ROWS = M / POOLED_ROWS;
constexpr bool RESULT_FLIPPED = PASS == DATA ? X_FLIPPED : PASS == WEIGHTS && W_FLIPPED;
constexpr int RESULT_RUN = N % 4 || RESULT_FLIPPED ? 1 : 4;
static_assert(POOLED_ROWS == 1 || SPLITS == 1, "a maximum needs whole sums");

DEVICE wide* partial_sum(const Arguments& a, unsigned split, unsigned index) {
  return a.partial_sums + ((int64)split * GROUPS + group()) * (M * N) + index;
}

template <int RUN>
DEVICE void write_result(const Arguments& a, unsigned row, unsigned n, Pack<wide, RUN> sums,
                         Pack<unsigned char, RUN> winners) {
  const unsigned column = group() * N + n, offset = RESULT_FLIPPED ? n * M + row : row * (GROUPS * N) + column;
  const auto bias = load_if<RUN>(PASS == FORWARD && BIAS, a.bias, column);
  const auto residual = load_if<RUN>(ADDS, a.residual, offset);
  Pack<value, RUN> values;
  UNROLL
  for (int i = 0; i < RUN; ++i) {
    if (ADDS) sums.at[i] += widen(residual.get(i));
    values.at[i] = narrow(PASS == FORWARD ? activate<ACTIVATION>(sums.at[i] + widen(bias.get(i))) : sums.at[i]);
    if (ACTIVATION == ACT_RELU && !(widen(values.at[i]) > 0)) winners.at[i] = NO_PLACE;
  }
  const bool is_bias = PASS == WEIGHTS && BIAS && row == COLUMNS;
  *(Pack<value, RUN>*)(is_bias ? a.dbias + column : a.result + offset) = values;
  if (POOLED_ROWS > 1 && a.winners) *(Pack<unsigned char, RUN>*)(a.winners + offset) = winners;
}

// `sums_at(place)` gives the sums at each place of the row's pooling window. No activation that is fused before
// pooling falls as its input rises, so the maximum is taken first.
template <int RUN, class SumsAt>
DEVICE void deliver(const Arguments& a, unsigned row, unsigned n, SumsAt sums_at) {
  Pack<wide, RUN> best = sums_at(0);
  Pack<unsigned char, RUN> winners = {};
  UNROLL
  for (unsigned place = 1; place < POOLED_ROWS; ++place) {
    const Pack<wide, RUN> sums = sums_at(place);
    UNROLL
    for (int i = 0; i < RUN; ++i)
      if (sums.at[i] > best.at[i] || sums.at[i] != sums.at[i]) best.at[i] = sums.at[i], winners.at[i] = place;
  }
  if constexpr (SPLITS > 1) *(Pack<wide, RUN>*)partial_sum(a, blockIdx.y, row * N + n) = best;
  else write_result<RUN>(a, row, n, best, winners);
}
