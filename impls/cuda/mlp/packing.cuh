// From the weights as they are stored to what the kernel reads. This runs when they change, not at every step.

struct Affine {
  float scale, shift;
};

DEVICE Affine folded(const Norm norm, const value* weights, const wide* statistics, int unit) {
  if (norm.gamma < 0) return {1, 0};
  const float scale = widen(weights[norm.gamma + unit]) / sqrtf(statistics[norm.variance + unit] + float(norm.epsilon));
  return {scale, widen(weights[norm.beta + unit]) - statistics[norm.mean + unit] * scale};
}

// Batch norm before the activation folds into the kernel and the bias. After it, it is a scale and a shift.
template <int INDEX>
DEVICE void pack_layer(char* packed, const value* weights, const wide* statistics) {
  constexpr Layer layer = layer_at(INDEX);
  constexpr int TILES = tiles_of(INDEX), PADDED = 8 * TILES, WORDS = steps_of(INDEX) * TILES * 64;
  constexpr int UNITS_AT = units_at(INDEX), FRAGMENTS_AT = fragments_at(INDEX);
  EACH(unit, PADDED) {
    float bias = 0;
    Affine after = {0, 0};
    if (unit < layer.units) {
      const Affine before = folded(layer.before, weights, statistics, unit);
      bias = (layer.bias < 0 ? 0 : widen(weights[layer.bias + unit])) * before.scale + before.shift;
      after = folded(layer.after, weights, statistics, unit);
    }
    float* const own = (float*)(packed + UNITS_AT) + unit;
    own[0] = bias, own[PADDED] = after.scale, own[2 * PADDED] = after.shift;
  }
  EACH(i, WORDS) {
    const int word = i % 2, lane = i / 2 % 32, unit = i / 64 % TILES * 8 + lane / 4, first = i / 64 / TILES * STEP_K;
    const auto weight = [&](int input) {
      if (input >= layer.inputs || unit >= layer.units) return 0.0f;
      const float scale = folded(layer.before, weights, statistics, unit).scale;
      return widen(weights[layer.kernel + input * layer.units + unit]) * scale;
    };
    // In tf32 a lane holds sums 2q and 2q + 1, where mma wants inputs q and q + 4. Reordering the weights mends that.
    const int quarter = lane % 4, pair = first + 8 * word + 2 * quarter;
    ((unsigned*)(packed + FRAGMENTS_AT))[i] =
        DTYPE == TF32 ? tf32_bits(weight(first + (INDEX ? 2 * quarter + word : quarter + 4 * word)))
                      : narrow_pair(weight(pair), weight(pair + 1));
  }
  if constexpr (INDEX + 1 < DEPTH) pack_layer<INDEX + 1>(packed, weights, statistics);
}

extern "C" __global__ void mlp_pack(int64 threads, char* packed, const value* weights, const wide* statistics) {
  pack_layer<0>(packed, weights, statistics);
}
