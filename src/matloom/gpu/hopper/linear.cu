// activation(x @ W.T + bias) on packed weights, for Hopper.
//
// It computes W @ x.T: tensor cores take their left operand from registers, where the weights are decoded, and
// accept as few as 8 columns on the right, where the batch is. A producer thread keeps a ring of stages in
// shared memory filled through the TMA, and consumer warps multiply them, each at its own pace.
//
// A row's sums are the same in any batch. The depth is cut into segments that depend on the weights alone, each
// is summed from zero, and their sums are added in order: by one block if SEGMENTED, or else by a cluster with a
// block for each (split-K). `mma` and `wgmma` give the same bits for the same 16 products.
//
// The plan defines CODEC, FLOAT16, SEGMENTED and the tile:
//   ROWS of x by PANELS of weights for each of WARPS; STAGES of STEP along the depth; BLOCKS on a multiprocessor.

#include "ptx.cuh"
#include "codecs.cuh"
#include "epilogue.cuh"

using Codec = CODEC;

constexpr int CONSUMERS = 32 * WARPS;
constexpr int BLOCK_PANELS = WARPS * PANELS;
constexpr int COLUMNS = BLOCK_PANELS * PANEL;
constexpr int GROUPS = STEP / GROUP;
constexpr int CODE_BYTES = STEP * PANEL * Codec::BITS / 8;  // of a panel in a stage
constexpr int SCALE_BYTES = Codec::GROUPED ? GROUPS * PANEL * 2 : 0;
constexpr int X_BOX = 64;          // the depth of one swizzled box of x: 128 bytes
constexpr int MAP_ELEMENT = 8;     // the maps of the weights count in so many bytes
constexpr int MOST_SEGMENTS = 8;   // the largest portable cluster
constexpr int TILES_IN_BAND = 8;   // rows of tiles that are walked together, to share weights in the L2 cache
constexpr bool USES_WGMMA = WGMMA_ROWS > 0;
constexpr bool TRADES_REGISTERS = PRODUCER_WARPS == 4;

struct Params {
    TensorMap x, codes, scales;
    Output output;
    int steps, segment_steps, splits;
};

struct alignas(1024) Stage {
    unsigned char x[STEP / X_BOX][ROWS][2 * X_BOX];
    unsigned char weights[BLOCK_PANELS * (CODE_BYTES + SCALE_BYTES)];  // every panel's codes, then their scales

    const unsigned char* codes(int panel) const { return weights + panel * CODE_BYTES; }
    const unsigned char* scales(int panel) const { return codes(BLOCK_PANELS) + panel * SCALE_BYTES; }
};

struct Shared {
    union {
        Stage stages[STAGES];
        float sums[ROWS][COLUMNS + 4];  // the padding spreads a column over the banks
    };
    Barrier filled[STAGES], emptied[STAGES];
};
static_assert(__builtin_offsetof(Shared, emptied) + sizeof(Shared::emptied) <= SHARED_BYTES);

// A block's share of the work.
struct Task {
    int top, first_panel, split, first_step, stop_step;

    explicit Task(const Params& params) {
        const unsigned tile = blockIdx.x / params.splits;
        const unsigned tiles_down = (params.output.rows + ROWS - 1) / ROWS;
        const unsigned per_band = TILES_IN_BAND * ((params.output.columns + COLUMNS - 1) / COLUMNS);
        const unsigned band_top = tile / per_band * TILES_IN_BAND, in_band = tile % per_band;
        const unsigned height = min(tiles_down - band_top, TILES_IN_BAND);
        top = (band_top + in_band % height) * ROWS;
        first_panel = in_band / height * BLOCK_PANELS;
        split = blockIdx.x % params.splits;
        first_step = split * params.segment_steps;
        stop_step = split == params.splits - 1 ? params.steps : first_step + params.segment_steps;
    }
};

// A place in the ring of stages.
struct Cursor {
    int slot = 0, parity = 0;

    void advance() {
        if (++slot == STAGES) slot = 0, parity ^= 1;
    }
};

void produce(const Params& params, const Task& task, Shared& shared) {
    constexpr int CODES = CODE_BYTES / MAP_ELEMENT, SCALES = SCALE_BYTES / MAP_ELEMENT;
    prefetch_map(&params.x);
    // The kernel before this one may still be writing, which a prefetch into the L2 cache does not mind.
    for (int step = task.first_step; step < min(task.stop_step, task.first_step + PREFETCH); ++step) {
        prefetch_box(&params.codes, step * CODES, task.first_panel);
        if (Codec::GROUPED) prefetch_box(&params.scales, step * SCALES, task.first_panel);
    }
    wait_for_previous_kernel();
    let_next_kernel_start();
    Cursor cursor;
    for (int step = task.first_step; step < task.stop_step; ++step, cursor.advance()) {
        Stage& stage = shared.stages[cursor.slot];
        Barrier* filled = &shared.filled[cursor.slot];
        wait_for_phase(&shared.emptied[cursor.slot], cursor.parity ^ 1);
        arrive_expecting(filled, sizeof stage.x + sizeof stage.weights);
        load_box(stage.codes(0), &params.codes, step * CODES, task.first_panel, filled, EVICT);
        if (Codec::GROUPED) load_box(stage.scales(0), &params.scales, step * SCALES, task.first_panel, filled, EVICT);
#pragma unroll
        for (int box = 0; box < STEP / X_BOX; ++box)
            load_box(stage.x[box], &params.x, step * STEP + box * X_BOX, task.top, filled, false);
    }
}

// A thread's accumulators. Of each four, two are of one row of weights and two of the other, for two rows of x.
using Sums = float[PANELS][ROWS / 2];

template <int COUNT>
void add_scaled(float* sums, const float* part, const Fragment& fragment) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] = fmaf(part[i], fragment.scales[i / 2 % 2], sums[i]);
}

Fragment decode(const Stage& stage, int panel, int group, Lane lane) {
    return Codec::decode(stage.codes(panel), stage.scales(panel), group, lane);
}

void multiply_by_mma(Sums& sums, const Stage& stage, int first_panel, Lane lane) {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        unsigned x[ROWS / 8][4];
        const int row = lane.index % 8, piece = (group % 2 * 4 + lane.index / 8) ^ row;
#pragma unroll
        for (int j = 0; j < ROWS / 8; ++j) load_matrices<false>(x[j], &stage.x[group / 2][8 * j + row][16 * piece]);
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            const Fragment fragment = decode(stage, first_panel + panel, group, lane);
            float part[ROWS / 2] = {};
            float* target = Codec::GROUPED ? part : sums[panel];
#pragma unroll
            for (int j = 0; j < ROWS / 8; ++j) {
                mma(target + 4 * j, fragment.pairs[0], x[j][0], x[j][1]);
                mma(target + 4 * j, fragment.pairs[1], x[j][2], x[j][3]);
            }
            if (Codec::GROUPED) add_scaled<ROWS / 2>(sums[panel], part, fragment);
        }
    }
}

// While the tensor cores work on one product, the next weights are decoded and the last product is scaled.
template <int N>
void multiply_by_wgmma(Sums& sums, const Stage& stage, int first_panel, Lane lane) {
    constexpr int CHUNKS = ROWS / N, FRAGMENTS = GROUPS * PANELS, PRODUCTS = FRAGMENTS * CHUNKS;
    Fragment fragments[FRAGMENTS];
    float parts[PIPELINE][N / 2];
    const auto sums_of = [&](int product) { return sums[product / CHUNKS % PANELS] + product % CHUNKS * N / 2; };
    fragments[0] = decode(stage, first_panel, 0, lane);
#pragma unroll
    for (int product = 0; product < PRODUCTS + PIPELINE - 1; ++product) {
        const int index = product / CHUNKS, chunk = product % CHUNKS, group = index / PANELS, next = index + 1;
        if (product < PRODUCTS) {
            const int x = ((group / 2 * ROWS + chunk * N) * X_BOX + group % 2 * GROUP) * 2;
            float* target = Codec::GROUPED ? parts[product % PIPELINE] : sums_of(product);
            wgmma_begin();
            wgmma<N, !Codec::GROUPED>(target, fragments[index].pairs[0], stage.x, x);
            wgmma<N, true>(target, fragments[index].pairs[1], stage.x, x + GROUP);
            wgmma_commit();
            if (chunk == 0 && next < FRAGMENTS)
                fragments[next] = decode(stage, first_panel + next % PANELS, next / PANELS, lane);
            wgmma_wait<PIPELINE - 1>();
        } else {
            wgmma_wait<0>();
        }
        if (const int done = product - (PIPELINE - 1); Codec::GROUPED && done >= 0) {
            float* part = parts[done % PIPELINE];
#pragma unroll
            for (int i = 0; i < N / 2; ++i) pin(part[i]);
            add_scaled<N / 2>(sums_of(done), part, fragments[done / CHUNKS]);
#pragma unroll
            for (int i = 0; i < N / 2; ++i) pin(sums_of(done)[i]);
        }
    }
    if (!Codec::GROUPED) {
#pragma unroll
        for (int i = 0; i < PANELS * ROWS / 2; ++i) pin(sums[i / (ROWS / 2)][i % (ROWS / 2)]);
    }
}

void consume(const Params& params, const Task& task, Shared& shared, int warp) {
    const int index = threadIdx.x % 32;
    const Lane lane = {index, index / 4, index % 4};
    Sums total = {};
    Cursor cursor;
    int step = task.first_step;
    do {
        Sums sums = {};
        const int stop = SEGMENTED ? min(task.stop_step, step + params.segment_steps) : task.stop_step;
#pragma unroll 1
        for (; step < stop; ++step, cursor.advance()) {
            wait_for_phase(&shared.filled[cursor.slot], cursor.parity);
            const Stage& stage = shared.stages[cursor.slot];
            if constexpr (USES_WGMMA) multiply_by_wgmma<USES_WGMMA ? WGMMA_ROWS : ROWS>(sums, stage, warp * PANELS, lane);
            else multiply_by_mma(sums, stage, warp * PANELS, lane);
            if (FENCE) fence_async_proxy();
            __syncwarp();
            if (lane.index == 0) arrive(&shared.emptied[cursor.slot]);
        }
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel)
#pragma unroll
            for (int i = 0; i < ROWS / 2; ++i) total[panel][i] += sums[panel][i];
    } while (SEGMENTED && step < task.stop_step);

    sync_consumers<CONSUMERS>();  // since the sums take the place of the stages
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
#pragma unroll
        for (int i = 0; i < ROWS / 2; ++i) {
            const int column = (warp * PANELS + panel) * PANEL + Codec::row(lane, i / 2 % 2);
            shared.sums[i / 4 * 8 + 2 * lane.member + i % 2][column] = total[panel][i];
        }
}

// The blocks of a cluster share out the tile's rows, and add up each from all their segments.
void finish(const Params& params, const Task& task, Shared& shared) {
    constexpr int ACROSS = COLUMNS / 4, DOWN = CONSUMERS / ACROSS;
    const int column = threadIdx.x % ACROSS * 4, rows = min(ROWS, params.output.rows - task.top);
    const Epilogue epilogue(params.output, task.first_panel * PANEL + column);
    const auto store = [&](int row, float4 sum) {
        epilogue.store(task.top + row, {sum.x * Codec::UNIT, sum.y * Codec::UNIT, sum.z * Codec::UNIT, sum.w * Codec::UNIT});
    };
    if (params.splits == 1) {
        sync_consumers<CONSUMERS>();
#pragma unroll 2
        for (int row = threadIdx.x / ACROSS; row < rows; row += DOWN)
            store(row, *reinterpret_cast<const float4*>(&shared.sums[row][column]));
        return;
    }
    sync_cluster();
#pragma unroll 1
    for (int row = threadIdx.x / ACROSS * params.splits + task.split; row < rows; row += DOWN * params.splits) {
        float4 parts[MOST_SEGMENTS], sum = {};
#pragma unroll
        for (int split = 0; split < MOST_SEGMENTS; ++split)
            parts[split] = split < params.splits ? load_from_block(&shared.sums[row][column], split) : float4{};
#pragma unroll
        for (const float4& part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        store(row, sum);
    }
    leave_cluster();  // a block's shared memory must outlive the others' loads
}

extern "C" __global__ void __launch_bounds__(CONSUMERS + 32 * PRODUCER_WARPS, BLOCKS)
    packed_linear(const __grid_constant__ Params params) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    const Task task(params);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells the compiler that it is uniform
    if (threadIdx.x == CONSUMERS) {
        prefetch_map(&params.codes);
        if (Codec::GROUPED) prefetch_map(&params.scales);
        for (int slot = 0; slot < STAGES; ++slot) {
            init_barrier(&shared.filled[slot], 1);
            init_barrier(&shared.emptied[slot], WARPS);
        }
        publish_barriers();
    }
    __syncthreads();
    if (warp >= WARPS) {
        if (TRADES_REGISTERS) give_registers<PRODUCER_REGISTERS>();
        if (threadIdx.x == CONSUMERS) produce(params, task, shared);
    } else {
        if (TRADES_REGISTERS) take_registers<CONSUMER_REGISTERS>();
        wait_for_previous_kernel();
        consume(params, task, shared, warp);
        finish(params, task, shared);
    }
}
