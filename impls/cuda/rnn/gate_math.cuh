// The activations that the RNN kernels give to the formulas of cells.cuh.

// The approximate tanh is off by about as much as fp16 rounds. The 32-bit types take no such shortcut.
struct Math {
  static DEVICE float squash(float x) { return sizeof(value) == 2 ? approximate_tanh(x) : tanhf(x); }
  static DEVICE float logistic(float x) {
    if constexpr (sizeof(value) == 2) return 0.5f * approximate_tanh(0.5f * x) + 0.5f;
    // Rounding x log2(e) moves the result by under 2e-8.
    return reciprocal(1 + power_of_two(-1.442695041f * x));
  }
};
