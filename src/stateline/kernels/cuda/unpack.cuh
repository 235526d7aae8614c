// Turns a fragment of codes into tensor-core operands, with no conversion instruction.
//
// A fragment is 16 rows by 64 columns, in the layout of `repack` in kernels/triton/packed.py. Each
// lane has a word for every 16 columns, whose nibbles i and i + 4 are the pair of operand i. An
// even operand is of the lane's upper row, and an odd one of the row 8 below. 8-bit codes are two
// such planes, of their low nibbles and of their high ones.
#pragma once
#include "ptx.cuh"

constexpr int PLANES = BITS / 4, FRAGMENT_BYTES = 512 * PLANES;
constexpr int SCALE_BYTES = FP4 ? 16 : 32, ZERO_BYTES = HAS_ZEROS ? 16 : 0;  // for 16 rows' group

constexpr unsigned BOTH = 0x10001;  // times a half, gives a pair
constexpr unsigned SIGNS = 0x8000 * BOTH;
constexpr unsigned ONE = (BFLOAT16 ? 0x3F80 : 0x3C00) * BOTH;
constexpr unsigned SIXTEEN = (BFLOAT16 ? 0x4180 : 0x4C00) * BOTH;
// The power of two whose last bit is worth 1. With a nibble in its low bits, it is their sum.
constexpr unsigned MAGIC = (BFLOAT16 ? 0x4300 : 0x6400) * BOTH;
// FP4 weights come out 2**14 times too small, in either dtype.
constexpr float UNPACKED_SCALE = FP4 ? 1 << 14 : 1;

// Two bytes, as the low bytes of a pair.
DEVICE unsigned spread(const unsigned char* bytes) {
  return __byte_perm(*(const unsigned short*)bytes, 0, 0x4140);
}

// The scales of a lane's two rows, as a pair.
DEVICE unsigned load_scales(const unsigned char* group, int row) {
  if (!FP4) return *(const unsigned*)(group + 4 * row);
  // In bfloat16, the largest exponents make up for most of what `fp4_pair` lacks.
  return BFLOAT16 ? spread(group + 2 * row) * 16 + 0x7000 * BOTH : spread(group + 2 * row) << 7;
}

// One plane's nibbles of the two rows' zero points, as what cancels them and MAGIC in a sum.
DEVICE unsigned load_offsets(const unsigned char* group, int row, int plane) {
  unsigned zeros = HAS_ZEROS ? spread(group + 2 * row) : (1 << (BITS - 1)) * BOTH;
  if (PLANES > 1) zeros = zeros >> 4 * plane & 0xF * BOTH;
  return zeros | MAGIC | SIGNS;
}

DEVICE unsigned integer_pair(unsigned word, int operand, unsigned offsets) {
  unsigned biased = mask_and_set(word >> 4 * operand, 0xF * BOTH, MAGIC);
  return pair_fma(biased, ONE, repeated(offsets, operand % 2));
}

// Put each code's sign in a float's, and its other bits across the bottom of the exponent.
// That is its value times a tiny power of two, and 0.5 is rightly subnormal.
DEVICE unsigned fp4_pair(unsigned word, int operand) {
  if (!BFLOAT16) {
    unsigned top = word << (12 - 4 * operand);
    return mask_and_set(top, SIGNS, top >> 3 & 0x0E00 * BOTH);
  }
  int shift = operand % 2 * 4;  // one multiplication copies the nibble to bits 6 and 12
  unsigned nibbles = word >> operand / 2 * 8 & 0xF * BOTH << shift;
  return nibbles * (0x1040 >> shift) & 0x81C0 * BOTH;
}

// Fill in the operands of a fragment's four steps. `column` is its first, counted from the start
// of the first of `scales` and `zeros`.
DEVICE void unpack(unsigned (&operands)[4][4], const unsigned char* codes,
                   const unsigned char* scales, const unsigned char* zeros, int column) {
  int lane = threadIdx.x % 32, row = lane / 4;
  alignas(16) unsigned words[PLANES][4];
  UNROLL for (int plane = 0; plane < PLANES; plane++)
    *(uint4*)words[plane] = ((const uint4*)codes)[32 * plane + lane];
  UNROLL for (int step = 0; step < 4; step++) {
    int group = column / GROUP_SIZE + step * 16 / GROUP_SIZE;
    unsigned scale = load_scales(scales + group * SCALE_BYTES, row);
    UNROLL for (int operand = 0; operand < 4; operand++) {
      auto plane = [&](int index) {
        unsigned offsets = load_offsets(zeros + group * ZERO_BYTES, row, index);
        return integer_pair(words[index][step], operand, offsets);
      };
      unsigned value = FP4 ? fp4_pair(words[0][step], operand) : plane(0);
      if (PLANES > 1) value = pair_fma(plane(PLANES - 1), SIXTEEN, value);
      operands[step][operand] = pair_fma(value, repeated(scale, operand % 2), SIGNS);
    }
  }
}
