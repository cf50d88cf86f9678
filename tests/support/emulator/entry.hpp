// What Python calls. Every argument is 64 bits wide.
extern "C" bool run_recurrence(int64* a, unsigned x, unsigned y, unsigned threads, unsigned cluster, unsigned shared) {
  return launch([=] { KERNEL(*(Arguments*)a); }, {x, y}, threads, cluster, shared);
}

#if BACKWARD
extern "C" bool run_bias_gradients(int64* a, unsigned x, unsigned y, unsigned threads, unsigned cluster,
                                   unsigned shared) {
  return launch([=] { rnn_bias_gradients(a[0], a[1], (float*)a[2], (value*)a[3], (value*)a[4]); }, {x, y}, threads,
                cluster, shared);
}
#endif
