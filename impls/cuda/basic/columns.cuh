// Work down the columns of (groups, rows, columns) arrays.
//
// A thread owns one pack of columns, and takes every so many rows. A block is some packs across and some rows down, and
// the grid is (groups * blocks across, parts). To reduce, the threads' sums meet in a tree in shared memory. With one
// part that is the result, and otherwise a second kernel joins the parts. Every order is fixed, so results repeat.
//
// A `Sum` is a struct that is empty when zeroed, and has `join`.
#include "packs.cuh"

struct Matrices {
  int64 groups, rows, packs;
};

struct Total {
  wide total;
  DEVICE void join(Total other) { total += other.total; }
};

struct Strip {
  // `column` counts within a group and `result` through all of them. `top` is the place of the pack in row 0.
  int64 column, result, top, packs, rows;

  DEVICE Strip(Matrices in) : packs(in.packs) {
    const unsigned across = unsigned(in.packs + blockDim.x - 1) / blockDim.x, group = blockIdx.x / across;
    const unsigned pack = blockIdx.x % across * blockDim.x + threadIdx.x;
    column = (int64)pack * WIDTH, result = group * packs * WIDTH + column, top = group * in.rows * packs + pack;
    rows = pack < packs ? in.rows : 0;
  }

  DEVICE int64 first_row() const { return blockIdx.y * blockDim.y + threadIdx.y; }
  DEVICE bool idle() const { return first_row() >= rows; }

  // Calls use(row, place, load(place)) for the thread's rows, in order. Several loads are under way at a time.
  template <class Load, class Use>
  DEVICE void walk(Load load, Use use) const {
    constexpr int AT_ONCE = 4;
    const int64 step = gridDim.y * blockDim.y;
    for (int64 first = first_row(); first < rows; first += AT_ONCE * step) {
      decltype(load(top)) held[AT_ONCE];
      // Past the end the last row is read again, so that no load waits for a branch.
      UNROLL
      for (int i = 0; i < AT_ONCE; ++i) held[i] = load(top + min(first + i * step, rows - 1) * packs);
      UNROLL
      for (int i = 0; i < AT_ONCE; ++i)
        if (const int64 row = first + i * step; row < rows) use(row, top + row * packs, held[i]);
    }
  }
};

// The threads of the block's first row get the sums of all its rows.
template <class Sum, int COUNT>
DEVICE void join_rows(Sum (&sums)[COUNT]) {
  __shared__ Sum board[COUNT][THREADS];
  const unsigned own = threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned left = blockDim.y; left > 1;) {
    const unsigned half = (left + 1) / 2;
    if (threadIdx.y >= half && threadIdx.y < left) {
      UNROLL
      for (int k = 0; k < COUNT; ++k) board[k][own] = sums[k];
    }
    // Each place is written once, so one barrier a round is enough.
    __syncthreads();
    if (threadIdx.y + half < left) {
      UNROLL
      for (int k = 0; k < COUNT; ++k) sums[k].join(board[k][own + half * blockDim.x]);
    }
    left = half;
  }
}

// The end of the first kernel. finish(result, sum) is called once for each column of each group, here or in join_parts.
template <class Sum, class Finish>
DEVICE void hand_in(Matrices in, const Strip& strip, Sum (&sums)[WIDTH], Sum* parts, Finish finish) {
  join_rows(sums);
  if (threadIdx.y || !strip.rows) return;
  EACH_PLACE(k) {
    if (gridDim.y == 1) finish(strip.result + k, sums[k]);
    else parts[blockIdx.y * in.groups * in.packs * WIDTH + strip.result + k] = sums[k];
  }
}

template <class Sum, class Finish>
DEVICE void join_parts(Matrices in, int count, const Sum* parts, Finish finish) {
  const int64 results = in.groups * in.packs * WIDTH, result = (int64)blockIdx.x * blockDim.x + threadIdx.x;
  Sum sum[1] = {};
  if (result < results) {
#pragma unroll 4
    for (int part = threadIdx.y; part < count; part += blockDim.y) sum[0].join(parts[part * results + result]);
  }
  join_rows(sum);
  if (threadIdx.y == 0 && result < results) finish(result, sum[0]);
}
