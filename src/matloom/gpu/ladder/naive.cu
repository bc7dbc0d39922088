// Rung 1: one thread for each element of c = a @ b, in blocks of 16×16 threads on a grid.
//
// The two outer loops of the textbook product have become the grid. Neighbouring threads take
// neighbouring rows, so a warp's reads of `a` lie a whole row apart, and each costs a memory transaction.

extern "C" __global__ void naive(const float* a, const float* b, float* c, int rows, int depth, int columns) {
    const int row = blockIdx.y * blockDim.x + threadIdx.x;
    const int column = blockIdx.x * blockDim.y + threadIdx.y;
    if (row >= rows || column >= columns) return;

    float sum = 0.0f;
    for (int k = 0; k < depth; ++k) sum += a[row * depth + k] * b[k * columns + column];
    c[row * columns + column] = sum;
}
