// Hopper's instructions for a pipeline of TMA copies and wgmmas. Tests replace this file with an
// emulation. Shared memory is named by its 32-bit addresses.
#pragma once
#include "ptx.cuh"

struct alignas(64) TensorMap { unsigned char opaque[128]; };

// An mbarrier ends a phase when it has had all its arrivals, and all the bytes that they expect.
DEVICE void init_barrier(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

DEVICE void arrive_expecting(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(barrier), "r"(bytes) : "memory");
}

// Wait until a phase of this parity has ended. A new barrier has just ended an odd one.
DEVICE void wait_for_phase(unsigned barrier, int parity) {
  asm volatile("{ .reg .pred ended; again:\n"
               "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
               "@!ended bra again; }" :: "r"(barrier), "r"(parity) : "memory");
}

// A named barrier, which `threads` threads either wait at or only pass.
DEVICE void wait_at(int name, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(name), "r"(threads) : "memory");
}

DEVICE void pass_by(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(name), "r"(threads) : "memory");
}

// True in one lane of the warp.
DEVICE bool elected() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// The blocks of a cluster can reach one another's shared memory.
DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE void fence_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }

DEVICE unsigned in_block(unsigned address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE void arrive_in_block(unsigned barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
               :: "r"(in_block(barrier, rank)) : "memory");
}

DEVICE void store_in_block(unsigned address, int rank, int value) {
  asm volatile("st.shared::cluster.u32 [%0], %1;"
               :: "r"(in_block(address, rank)), "r"(value) : "memory");
}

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

// A warpgroup gives up registers, or takes those that another gave up.
template <int COUNT> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}

template <int COUNT> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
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
