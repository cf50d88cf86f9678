// For the kernels that work on 16-bit values two to a word.
#define UNROLL _Pragma("unroll")

// A ReLU is the same after rounding, where it takes one instruction for both.
DEVICE unsigned activated_pair(float low, float high) {
  if constexpr (ACTIVATION == ACT_RELU) return larger_pair(narrow_pair(low, high), 0);
  else return narrow_pair(activate<ACTIVATION>(low), activate<ACTIVATION>(high));
}
