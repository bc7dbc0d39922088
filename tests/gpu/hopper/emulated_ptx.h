// Takes the place of `ptx.cuh` on a CPU, with each instruction as the PTX manual describes it.
// A cluster's threads are coroutines, and each runs until it must wait. Shared memory starts as NaN, and copies
// land at once, so a missing wait on either side of a stage gives a wrong result every time.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct uint2 { unsigned x, y; };
struct float4 { float x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx;

struct alignas(64) TensorMap {
    const unsigned char* base;
    long long element_bytes, rows, columns, row_bytes, box_rows, box_columns, swizzled, unused[8];
};

struct Barrier {
    int bytes;
    unsigned char arrivals, pending, parity;
};

namespace emulator {
struct Meeting {
    int arrived = 0, round = 0;
};
struct Warp {
    Meeting meeting;
    unsigned a[32][4], b[32][2];
    const void* rows[32];
};
struct Block {
    alignas(1024) unsigned char memory[SHARED_BYTES];
    Meeting everyone, consumers;
    Warp warps[32];
};
struct Thread {
    ucontext_t context;
    std::vector<char> stack = std::vector<char>(1 << 16);
    bool done;
};

static std::vector<Block> blocks;
static int rank, block_threads, living;
static long long progress;
static Meeting cluster;
static ucontext_t scheduler;
static Thread* current;
static std::function<void()> body;

template <typename Condition>
void wait_until(Condition is_met) {
    while (!is_met()) swapcontext(&current->context, &scheduler);
    ++progress;
}

void meet(Meeting& meeting, const int& count) {
    const int round = meeting.round;
    ++meeting.arrived;
    wait_until([&] { return meeting.round != round || meeting.arrived == count; });
    if (meeting.round == round) meeting = {0, round + 1};
}

Warp& warp() { return blocks[rank].warps[threadIdx.x / 32]; }

void run_thread() {
    body();
    // Whoever reads a block's memory after its first thread has gone would read this.
    if (threadIdx.x == 0 && blocks.size() > 1) memset(blocks[rank].memory, 0xFF, SHARED_BYTES);
    current->done = true;
    --living, ++progress;
}

// False if the threads wait for each other for ever.
bool launch(int grid, int threads_in_block, int cluster_size, std::function<void()> kernel) {
    body = kernel, block_threads = threads_in_block;
    std::vector<Thread> threads(block_threads * cluster_size);
    for (int first = 0; first < grid; first += cluster_size) {
        blocks.assign(cluster_size, {});
        for (Block& block : blocks) memset(block.memory, 0xFF, SHARED_BYTES);
        for (Thread& thread : threads) {
            getcontext(&thread.context);
            thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
            thread.context.uc_link = &scheduler;
            thread.done = false;
            makecontext(&thread.context, run_thread, 0);
        }
        for (living = threads.size(); living;) {
            const long long before = progress;
            for (size_t number = 0; number < threads.size(); ++number) {
                current = &threads[number], rank = number / block_threads;
                threadIdx.x = number % block_threads, blockIdx.x = first + rank;
                if (!current->done) swapcontext(&scheduler, &current->context);
            }
            if (progress == before) return false;
        }
    }
    return true;
}

template <typename To, typename From>
To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

float widen(unsigned short bits, bool is_float16 = FLOAT16) {
    return is_float16 ? float(bits_as<_Float16>(bits)) : bits_as<float>(unsigned(bits) << 16);
}

unsigned narrow(float value, bool to_float16 = FLOAT16) {
    if (to_float16) return bits_as<unsigned short>(_Float16(value));
    const unsigned bits = bits_as<unsigned>(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Where the 128-byte swizzle puts a byte of shared memory.
unsigned char* swizzled(const unsigned char* place) {
    const size_t address = reinterpret_cast<size_t>(place);
    return reinterpret_cast<unsigned char*>(address ^ (address >> 7 & 7) << 4);
}

void end_phase_if_complete(Barrier* barrier) {
    if (!barrier->pending && !barrier->bytes) barrier->pending = barrier->arrivals, barrier->parity ^= 1;
}

// d += a · b for one warp's 16×16 by 16×N, where `right(k, column)` gives the bits of b.
template <int N, typename Right>
void multiply(float* d, const unsigned (&a)[4], Right right) {
    const int lane = threadIdx.x % 32;
    memcpy(warp().a[lane], a, sizeof a);
    meet(warp().meeting, 32);
    for (int i = 0; i < N / 2; ++i) {
        double sum = d[i];
        for (int k = 0; k < 16; ++k) {
            const unsigned pair = warp().a[lane / 4 * 4 + k % 8 / 2][k / 8 * 2 + i / 2 % 2];
            sum += double(widen(pair >> k % 2 * 16)) * widen(right(k, i / 4 * 8 + lane % 4 * 2 + i % 2));
        }
        d[i] = sum;
    }
    meet(warp().meeting, 32);
}
}  // namespace emulator

long long min(long long a, long long b) { return std::min(a, b); }
float __uint_as_float(unsigned bits) { return emulator::bits_as<float>(bits); }
int __shfl_sync(unsigned, int uniform, int) { return uniform; }
void __syncwarp() { emulator::meet(emulator::warp().meeting, 32); }
void __syncthreads() { emulator::meet(emulator::blocks[emulator::rank].everyone, emulator::block_threads); }

unsigned char* shared_memory() { return emulator::blocks[emulator::rank].memory; }

unsigned permute(unsigned first, unsigned second, unsigned selector) {
    unsigned result = 0;
    for (int place = 0; place < 4; ++place, selector >>= 4) {
        const unsigned byte = (selector & 4 ? second : first) >> (selector & 3) * 8 & 0xFF;
        result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * place;
    }
    return result;
}

unsigned and_or(unsigned bits, unsigned kept, unsigned added) { return (bits & kept) | added; }

unsigned paired_fma(unsigned a, unsigned b, unsigned c) {
    using namespace emulator;
    const auto half = [&](int shift) { return narrow(fmaf(widen(a >> shift), widen(b >> shift), widen(c >> shift))); };
    return half(0) | half(16) << 16;
}

unsigned repeat_half(unsigned pair, int high) { return (pair >> 16 * high & 0xFFFF) * 0x10001; }

unsigned round_pair(float low, float high, bool to_float16) {
    return emulator::narrow(low, to_float16) | emulator::narrow(high, to_float16) << 16;
}

float widen_float16(unsigned short bits) { return emulator::widen(bits, true); }

void init_barrier(Barrier* barrier, unsigned char arrivals) { *barrier = {0, arrivals, arrivals, 0}; }

void arrive_expecting(Barrier* barrier, int bytes) {
    barrier->bytes += bytes, --barrier->pending;
    emulator::end_phase_if_complete(barrier);
}

void arrive(Barrier* barrier) { arrive_expecting(barrier, 0); }

void wait_for_phase(Barrier* barrier, int parity) {
    emulator::wait_until([=] { return barrier->parity != parity; });
}

void load_box(const void* to, const TensorMap* map, int inner, int outer, Barrier* barrier, bool) {
    if (reinterpret_cast<size_t>(to) % (map->swizzled ? 1024 : 128)) abort();
    const long long width = map->box_columns * map->element_bytes, left = inner * map->element_bytes;
    for (int row = 0; row < map->box_rows; ++row)
        for (int byte = 0; byte < width; ++byte) {
            const bool within = outer + row < map->rows && left + byte < map->columns * map->element_bytes;
            unsigned char* place = (unsigned char*)to + row * width + byte;
            *(map->swizzled ? emulator::swizzled(place) : place) =
                within ? map->base[(outer + row) * map->row_bytes + left + byte] : 0;
        }
    barrier->bytes -= map->box_rows * width;
    emulator::end_phase_if_complete(barrier);
}

template <int THREADS>
void sync_consumers() { emulator::meet(emulator::blocks[emulator::rank].consumers, THREADS); }

void sync_cluster() { emulator::meet(emulator::cluster, emulator::living); }
void leave_cluster() { sync_cluster(); }

float4 load_from_block(const float* place, int rank) {
    const size_t offset = reinterpret_cast<const unsigned char*>(place) - shared_memory();
    return *reinterpret_cast<const float4*>(emulator::blocks.at(rank).memory + offset);
}

template <bool TRANSPOSED>
void load_matrices(unsigned (&to)[4], const void* row) {
    const int lane = threadIdx.x % 32;
    emulator::warp().rows[lane] = row;
    __syncwarp();
    for (int matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](int i, int j) -> unsigned {
            if (TRANSPOSED) std::swap(i, j);
            return static_cast<const unsigned short*>(emulator::warp().rows[8 * matrix + i])[j];
        };
        to[matrix] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
    __syncwarp();
}

void mma(float* d, const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
    auto& b = emulator::warp().b;
    b[threadIdx.x % 32][0] = b_low, b[threadIdx.x % 32][1] = b_high;
    emulator::multiply<8>(d, a, [&](int k, int column) { return b[4 * column + k % 8 / 2][k / 8] >> k % 2 * 16; });
}

template <int N, bool ACCUMULATE>
void wgmma(float* d, const unsigned (&a)[4], const void* b, unsigned offset) {
    if (!ACCUMULATE) std::fill(d, d + N / 2, 0.0f);
    const unsigned char* first = static_cast<const unsigned char*>(b) + offset;
    emulator::multiply<N>(d, a, [=](int k, int column) {
        return *reinterpret_cast<unsigned short*>(emulator::swizzled(first + 128 * column + 2 * k));
    });
}

// These order or hint at what is done here at once.
void publish_barriers() {}
void fence_async_proxy() {}
void prefetch_map(const TensorMap*) {}
void prefetch_box(const TensorMap*, int, int) {}
void wait_for_previous_kernel() {}
void let_next_kernel_start() {}
void wgmma_begin() {}
void wgmma_commit() {}
void pin(float&) {}
template <int> void wgmma_wait() {}
template <int> void give_registers() {}
template <int> void take_registers() {}
