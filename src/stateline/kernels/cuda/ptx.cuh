// The GPU's instructions that C++ has no name for. Tests replace this file with an emulation.
// HALF is the activations' type as PTX spells it: "bf16" or "f16".
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

extern __shared__ __align__(1024) unsigned char shared[];

DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The shuffle tells the compiler that all lanes agree, so it does their arithmetic only once.
DEVICE unsigned warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// PDL: see kernels/triton/pdl.py for the rule.
DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Start copying 16 bytes to shared memory, or zeros if the source isn't `inside` its tensor.
DEVICE void copy_async(void* target, const void* source, bool inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(target)), "l"(source), "r"(inside ? 16 : 0) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// (bits & mask) | set, which the compiler would make two instructions.
DEVICE unsigned mask_and_set(unsigned bits, unsigned mask, unsigned set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(set));
  return bits;
}

// A pair is two 16-bit floats in one register.
DEVICE unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// One half of a pair, twice. It costs nothing, as an operand of `pair_fma`.
DEVICE unsigned repeated(unsigned pair, int half) {
  unsigned short halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

DEVICE unsigned to_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float to_float(unsigned short half) {
  float value = __uint_as_float(half << 16);
  if (!BFLOAT16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// Load four 8 x 8 matrices as tensor-core operands. Each lane points to one of their rows.
DEVICE void load_matrices(unsigned* operands, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(operands[0]), "=r"(operands[1]), "=r"(operands[2]), "=r"(operands[3])
               : "r"(shared_address(row)) : "memory");
}

// A warp adds a [16 x 16] times b [16 x 8] to its sums.
DEVICE void mma(float* sums, const unsigned* a, const unsigned* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#if WGMMA
// Hopper's wgmma: four warps start to add a [64 x 16] times b [16 x TOKENS] to their sums. b stays
// in shared memory, as a row of 128 bytes for each token, swizzled.
DEVICE void wgmma(float* sums, const unsigned* a, const void* b) {
  constexpr unsigned long long SWIZZLED_128 = 1ull << 62, EIGHT_ROWS = 64ull << 32 | 1 << 16;
  asm volatile("wgmma.mma_async.sync.aligned." WGMMA_SHAPE ".f32." HALF "." HALF " "
               WGMMA_OPERANDS ", 1, 1, 1, 0;"
               : WGMMA_SUMS("+f", sums)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                 "l"(SWIZZLED_128 | EIGHT_ROWS | shared_address(b) >> 4));
}
#endif

DEVICE void show_copies_to_wgmma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keep the compiler from moving a register's use across a wgmma's fence or wait.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
DEVICE void pin(unsigned& value) { asm volatile("" : "+r"(value) :: "memory"); }
