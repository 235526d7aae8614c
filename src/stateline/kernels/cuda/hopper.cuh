// Hopper's barriers, clusters and warpgroups. Shared memory is named by its 32-bit addresses.
// Tests replace this file with an emulation.
#pragma once
#include "ptx.cuh"

struct alignas(64) TensorMap { unsigned char opaque[128]; };

struct MBarrier {
  unsigned long long state;

  DEVICE operator unsigned() const { return shared_address(this); }
};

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

// Arrive once this thread's `copy_async`s have ended.
DEVICE void arrive_after_copies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];"
               :: "r"(barrier) : "memory");
}

// Have TMA copy bytes that won't be read again soon. The barrier counts them.
DEVICE void stream_bytes(void* target, const void* source, int bytes, unsigned barrier) {
  asm volatile("{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], policy; }"
               :: "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}

// Wait until a phase of this parity has ended. A new barrier has just ended an odd one.
DEVICE void wait_for_phase(unsigned barrier, int parity) {
  unsigned ended;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p; }" : "=r"(ended) : "r"(barrier), "r"(parity) : "memory");
  } while (!ended);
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

// A warpgroup gives up registers, or takes those that another gave up.
template <int COUNT> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}

template <int COUNT> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}

// Store four 8 x 8 matrices, each transposed. Each lane points to one of the rows that result.
DEVICE void store_transposed(void* row, const unsigned* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
                  "r"(pairs[3]) : "memory");
}

typedef unsigned long long Descriptor;

// How wgmma finds an operand whose rows are 128 bytes, swizzled. Adding 1 moves it by 16 bytes.
DEVICE Descriptor descriptor(const void* rows) {
  constexpr unsigned long long SWIZZLED_128 = 1ull << 62, EIGHT_ROWS = 64ull << 32 | 1 << 16;
  return SWIZZLED_128 | EIGHT_ROWS | (shared_address(rows) & 0x3FFFF) >> 4;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
