// An embedding, and its gradient without atomics, so that results repeat.
//
// Backward sorts the places by token. A thread then owns a pack of one token's row, and adds up that token's places in
// order. Whole chunks of one token are summed beforehand, so that a common token does not keep a few threads for long.
#include "packs.cuh"

// A token, over its place in the input.
typedef unsigned long long Key;

// A token outside the vocabulary gives NaN, and no gradient.
extern "C" __global__ void embedding_forward(int64 count, Pack* y, const unsigned* tokens, const Pack* table,
                                             unsigned vocabulary, unsigned packs) {
  EACH(i, count) {
    const unsigned token = tokens[unsigned(i) / packs];
    Pack found = pack_of([](int) { return __uint_as_float(0x7fc00000); });
    if (token < vocabulary) found = table[token * packs + unsigned(i) % packs];
    y[i] = found;
  }
}

// A block sorts a run of THREADS keys: each thread counts those below its own.
extern "C" __global__ void sort_runs(int64 count, Key* keys, const unsigned* tokens) {
  __shared__ Key run[THREADS];
  const int64 start = (int64)blockIdx.x * THREADS, place = start + threadIdx.x;
  const Key own = run[threadIdx.x] = place < count ? Key(tokens[place]) << 32 | place : ~Key(0);
  __syncthreads();
  int rank = 0;
  for (int other = 0; other < THREADS; ++other) rank += run[other] < own;
  if (place < count) keys[start + rank] = own;
}

// The first place from `low` to `high` whose key is not below this one.
DEVICE unsigned search(const Key* keys, unsigned low, unsigned high, Key key) {
  while (low < high) {
    const unsigned middle = (low + high) / 2;
    if (keys[middle] < key) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Merges sorted runs in pairs. Their length is a power of two.
extern "C" __global__ void merge_runs(int64 count, Key* merged, const Key* keys, int64 length) {
  EACH(i, count) {
    const int64 own = i & -length, other = min(own ^ length, count);
    const int64 below = search(keys, other, min(other + length, count), keys[i]) - other;
    merged[(own & ~length) + (i - own) + below] = keys[i];
  }
}

DEVICE void add_rows(wide (&sum)[WIDTH], const Key* keys, unsigned first, unsigned end, const Pack* column,
                     unsigned packs) {
#pragma unroll 4
  for (unsigned at = first; at < end; ++at) {
    const Pack given = column[unsigned(keys[at]) * packs];
    EACH_PLACE(k) sum[k] += given[k];
  }
}

extern "C" __global__ void sum_chunks(int64 count, PackOf<wide>* chunks, const Key* keys, const Pack* dy,
                                      unsigned packs) {
  EACH(i, count) {
    const unsigned first = unsigned(i) / packs * CHUNK;
    if (keys[first] >> 32 != keys[first + CHUNK - 1] >> 32) continue;
    PackOf<wide> sum = {};
    add_rows(sum.at, keys, first, first + CHUNK, dy + unsigned(i) % packs, packs);
    chunks[i] = sum;
  }
}

extern "C" __global__ void embedding_backward(int64 count, Pack* dtable, const PackOf<wide>* chunks, const Key* keys,
                                              const Pack* dy, unsigned places, unsigned packs) {
  EACH(i, count) {
    const unsigned token = unsigned(i) / packs, pack = unsigned(i) % packs;
    const unsigned first = search(keys, 0, places, Key(token) << 32);
    wide sum[WIDTH] = {};
    if (first < places && keys[first] >> 32 == token) {
      const unsigned end = search(keys, first, places, Key(token + 1) << 32);
      const unsigned head = min((first + CHUNK - 1) / CHUNK * CHUNK, end), tail = max(end / CHUNK * CHUNK, head);
      add_rows(sum, keys, first, head, dy + pack, packs);
#pragma unroll 4
      for (unsigned chunk = head / CHUNK; chunk < tail / CHUNK; ++chunk) {
        const PackOf<wide> part = chunks[chunk * packs + pack];
        EACH_PLACE(k) sum[k] += part.at[k];
      }
      add_rows(sum, keys, tail, end, dy + pack, packs);
    }
    dtable[i] = pack_of([&](int k) { return sum[k]; });
  }
}
