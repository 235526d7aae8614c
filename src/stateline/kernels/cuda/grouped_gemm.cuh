// The instructions that only grouped_gemm.cu needs.
#pragma once
#include "hopper.cuh"

typedef unsigned long long Descriptor;

struct MBarrier {
  unsigned long long state;

  DEVICE operator unsigned() const { return shared_address(this); }
};

// Arrive once this thread's `copy_async`s have ended.
DEVICE void arrive_after_copies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
               :: "r"(barrier) : "memory");
}

DEVICE void sync_warpgroup(int group) { wait_at(group + 1, 128); }

// Start to copy the box at these coordinates, innermost first. What lies outside becomes zeros.
DEVICE void copy_box(void* target, const TensorMap& map, int x, int y, int z, unsigned barrier) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::" EVICTION ".b64 policy;"
               "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], policy; }"
               :: "r"(shared_address(target)), "l"(&map), "r"(x), "r"(y), "r"(z),
                  "r"(barrier) : "memory");
}

// Move on by 128 bytes, and then `copy_async` if that is `wanted`. It is one statement because the
// compiler would otherwise work out each address anew, in four times the instructions.
DEVICE void advance_and_copy(unsigned target, const uint4*& source, bool wanted) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; add.s64 %0, %0, 128;"
               "@wanted cp.async.cg.shared.global [%1], [%0], 16; }"
               : "+l"(source) : "r"(target), "r"(int(wanted)) : "memory");
}

// Store four 8 x 8 matrices, each transposed. Each lane points to one of the rows that result.
DEVICE void store_transposed(void* row, const unsigned* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
                  "r"(pairs[3]) : "memory");
}

// How wgmma finds an operand whose rows are 128 bytes, swizzled. Adding 1 moves it by 16 bytes.
DEVICE Descriptor descriptor(const void* rows) {
  constexpr unsigned long long SWIZZLED_128 = 1ull << 62, EIGHT_ROWS = 64ull << 32 | 1 << 16;
  return SWIZZLED_128 | EIGHT_ROWS | (shared_address(rows) & 0x3FFFF) >> 4;
}

// Four warps start a [64 x 16] times b [16 x N], which replaces their sums unless it `adds`.
template <int N> DEVICE void shared_wgmma(float* sums, Descriptor a, Descriptor b, int adds);

#define DEFINE_WGMMA(N, SUMS, A_AND_B, ADDS, ...)                                              \
  template <> DEVICE void shared_wgmma<N>(float* sums, Descriptor a, Descriptor b, int adds) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " ADDS ", 0;"                                 \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." HALF "." HALF " "           \
                 SUMS ", " A_AND_B ", p, 1, 1, 0, 0; }"                                        \
                 : __VA_ARGS__ : "l"(a), "l"(b), "r"(adds));                                   \
  }
EVERY_WGMMA
