// The instructions that only prefill_attention.cu needs. Tests replace this file with an emulation.
#pragma once
#include "hopper.cuh"

// Start copying the map's box at these coordinates to the same place in BLOCKS blocks of the
// cluster. What lies outside the tensor arrives as zeros.
template <int BLOCKS>
DEVICE void copy_box(unsigned target, const TensorMap& map, const int (&at)[5], unsigned barrier) {
#define COPY "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(target), "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), \
                 "r"(at[4]), "r"(barrier), "h"((unsigned short)((1 << BLOCKS) - 1))
  if constexpr (BLOCKS == 1)
    asm volatile(COPY " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" :: OPERANDS : "memory");
  else
    asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
                 :: OPERANDS : "memory");
#undef COPY
#undef OPERANDS
}

// The three wgmmas of attention, each 64 rows by 16 deep. An operand in shared memory is given by
// its descriptor. Inline PTX has no loop over its operands, so macros list them.
#define WGMMA_OF(shape) "wgmma.mma_async.sync.aligned." shape ".f32." HALF "." HALF " "

DEVICE void wgmma_scores(float* sums, unsigned long long a, unsigned long long b, bool adds) {
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " SHARED_SCORES_FLAG ", 0;"
               WGMMA_OF(SCORES_SHAPE) SHARED_SCORES_OPERANDS ", adds, 1, 1, 0, 0; }"
               : SCORES_SUMS(sums) : "l"(a), "l"(b), "r"(int(adds)));
}

DEVICE void wgmma_scores(float* sums, const unsigned* a, unsigned long long b, bool adds) {
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " SCORES_FLAG ", 0;"
               WGMMA_OF(SCORES_SHAPE) SCORES_OPERANDS ", adds, 1, 1, 0; }"
               : SCORES_SUMS(sums)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)));
}

// Here b is stored transposed.
DEVICE void wgmma_totals(float* sums, const unsigned* a, unsigned long long b) {
  asm volatile(WGMMA_OF(TOTALS_SHAPE) TOTALS_OPERANDS ", 1, 1, 1, 1;"
               : TOTALS_SUMS(sums) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}
