// Rung 3: tiles in shared memory.
//
// The threads of a block need the same rows of `a` and columns of `b`. Each fetches one element of a tile
// of both into the block's own fast memory, where 32 threads then use it.

constexpr int TILE = 32;

extern "C" __global__ void shared_tiles(const float* a, const float* b, float* c, int rows, int depth, int columns) {
    __shared__ float a_tile[TILE][TILE];
    __shared__ float b_tile[TILE][TILE];
    const int y = threadIdx.y, x = threadIdx.x;
    const int row = blockIdx.y * TILE + y;
    const int column = blockIdx.x * TILE + x;

    float sum = 0.0f;
    for (int start = 0; start < depth; start += TILE) {
        a_tile[y][x] = row < rows && start + x < depth ? a[row * depth + start + x] : 0.0f;
        b_tile[y][x] = start + y < depth && column < columns ? b[(start + y) * columns + column] : 0.0f;
        __syncthreads();  // the tiles are whole

        for (int k = 0; k < TILE; ++k) sum += a_tile[y][k] * b_tile[k][x];
        __syncthreads();  // everyone is done with them
    }
    if (row < rows && column < columns) c[row * columns + column] = sum;
}
