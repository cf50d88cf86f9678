// Each pass as result[m][n] = sum over k of left(m, k) * right(n, k), and where those values lie.
//
//   PASS      m                     n         k
//   FORWARD   output pixel          filter    (tap, channel)
//   DATA      input pixel           channel   (tap, filter)
//   WEIGHTS   (tap, channel), bias  filter    output pixel
//
// `ConvLaunch.defines` in op.py sets PASS and VERSION, and defines the names of their values.
// Output pixels are counted one pooling window after another. A dense layer is a 1 x 1 convolution of 1 x 1 images.
// An operand's `fetch` only starts loads, of RUN neighbouring values, and gives zeros outside. `finish` does the rest.
#define UNROLL _Pragma("unroll")

constexpr unsigned GROUP_CHANNELS = CHANNELS / GROUPS, GROUP_FILTERS = FILTERS / GROUPS, TAPS = TAPS_H * TAPS_W;
constexpr unsigned COLUMNS = TAPS * GROUP_CHANNELS, PLACES = POOL_H * POOL_W;
constexpr unsigned POOLED_H = OUT_H / POOL_H, POOLED_W = OUT_W / POOL_W;
constexpr unsigned PIXELS = IMAGES * POOLED_H * POOLED_W * PLACES;
constexpr unsigned M = PASS == FORWARD ? PIXELS : PASS == DATA ? IMAGES * HEIGHT * WIDTH : COLUMNS + BIAS;
constexpr unsigned N = PASS == DATA ? GROUP_CHANNELS : GROUP_FILTERS;
constexpr unsigned K = PASS == FORWARD ? COLUMNS : PASS == DATA ? TAPS * GROUP_FILTERS : PIXELS;

// After a ReLU, a window whose maximum is zero has no winner. That spares the backward passes from reading y.
constexpr unsigned char NO_PLACE = 255;
constexpr bool READS_Y = ACTIVATION != ACT_LINEAR && !(ACTIVATION == ACT_RELU && PLACES > 1);
// A forward pass takes no derivative, and so may have an activation whose derivative needs its input.
constexpr int DERIVED = PASS == FORWARD ? ACT_LINEAR : ACTIVATION;

struct Arguments {
  const value *x, *kernel, *bias, *y, *dy;
  unsigned char* winners;
  value *result, *dbias;
  wide* partial_sums;
  const value* residual;
};

template <class T, int RUN>
struct alignas(sizeof(T) * RUN < 16 ? sizeof(T) * RUN : 16) Pack {
  T at[RUN];
};

template <int RUN, class T>
DEVICE Pack<T, RUN> load(const T* from) {
  return *(const Pack<T, RUN>*)from;
}

// Small values stay together in words. The compiler would part them as they arrive, and so wait for the load.
template <class T, int RUN, bool IN_WORDS = sizeof(T) < 4 && sizeof(T) * RUN >= 4>
struct Run : Pack<T, RUN> {
  DEVICE T get(int i) const { return this->at[i]; }
  DEVICE void set(int i, T x) { this->at[i] = x; }
};
template <class T, int RUN>
struct Run<T, RUN, true> : Pack<unsigned, RUN * sizeof(T) / 4> {
  static constexpr unsigned BITS = 8 * sizeof(T), EACH_WORD = 32 / BITS, MASK = (1u << BITS) - 1;
  DEVICE T get(int i) const { return this->at[i / EACH_WORD] >> i % EACH_WORD * BITS & MASK; }
  DEVICE void set(int i, T x) {
    const unsigned shift = i % EACH_WORD * BITS;
    this->at[i / EACH_WORD] = (this->at[i / EACH_WORD] & ~(MASK << shift)) | unsigned(x) << shift;
  }
};

template <int RUN, class T>
DEVICE Run<T, RUN> load_if(bool wanted, const T* from, unsigned offset) {
  Run<T, RUN> values = {};
  if (wanted) values = *(const Run<T, RUN>*)(from + offset);
  return values;
}

DEVICE unsigned group() { return GROUPS > 1 ? blockIdx.z : 0; }

// The input that a (tap, channel) meets at an output pixel. One more column, of ones, gives the bias's gradient.
template <int RUN>
DEVICE Run<value, RUN> fetch_input(const Arguments& a, unsigned pixel, unsigned column) {
  const unsigned window = pixel / PLACES, place = pixel % PLACES, tap = column / GROUP_CHANNELS;
  const unsigned image = window / (POOLED_H * POOLED_W), within = window % (POOLED_H * POOLED_W);
  const unsigned top = (within / POOLED_W * POOL_H + place / POOL_W) * STRIDE_H - TOP;
  const unsigned left = (within % POOLED_W * POOL_W + place % POOL_W) * STRIDE_W - LEFT;
  const unsigned down = tap / TAPS_W * DILATION_H, across = tap % TAPS_W * DILATION_W;
  // In two parts, so that the part that a loop leaves alone is worked out once.
  const unsigned corner = ((image * HEIGHT + top) * WIDTH + left) * CHANNELS + group() * GROUP_CHANNELS;
  const unsigned offset = corner + ((down * WIDTH + across) * CHANNELS + column % GROUP_CHANNELS);
  const bool inside = pixel < PIXELS && column < COLUMNS && top + down < HEIGHT && left + across < WIDTH;
  auto values = load_if<RUN>(inside, a.x, X_FLIPPED ? column * PIXELS + pixel : offset);
  if (PASS == WEIGHTS && BIAS && column == COLUMNS) values.set(0, narrow(1));
  return values;
}

template <int RUN>
DEVICE Run<value, RUN> fetch_weights(const Arguments& a, bool inside, unsigned column, unsigned filter) {
  return load_if<RUN>(inside, a.kernel,
                      W_FLIPPED ? filter * COLUMNS + column : column * FILTERS + group() * GROUP_FILTERS + filter);
}

// The gradient of the convolution's own output, from that of the activation's or the pooling's.
template <int RUN>
struct Gradient {
  Run<value, RUN> dy, y;
  Run<unsigned char, RUN> winners;
  unsigned place;

  static DEVICE Gradient fetch(const Arguments& a, bool inside, unsigned window, unsigned place, unsigned filter) {
    const unsigned offset = window * FILTERS + group() * GROUP_FILTERS + filter;
    return {load_if<RUN>(inside, a.dy, offset), load_if<RUN>(READS_Y && inside, a.y, offset),
            load_if<RUN>(PLACES > 1 && inside, a.winners, offset), place};
  }

  DEVICE Run<value, RUN> finish() const {
    Run<value, RUN> values = dy;
    UNROLL
    for (int i = 0; i < RUN; ++i) {
      if (READS_Y) values.set(i, narrow(widen(dy.get(i)) * derivative<DERIVED>(widen(y.get(i)))));
      if (PLACES > 1 && winners.get(i) != place) values.set(i, 0);
    }
    return values;
  }
};

template <int RUN>
struct Operand {
  const Arguments& a;
  static DEVICE Run<value, RUN> finish(const Run<value, RUN>& values) { return values; }
  static DEVICE Run<value, RUN> finish(const Gradient<RUN>& gradient) { return gradient.finish(); }
};

template <int RUN>
struct Left : Operand<RUN> {
  static constexpr bool ALONG_K = PASS == DATA || (PASS == FORWARD) != X_FLIPPED;

  DEVICE auto fetch(unsigned m, unsigned k) const {
    if constexpr (PASS == FORWARD) {
      return fetch_input<RUN>(this->a, m, k);
    } else if constexpr (PASS == WEIGHTS) {
      return fetch_input<RUN>(this->a, k, m);
    } else {
      const unsigned tap = k / GROUP_FILTERS, image = m / (HEIGHT * WIDTH), within = m % (HEIGHT * WIDTH);
      // Above or to the left of the output, these wrap round to beyond it.
      const unsigned down = within / WIDTH + TOP - tap / TAPS_W * DILATION_H, row = down / STRIDE_H;
      const unsigned across = within % WIDTH + LEFT - tap % TAPS_W * DILATION_W, column = across / STRIDE_W;
      const bool inside = m < M && k < K && down % STRIDE_H == 0 && across % STRIDE_W == 0 && row < POOLED_H * POOL_H &&
                          column < POOLED_W * POOL_W;
      const unsigned window = (image * POOLED_H + row / POOL_H) * POOLED_W + column / POOL_W;
      return Gradient<RUN>::fetch(this->a, inside, window, row % POOL_H * POOL_W + column % POOL_W, k % GROUP_FILTERS);
    }
  }
};

template <int RUN>
struct Right : Operand<RUN> {
  static constexpr bool ALONG_K = PASS != WEIGHTS && (PASS == DATA) != W_FLIPPED;

  DEVICE auto fetch(unsigned n, unsigned k) const {
    const bool inside = n < N && k < K;
    if constexpr (PASS == FORWARD) return fetch_weights<RUN>(this->a, inside, k, n);
    else if constexpr (PASS == DATA)
      return fetch_weights<RUN>(this->a, inside, k / GROUP_FILTERS * GROUP_CHANNELS + n, k % GROUP_FILTERS);
    else return Gradient<RUN>::fetch(this->a, inside, k / PLACES, k % PLACES, n);
  }
};
