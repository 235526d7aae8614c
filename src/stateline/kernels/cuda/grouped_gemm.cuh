// The instructions that only grouped_gemm.cu needs.
#pragma once
#include "hopper.cuh"

DEVICE void sync_warpgroup(int group) { wait_at(group + 1, 128); }

// Start to copy the box at these coordinates, innermost first, perhaps to the same place in all the
// cluster's blocks. What lies outside becomes zeros.
DEVICE void copy_box(void* target, const TensorMap& map, int x, int y, int z, unsigned barrier,
                     bool to_all) {
#define COPY(MULTICAST, MASK)                                                                    \
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::" EVICTION ".b64 policy;"        \
               "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"     \
               MULTICAST ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], " MASK "policy; }"     \
               :: "r"(shared_address(target)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier),  \
                  "h"((unsigned short)((1 << CLUSTER) - 1)) : "memory")
  if (CLUSTER > 1 && to_all) COPY(".multicast::cluster", "%6, ");
  else COPY("", "");
#undef COPY
}

// Store to a block of the cluster. That block's barrier counts the four bytes, as it does TMA's.
DEVICE void send_to_block(int& target, int value, unsigned barrier, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               :: "r"(in_block(shared_address(&target), rank)), "r"(value),
                  "r"(in_block(barrier, rank)) : "memory");
}

// Move on by 128 bytes, and then `copy_async` if that is `wanted`. It is one statement because the
// compiler would otherwise work out each address anew, in four times the instructions.
DEVICE void advance_and_copy(unsigned target, const uint4*& source, bool wanted) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %2, 0; add.s64 %0, %0, 128;"
               "@wanted cp.async.cg.shared.global [%1], [%0], 16; }"
               : "+l"(source) : "r"(target), "r"(int(wanted)) : "memory");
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
