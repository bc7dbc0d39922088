// Rung 5: tensor cores. `a` and `b` are float16, and the sums float32.
//
// One instruction, issued by the 32 threads of a warp together, adds a 16×16 by 16×8 product to a 16×8 tile:
// 2,048 multiply-adds. Each thread holds a fixed fragment of the three tiles. Four warps share a block's
// 64×64 tile. Rows are fetched 16 bytes at a time, so `depth` and `columns` must be multiples of 8.

typedef unsigned short Half;  // the bits of a float16
struct __align__(16) Eight { unsigned pairs[4]; };

constexpr int TILE = 64;
constexpr int WARP_TILE = 32;
constexpr int THREADS = 128;

#ifdef __CUDACC__
__device__ void multiply_add(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

__device__ unsigned pair(Half first, Half second) { return first | unsigned(second) << 16; }

__device__ void fetch(Half (&tile)[TILE][TILE + 8], const Half* matrix, int top, int left, int rows, int columns) {
#pragma unroll
    for (int part = 0; part < TILE; part += THREADS / 8) {
        const int y = part + threadIdx.x / 8, x = threadIdx.x % 8 * 8;
        Eight values = {};
        if (top + y < rows && left + x < columns) values = *(const Eight*)&matrix[(top + y) * columns + left + x];
        *(Eight*)&tile[y][x] = values;
    }
}

extern "C" __global__ void tensor_cores(const Half* a, const Half* b, float* c, int rows, int depth, int columns) {
    __shared__ __align__(16) Half a_tile[TILE][TILE + 8];  // padded, to spread a warp's reads over the banks
    __shared__ __align__(16) Half b_tile[TILE][TILE + 8];
    const int top = blockIdx.y * TILE, left = blockIdx.x * TILE;
    const int warp = threadIdx.x / 32, warp_top = warp / 2 * WARP_TILE, warp_left = warp % 2 * WARP_TILE;
    // A thread's fragments start at (line, place) of `a` and of the sums, and at (place, line) of `b`.
    const int line = threadIdx.x % 32 / 4, place = threadIdx.x % 4 * 2;

    float sums[2][4][4] = {};  // 2×4 tiles of 16×8
    for (int start = 0; start < depth; start += TILE) {
        fetch(a_tile, a, top, start, rows, depth);
        fetch(b_tile, b, start, left, depth, columns);
        __syncthreads();

#pragma unroll
        for (int step = 0; step < TILE; step += 16) {
            const int k = step + place;
            unsigned a_parts[2][4], b_parts[4][2];
            for (int i = 0; i < 2; ++i)
                for (int part = 0; part < 4; ++part)
                    a_parts[i][part] = *(unsigned*)&a_tile[warp_top + 16 * i + line + part % 2 * 8][k + part / 2 * 8];
            for (int j = 0; j < 4; ++j)
                for (int part = 0; part < 2; ++part) {
                    const int x = warp_left + 8 * j + line;
                    b_parts[j][part] = pair(b_tile[k + part * 8][x], b_tile[k + part * 8 + 1][x]);
                }
            for (int i = 0; i < 2; ++i)
                for (int j = 0; j < 4; ++j) multiply_add(sums[i][j], a_parts[i], b_parts[j]);
        }
        __syncthreads();
    }

    for (int i = 0; i < 2; ++i)
        for (int j = 0; j < 4; ++j)
            for (int part = 0; part < 4; ++part) {
                const int row = top + warp_top + 16 * i + line + part / 2 * 8;
                const int column = left + warp_left + 8 * j + place + part % 2;
                if (row < rows && column < columns) c[row * columns + column] = sums[i][j][part];
            }
}
