// Runs a CUDA kernel on the CPU: a block at a time, its threads as coroutines that change over at barriers.
// Each thread runs as far as it can, so a missing barrier gives a wrong result every time.

#include <ucontext.h>

#include <cmath>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Index {
    int x, y;
    Index(int x = 0, int y = 0) : x(x), y(y) {}
};
static Index threadIdx, blockIdx, blockDim;

namespace shim {
struct Thread {
    ucontext_t context;
    std::vector<char> stack = std::vector<char>(1 << 15);
    bool done;
};
static ucontext_t scheduler;
static Thread* current;
static std::function<void()> body;

static void run_thread() {
    body();
    current->done = true;
}

static void launch(Index grid, Index block, std::function<void()> kernel) {
    body = kernel;
    blockDim = block;
    std::vector<Thread> threads(block.x * block.y);
    for (int index = 0; index < grid.x * grid.y; ++index) {
        blockIdx = {index % grid.x, index / grid.x};
        for (Thread& thread : threads) {
            getcontext(&thread.context);
            thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
            thread.context.uc_link = &scheduler;
            thread.done = false;
            makecontext(&thread.context, run_thread, 0);
        }
        for (bool running = true; running;) {
            running = false;
            for (int number = 0; number < block.x * block.y; ++number) {
                current = &threads[number];
                if (current->done) continue;
                threadIdx = {number % block.x, number / block.x};
                swapcontext(&scheduler, &current->context);
                running = true;
            }
        }
    }
}

static float half_value(unsigned bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent ? std::ldexp(1024.0f + fraction, exponent - 25) : std::ldexp(float(fraction), -24);
    return bits & 0x8000 ? -size : size;
}
}  // namespace shim

static void __syncthreads() { swapcontext(&shim::current->context, &shim::scheduler); }

// mma.sync.m16n8k16, with its fragments where the PTX manual puts them.
static void multiply_add(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    static float left[32][16][16], right[32][16][8];
    const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
    for (int i = 0; i < 8; ++i) {
        const int row = (i < 2 || (4 <= i && i < 6)) ? group : group + 8;
        left[warp][row][member * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = shim::half_value(a[i / 2] >> i % 2 * 16);
    }
    for (int i = 0; i < 4; ++i)
        right[warp][member * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = shim::half_value(b[i / 2] >> i % 2 * 16);
    __syncthreads();
    for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 16; ++k)
            sums[i] += left[warp][i < 2 ? group : group + 8][k] * right[warp][k][member * 2 + (i & 1)];
    __syncthreads();
}
