// The biases' gradients, from what each cell summed over time. A GRU's two differ in the last gate.
// A large batch has thousands of parts, so a block takes 32 columns and each of its warps a share of the parts.
extern "C" __global__ void rnn_bias_gradients(int count, int parts, const float* sums, value* input, value* recurrent) {
  __shared__ float of_warp[32][32];
  const int i = blockIdx.x * 32 + threadIdx.x;
  float total = 0;
  if (i < count) {
#pragma unroll 8
    for (int part = threadIdx.y; part < parts; part += blockDim.y) total += sums[(int64)part * count + i];
  }
  of_warp[threadIdx.y][threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.y || i >= count) return;
  for (int warp = 1; warp < blockDim.y; ++warp) total += of_warp[warp][threadIdx.x];
  const int direction = i / (BIAS_GATES * HIDDEN), gate = i / HIDDEN % BIAS_GATES;
  const int to = (direction * GATES + min(gate, GATES - 1)) * HIDDEN + i % HIDDEN;
  if (input && gate < GATES) input[to] = narrow(total);
  if (recurrent && !(CELL == GRU && gate == 2)) recurrent[to] = narrow(total);
}
