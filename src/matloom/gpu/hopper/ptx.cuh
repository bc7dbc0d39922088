// Hopper's instructions, one function each. Tests swap this file for one that emulates them on a CPU.
// FLOAT16 chooses the 16-bit type of the tensor cores' operands: float16 if 1, bfloat16 if 0.

#if FLOAT16
#define TYPE "f16"
#else
#define TYPE "bf16"
#endif

struct alignas(64) TensorMap {
    unsigned char opaque[128];
};

using Barrier = unsigned long long;

unsigned char* shared_memory() {
    extern __shared__ __align__(1024) unsigned char memory[];
    return memory;
}

unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Bits and 16-bit floats

// Each nibble of `selector` picks one of the eight bytes, or with 8 added, its sign.
unsigned permute(unsigned first, unsigned second, unsigned selector) {
    unsigned result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(first), "r"(second), "r"(selector));
    return result;
}

// One instruction, where the compiler would spend one on each constant.
unsigned and_or(unsigned bits, unsigned kept, unsigned added) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(kept), "r"(added));
    return result;
}

unsigned paired_fma(unsigned a, unsigned b, unsigned c) {
    unsigned result;
    asm("fma.rn." TYPE "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// The low or the high half, twice. It becomes an operand's modifier, and costs no instruction.
unsigned repeat_half(unsigned pair, int high) {
    unsigned short halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[high]));
    return pair;
}

unsigned round_pair(float low, float high, bool to_float16) {
    unsigned pair;
    if (to_float16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

float widen_float16(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Barriers in shared memory, and the tensor memory accelerator (TMA)

void init_barrier(Barrier* barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals));
}

void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

void arrive(Barrier* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

void arrive_expecting(Barrier* barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(bytes) : "memory");
}

void wait_for_phase(Barrier* barrier, int parity) {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 " @!done bra again;}" ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// This thread's loads from shared memory are over before the TMA may write there again.
void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map)); }

void prefetch_box(const TensorMap* map, int inner, int outer) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(map), "r"(inner), "r"(outer));
}

// What lies outside the tensor comes as zeros. The box's bytes count towards `barrier`.
void load_box(const void* to, const TensorMap* map, int inner, int outer, Barrier* barrier, bool read_once) {
    constexpr unsigned long long EVICT_FIRST = 0x12F0ull << 48, EVICT_NORMAL = 0x1000ull << 48;  // from the L2 cache
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)), "l"(map), "r"(inner), "r"(outer),
                 "r"(shared_address(barrier)), "l"(read_once ? EVICT_FIRST : EVICT_NORMAL) : "memory");
}

// Warps, blocks, clusters and kernels

template <int THREADS>
void sync_consumers() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

template <int REGISTERS>
void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

template <int REGISTERS>
void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// Threads that have exited count as arrived.
void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same, with no wait for this thread's stores.
void leave_cluster() {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

float4 load_from_block(const float* place, int rank) {
    float4 value;
    asm volatile("{.reg .b32 far; mapa.shared::cluster.u32 far, %4, %5;"
                 " ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [far];}"
                 : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                 : "r"(shared_address(place)), "r"(rank));
    return value;
}

void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// Tensor cores

// Four 8×8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool TRANSPOSED>
void load_matrices(unsigned (&to)[4], const void* row) {
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
}

#define FOUR(d) "+f"((d)[0]), "+f"((d)[1]), "+f"((d)[2]), "+f"((d)[3])
#define SIXTEEN(d) FOUR(d), FOUR(d + 4), FOUR(d + 8), FOUR(d + 12)
#define FRAGMENT(a) "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

// One warp: d += a · b, for 16×16 by 16×8.
void mma(float* d, const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : FOUR(d) : FRAGMENT(a), "r"(b_low), "r"(b_high));
}

#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " "
#define FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FIRST_32 FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FIRST_48 FIRST_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FIRST_64 FIRST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// Four warps, in the background: d = a · b, or d += a · b, for 64×16 by 16×N.
// `offset` bytes into `b` is the first of N rows of 128 bytes, swizzled as the TMA leaves them.
template <int N, bool ACCUMULATE>
void wgmma(float* d, const unsigned (&a)[4], const void* b, unsigned offset) {
    constexpr unsigned long long SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = (8ull * 128 / 16) << 32;
    const unsigned long long layout = SWIZZLE_128 | EIGHT_ROWS_APART | ((shared_address(b) & 0x3FFFF) / 16 + offset / 16);
    if constexpr (N == 16)
        asm volatile(WGMMA(16) "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, %13, 1, 1, 0;"
                     : FOUR(d), FOUR(d + 4) : FRAGMENT(a), "l"(layout), "n"(int(ACCUMULATE)));
    else if constexpr (N == 32)
        asm volatile(WGMMA(32) "{" FIRST_16 "}, {%16, %17, %18, %19}, %20, %21, 1, 1, 0;"
                     : SIXTEEN(d) : FRAGMENT(a), "l"(layout), "n"(int(ACCUMULATE)));
    else if constexpr (N == 64)
        asm volatile(WGMMA(64) "{" FIRST_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, 0;"
                     : SIXTEEN(d), SIXTEEN(d + 16) : FRAGMENT(a), "l"(layout), "n"(int(ACCUMULATE)));
    else
        asm volatile(WGMMA(128) "{" FIRST_64 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, 0;"
                     : SIXTEEN(d), SIXTEEN(d + 16), SIXTEEN(d + 32), SIXTEEN(d + 48)
                     : FRAGMENT(a), "l"(layout), "n"(int(ACCUMULATE)));
}

void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;"); }

void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;"); }

template <int PENDING>
void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING)); }

// Keeps the compiler from moving a use of `value` across the instructions above.
void pin(float& value) { asm volatile("" : "+f"(value)); }
