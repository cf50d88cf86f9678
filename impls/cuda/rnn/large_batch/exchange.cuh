// How the blocks of a group pass pieces to each other: through a buffer in global memory, which stays in L2.
//
// The buffer has a slot for each of two steps. There is no flag and no fence. The lowest bit of a piece is a tag that
// changes each time that its slot is used, and a reader polls the piece until it has the right tag. The host fills the
// buffer with zeros before a launch, and the first tag is 1. So one value of each piece is rounded to one bit less.
//
// Why this is sound under the PTX memory model. A piece has one writer, and is one relaxed access of GPU scope.
//   1. A reader of step s has read step s - 2 from the same place, and coherence forbids it to see anything older.
//   2. It cannot see step s + 2. Writing that depends on the reader's own pieces of step s + 1, and those depend on its
//      polls of step s having succeeded. That would be a cycle of dependencies, which the "no thin air" axiom forbids.
// A lane that has no sequence writes nothing and waits for nothing, and what it reads goes into no result.

// What a lane receives at each step. In the forward pass all blocks read the same pieces, and in the backward pass each
// has a box of its own.
constexpr int RECEIVED = SLICES * PIECES, BOXES = BACKWARD ? SLICES : 1;
constexpr unsigned PIECE_STRIDE = 128 * 16, BOX_BYTES = RECEIVED * PIECE_STRIDE, SLOT_BYTES = BOXES * BOX_BYTES;

// The buffer is [group][warpgroup][slot][box][piece][thread] 16 bytes.
class Exchange {
  static constexpr int MAX_POLLS = 1 << 24;
  char* own;
  const bool takes_part;

  static DEVICE unsigned tag(int step) { return ~step >> 1 & 1; }

  // Rounds a word's first value to the nearest whose last bit is zero, with ties to even. A NaN must not carry.
  static DEVICE unsigned without_last_bit(unsigned word) {
    constexpr unsigned MAGNITUDE = PER_WORD == 2 ? 0x7fff : 0x7fffffff;
    return (word + ((word & 3) == 3 && (word & MAGNITUDE) != MAGNITUDE)) & ~1u;
  }

  DEVICE const char* received(int step) const { return own + (step & 1) * SLOT_BYTES + blockIdx.x % BOXES * BOX_BYTES; }

 public:
  // Lanes that take no part all read the first lane's pieces, which costs next to nothing.
  DEVICE Exchange(char* buffer, bool takes_part) : takes_part(takes_part) {
    const unsigned long long warpgroup = blockIdx.y * WARPGROUPS + threadIdx.x / 128;
    own = in_register(buffer + warpgroup * (2 * SLOT_BYTES) + takes_part * (threadIdx.x % 128 * 16));
  }

  DEVICE void publish(bool wanted, int step, unsigned box, int piece, Words<4> words) const {
    words.word[0] = without_last_bit(words.word[0]) | tag(step);
    char* const first = own + ((step & 1) * SLOT_BYTES + blockIdx.x * PIECES * PIECE_STRIDE);
    store_whole(wanted && takes_part, first + box * BOX_BYTES + piece * PIECE_STRIDE, words);
  }

  // The pieces are taken in windows, so that one window can travel while the one before it is used.
  static constexpr int WINDOWS = divide_up(RECEIVED, WINDOW);
  static constexpr int count(int window) { return window + 1 < WINDOWS ? WINDOW : RECEIVED - window * WINDOW; }

  template <int INDEX>
  DEVICE void fetch(int step, Words<4> (&pieces)[WINDOW]) const {
    UNROLL
    for (int i = 0; i < count(INDEX); ++i) pieces[i] = load_whole(received(step) + (INDEX * WINDOW + i) * PIECE_STRIDE);
  }

  // Fetches the window again until all of it has come, and takes the tags off.
  template <int INDEX>
  DEVICE void await(int step, Words<4> (&pieces)[WINDOW]) const {
    NO_UNROLL
    for (int polls = 0;; ++polls) {
      unsigned differences = 0;
      UNROLL
      for (int i = 0; i < count(INDEX); ++i) differences |= pieces[i].word[0] ^= tag(step);
      if (!__any_sync(~0u, takes_part && differences & 1)) return;
      fetch<INDEX>(step, pieces);
      // Seconds have passed, so some block is not running: fail rather than hang.
      if (polls == MAX_POLLS) __trap();
    }
  }
};
