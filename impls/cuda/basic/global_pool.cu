// The maximum of each column, and the gradients of that and of the average, which is in sums.cu. See columns.cuh.
#include "columns.cuh"

// Rows count from 1, and 0 is none.
struct Maximum {
  wide best;
  int row;

  DEVICE void join(Maximum other) {
    if (other.row && (!row || (other.row < row ? !beats(best, other.best) : beats(other.best, best)))) *this = other;
  }
};

struct Store {
  value* y;
  int* rows;

  DEVICE void operator()(int64 result, Maximum maximum) const {
    y[result] = narrow(maximum.best);
    if (rows) rows[result] = maximum.row;
  }
};

extern "C" __global__ void global_max(Matrices in, Maximum* parts, const Pack* x, Store store) {
  const Strip strip(in);
  Maximum maxima[WIDTH] = {};
  strip.walk([&](int64 at) { return x[at]; },
             [&](int64 row, int64, Pack pack) {
               EACH_PLACE(k) {
                 if (!maxima[k].row || beats(pack[k], maxima[k].best)) maxima[k] = {pack[k], int(row + 1)};
               }
             });
  hand_in(in, strip, maxima, parts, store);
}

extern "C" __global__ void global_max_join(Matrices in, int count, const Maximum* parts, Store store) {
  join_parts(in, count, parts, store);
}

// Without `rows`, the gradient of an average.
extern "C" __global__ void global_pool_backward(Matrices in, Pack* dx, const Pack* dy, const int* rows) {
  const Strip strip(in);
  if (strip.idle()) return;
  const Pack given = dy[strip.result / WIDTH];
  const Pack share = pack_of([&](int k) { return rows ? given[k] : given[k] / wide(in.rows); });
  int chosen[WIDTH];
  EACH_PLACE(k) chosen[k] = rows ? rows[strip.result + k] : 0;
  strip.walk([](int64) { return 0; },
             [&](int64 row, int64 at, int) {
               Pack out;
               EACH_PLACE(k) out.at[k] = !rows || chosen[k] == int(row + 1) ? share.at[k] : value(0);
               dx[at] = out;
             });
}
