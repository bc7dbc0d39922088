// Rung 4: a tile of the result in each thread's registers.
//
// With one sum a thread, every multiply-add waits for two reads of shared memory. With 4×4 sums,
// eight values feed sixteen multiply-adds, and come in two wide reads.

constexpr int THREADS = 16;          // along each side of a block
constexpr int OWN = 4;               // each thread's sums, along each side
constexpr int TILE = THREADS * OWN;  // the block's, along each side
constexpr int STEP = THREADS;        // of the depth

extern "C" __global__ void register_tiles(const float* a, const float* b, float* c, int rows, int depth, int columns) {
    // `a` is stored transposed, so that a thread's four values are neighbours. The padding spreads the
    // transposing writes over the memory's banks.
    __shared__ __align__(16) float a_tile[STEP][TILE + 4];
    __shared__ __align__(16) float b_tile[STEP][TILE];
    const int y = threadIdx.y, x = threadIdx.x;
    const int top = blockIdx.y * TILE, left = blockIdx.x * TILE;

    float sums[OWN][OWN] = {};
    for (int start = 0; start < depth; start += STEP) {
        for (int part = 0; part < TILE; part += THREADS) {
            const int row = top + part + y, column = left + part + x;
            a_tile[x][part + y] = row < rows && start + x < depth ? a[row * depth + start + x] : 0.0f;
            b_tile[y][part + x] = start + y < depth && column < columns ? b[(start + y) * columns + column] : 0.0f;
        }
        __syncthreads();

#pragma unroll
        for (int k = 0; k < STEP; ++k)
            for (int i = 0; i < OWN; ++i)
                for (int j = 0; j < OWN; ++j) sums[i][j] += a_tile[k][y * OWN + i] * b_tile[k][x * OWN + j];
        __syncthreads();
    }

    for (int i = 0; i < OWN; ++i)
        for (int j = 0; j < OWN; ++j) {
            const int row = top + y * OWN + i, column = left + x * OWN + j;
            if (row < rows && column < columns) c[row * columns + column] = sums[i][j];
        }
}
