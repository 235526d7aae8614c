// The instructions that only the scans need. Tests replace this file with an emulation.
#pragma once
#include "hopper.cuh"

DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Have TMA copy the 64 rows of 64 elements from here on. The barrier's phase waits for them too.
DEVICE void copy_square(void* target, const TensorMap& map, int row, int column, unsigned barrier) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%4], 64 * 64 * 2;"
               "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];"
               :: "r"(shared_address(target)), "l"(&map), "r"(column), "r"(row), "r"(barrier)
               : "memory");
}

// One instruction, with no branch. The compiler may split a plain store into four.
DEVICE void store_if(bool wanted, void* target, const uint4& piece) {
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %0, 0;"
               "@wanted st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               :: "r"(int(wanted)), "l"(target), "r"(piece.x), "r"(piece.y), "r"(piece.z),
                  "r"(piece.w));
}

// Keep the compiler from taking all that follows from a value out of a loop, into registers.
DEVICE unsigned unhoisted(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Both 16-bit floats, whichever the activations are.
struct Float16 {
  unsigned short bits;

  DEVICE static Float16 of(float value) {
    Float16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
  }

  DEVICE operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct Bfloat16 {
  unsigned short bits;

  DEVICE static Bfloat16 of(float value) {
    Bfloat16 half;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half.bits) : "f"(value));
    return half;
  }

  DEVICE operator float() const { return __uint_as_float(bits << 16); }
};

DEVICE unsigned to_float16_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// As `mma`, in float16.
DEVICE void float16_mma(float* sums, const unsigned* a, const unsigned* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The reverse of `load_matrices`.
DEVICE void store_matrices(void* row, const unsigned* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(row)), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]),
                  "r"(pairs[3]) : "memory");
}

// The reverse of `store_transposed`.
DEVICE void load_transposed(unsigned* pairs, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(shared_address(row)) : "memory");
}

// Four warps start a [64 x 16] times b [16 x 64], which replaces their sums unless it `adds`.
// Each row of b in shared memory is one of its columns.
#define SQUARE "wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF "." HALF " " SUM_OPERANDS

#define FROM_SHARED(USE, ADDS) \
  asm volatile(SQUARE ", %32, %33, " #ADDS ", 1, 1, 0, 0;" : SUMS(USE, sums) : "l"(a), "l"(b))
#define FROM_REGISTERS(USE, ADDS, BY_ROWS)                                          \
  asm volatile(SQUARE ", {%32, %33, %34, %35}, %36, " #ADDS ", 1, 1, " #BY_ROWS ";" \
               : SUMS(USE, sums) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

DEVICE void square_wgmma(float* sums, Descriptor a, Descriptor b, bool adds) {
  if (adds) FROM_SHARED("+f", 1);
  else FROM_SHARED("=f", 0);
}

DEVICE void square_wgmma(float* sums, const unsigned* a, Descriptor b, bool adds) {
  if (adds) FROM_REGISTERS("+f", 1, 0);
  else FROM_REGISTERS("=f", 0, 0);
}

// Here b's rows in shared memory are its rows.
DEVICE void add_wgmma_by_rows(float* sums, const unsigned* a, Descriptor b) {
  FROM_REGISTERS("+f", 1, 1);
}
