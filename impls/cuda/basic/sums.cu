// The sums of columns, times a scale: a bias's gradient, or a global average. See columns.cuh.
#include "columns.cuh"

struct Store {
  value* out;
  wide scale;
  DEVICE void operator()(int64 result, Total sum) const { out[result] = narrow(sum.total * scale); }
};

extern "C" __global__ void column_sums(Matrices in, Total* parts, const Pack* x, value* out, double scale) {
  const Strip strip(in);
  Total sums[WIDTH] = {};
  strip.walk([&](int64 at) { return x[at]; },
             [&](int64, int64, Pack pack) {
               EACH_PLACE(k) sums[k].total += pack[k];
             });
  hand_in(in, strip, sums, parts, Store{out, wide(scale)});
}

extern "C" __global__ void column_sums_join(Matrices in, int count, const Total* parts, value* out, double scale) {
  join_parts(in, count, parts, Store{out, wide(scale)});
}
