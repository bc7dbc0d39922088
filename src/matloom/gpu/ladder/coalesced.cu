// Rung 2: coalesced loads. Only the threads' places have changed.
//
// Neighbouring threads now take neighbouring columns. They all read the same element of `a`, and
// consecutive elements of `b`, which the hardware fetches in one transaction.

extern "C" __global__ void coalesced(const float* a, const float* b, float* c, int rows, int depth, int columns) {
    const int row = blockIdx.y * blockDim.y + threadIdx.y;
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (row >= rows || column >= columns) return;

    float sum = 0.0f;
    for (int k = 0; k < depth; ++k) sum += a[row * depth + k] * b[k * columns + column];
    c[row * columns + column] = sum;
}
