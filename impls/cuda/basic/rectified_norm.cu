// Batch norm, a residual add if there is one, and a ReLU, with no tensor in memory between them. See batch_norm.cu.
#include "batch_norm.cu"

// What a thread needs to normalise its pack of columns.
struct Norm {
  wide mean[WIDTH], scale[WIDTH], shift[WIDTH];

  DEVICE Norm(const Strip& strip, const value* gamma, const value* beta, Statistics used, double epsilon) {
    EACH_PLACE(k) {
      const int64 column = strip.idle() ? 0 : strip.column + k;
      mean[k] = used.mean[column], shift[k] = widen(beta[column]);
      scale[k] = widen(gamma[column]) * rsqrt(used.variance[column] + wide(epsilon));
    }
  }

  DEVICE wide operator()(const Pack& x, int k) const { return (x[k] - mean[k]) * scale[k] + shift[k]; }
};

// `residual` may be null.
extern "C" __global__ void rectified_forward(Matrices in, Pack* y, const Pack* x, const Pack* residual,
                                             const value* gamma, const value* beta, Statistics used, double epsilon) {
  const Strip strip(in);
  if (strip.idle()) return;
  const Norm norm(strip, gamma, beta, used, epsilon);
  struct Terms {
    Pack x, residual;
  };
  strip.walk([&](int64 at) { return Terms{x[at], residual ? residual[at] : Pack{}}; },
             [&](int64, int64 at, Terms terms) {
               y[at] = pack_of([&](int k) { return relu(norm(terms.x, k) + terms.residual[k]); });
             });
}

// With a residual, the gradient before the ReLU is the residual's own. So it is stored, and batch_norm_backward reads it.
// At a fork, the output's gradient is dy + more_dy. Elsewhere `more_dy` is null.
extern "C" __global__ void residual_derivatives(Matrices in, Derivatives* parts, const Pack* x, const Pack* dy,
                                                const Pack* more_dy, const Pack* y, Pack* dresidual, Gradients to,
                                                Statistics batch, double epsilon) {
  const Strip strip(in);
  Derivatives sums[WIDTH] = {};
  wide mean[WIDTH];
  EACH_PLACE(k) mean[k] = strip.idle() ? 0 : batch.mean[strip.column + k];
  struct Saved {
    Pack x, dy, more_dy, y;
  };
  strip.walk([&](int64 at) { return Saved{x[at], dy[at], more_dy ? more_dy[at] : Pack{}, y[at]}; },
             [&](int64, int64 at, Saved saved) {
               const Pack passed =
                   pack_of([&](int k) { return saved.y[k] > 0 ? saved.dy[k] + saved.more_dy[k] : wide(0); });
               dresidual[at] = passed;
               EACH_PLACE(k) sums[k].join({passed[k], passed[k] * (saved.x[k] - mean[k])});
             });
  hand_in(in, strip, sums, parts, Report{to, batch.variance, wide(epsilon)});
}

// Without one, both backward kernels work out the ReLU's input again from x, which they read anyway.
extern "C" __global__ void rectified_derivatives(Matrices in, Derivatives* parts, const Pack* x, const Pack* dy,
                                                 const value* gamma, const value* beta, Gradients to, Statistics batch,
                                                 double epsilon) {
  const Strip strip(in);
  const Norm norm(strip, gamma, beta, batch, epsilon);
  Derivatives sums[WIDTH] = {};
  strip.walk([&](int64 at) { return Both{x[at], dy[at]}; },
             [&](int64, int64, Both both) {
               EACH_PLACE(k) {
                 const wide passed = norm(both.x, k) > 0 ? both.dy[k] : wide(0);
                 sums[k].join({passed, passed * (both.x[k] - norm.mean[k])});
               }
             });
  hand_in(in, strip, sums, parts, Report{to, batch.variance, wide(epsilon)});
}

extern "C" __global__ void rectified_backward(Matrices in, Pack* dx, const Pack* x, const Pack* dy, const value* gamma,
                                              const value* beta, const Derivatives* sums, Statistics batch,
                                              double epsilon) {
  const Strip strip(in);
  if (strip.idle()) return;
  const Norm norm(strip, gamma, beta, batch, epsilon);
  const wide share = 1 / wide(in.rows);
  wide level[WIDTH], tilt[WIDTH];
  EACH_PLACE(k) {
    const int64 column = strip.column + k;
    level[k] = sums[column].plain * share;
    tilt[k] = sums[column].weighted * share / (batch.variance[column] + wide(epsilon));
  }
  strip.walk([&](int64 at) { return Both{x[at], dy[at]}; },
             [&](int64, int64 at, Both both) {
               dx[at] = pack_of([&](int k) {
                 const wide passed = norm(both.x, k) > 0 ? both.dy[k] : wide(0);
                 return (passed - level[k] - (both.x[k] - norm.mean[k]) * tilt[k]) * norm.scale[k];
               });
             });
}
