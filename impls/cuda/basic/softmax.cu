// Softmax along rows. A row belongs to blockDim.x threads, a power of two, which meet by shuffles and, if they are more
// than a warp, through shared memory. Later passes over the row find it in the cache.
#include "packs.cuh"

// Every thread of the block must call it, and gets the result for its own row.
template <class Join>
DEVICE wide over_row(wide x, Join join) {
  for (int reach = min(blockDim.x, 32u) / 2; reach; reach /= 2) x = join(x, __shfl_xor_sync(~0u, x, reach));
  if (blockDim.x <= 32) return x;
  __shared__ wide board[THREADS / 32];
  wide* const warps = board + threadIdx.y * blockDim.x / 32;
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
  __syncthreads();
  x = warps[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp) x = join(x, warps[warp]);
  __syncthreads();
  return x;
}

DEVICE wide row_sum(wide x) {
  return over_row(x, [](wide a, wide b) { return a + b; });
}

// Calls f(place) for the thread's packs, of which it has none past the last row.
template <class F>
DEVICE void each_pack(int64 rows, unsigned packs, F f) {
  const int64 row = (int64)blockIdx.x * blockDim.y + threadIdx.y;
  for (unsigned pack = row < rows ? threadIdx.x : packs; pack < packs; pack += blockDim.x) f(row * packs + pack);
}

// The row's largest value is taken off first, so that nothing overflows.
extern "C" __global__ void softmax_forward(int64 rows, unsigned packs, Pack* __restrict__ y,
                                           const Pack* __restrict__ x) {
  wide top = __uint_as_float(0xff800000), total = 0;
  each_pack(rows, packs, [&](int64 at) {
    const Pack pack = x[at];
    EACH_PLACE(k) top = max(top, pack[k]);
  });
  top = over_row(top, [](wide a, wide b) { return max(a, b); });
  each_pack(rows, packs, [&](int64 at) {
    const Pack pack = x[at];
    EACH_PLACE(k) total += exp(pack[k] - top);
  });
  const wide share = 1 / row_sum(total);
  each_pack(rows, packs, [&](int64 at) {
    const Pack pack = x[at];
    y[at] = pack_of([&](int k) { return exp(pack[k] - top) * share; });
  });
}

extern "C" __global__ void softmax_backward(int64 rows, unsigned packs, Pack* __restrict__ dx,
                                            const Pack* __restrict__ dy, const Pack* __restrict__ y) {
  wide mean = 0;
  each_pack(rows, packs, [&](int64 at) {
    const Pack given = dy[at], share = y[at];
    EACH_PLACE(k) mean += given[k] * share[k];
  });
  mean = row_sum(mean);
  each_pack(rows, packs, [&](int64 at) {
    const Pack given = dy[at], share = y[at];
    dx[at] = pack_of([&](int k) { return share[k] * (given[k] - mean); });
  });
}
