// Stands in for kernels/cuda/scan.cuh.
#pragma once
#include "hopper.cuh"

#define __uint_as_float(bits) std::bit_cast<float>(unsigned(bits))
#define __float_as_int std::bit_cast<int>
using std::max;

struct alignas(8) float2 { float x, y; };

inline float fast_tanh(float x) { return std::tanh(x); }
inline unsigned unhoisted(unsigned value) { return value; }

inline void store_if(bool wanted, void* target, const uint4& piece) {
  if (wanted) *(uint4*)target = piece;
}

inline void copy_square(void* target, const TensorMap& map, int row, int column, unsigned barrier) {
  constexpr int SIDE = 64, BYTES = SIDE * SIDE * 2;
  if (row < 0 || row + SIDE > map.shape[1] || column + SIDE > map.shape[0]) abort();
  memset(target, 0xFF, BYTES);
  Barrier& it = barriers.at(barrier);
  it.bytes += BYTES;
  it.copies.push_back([=, &it] {
    for (int index = 0; index < SIDE * SIDE; index++) {
      auto source = (const unsigned short*)(map.address + (row + index / SIDE) * map.strides[0]);
      swizzled(shared_address(target) + 2 * index) = source[column + index % SIDE];
    }
    it.bytes -= BYTES, it.settle();
  });
}

struct Float16 {
  unsigned short bits;

  static Float16 of(float value) { return {std::bit_cast<unsigned short>(_Float16(value))}; }
  operator float() const { return std::bit_cast<_Float16>(bits); }
};

struct Bfloat16 {
  unsigned short bits;

  static Bfloat16 of(float value) { return {(unsigned short)to_bfloat16(value)}; }
  operator float() const { return __uint_as_float(bits << 16); }
};

inline unsigned to_float16_pair(float low, float high) {
  return Float16::of(low).bits | Float16::of(high).bits << 16;
}

inline void float16_mma(float* sums, const unsigned* a, const unsigned* b) {
  auto left = in_registers(a);
  auto right = from_every_lane(std::array{b[0], b[1]});
  auto widened = [](unsigned bits) { return float(Float16{(unsigned short)bits}); };
  for (int index = 0, lane = threadIdx.x % 32; index < 4; index++)
    for (int k = 0; k < 16; k++) {
      unsigned pair = right[(lane % 4 * 2 + index % 2) * 4 + k % 8 / 2][k / 8];
      sums[index] += widened(left(lane / 4 + index / 2 * 8, k)) * widened(pair >> k % 2 * 16);
    }
}

inline void store_matrices(void* row, const unsigned* pairs) {
  auto rows = from_every_lane((unsigned*)row);
  for (int index = 0, lane = threadIdx.x % 32; index < 4; index++)
    rows[8 * index + lane / 4][lane % 4] = pairs[index];
  __syncwarp();
}

inline void load_transposed(unsigned* pairs, const void* row) {
  auto rows = from_every_lane((const unsigned short*)row);
  for (int index = 0, lane = threadIdx.x % 32; index < 4; index++) {
    auto own = &rows[8 * index + lane % 4 * 2];
    pairs[index] = own[0][lane / 4] | own[1][lane / 4] << 16;
  }
  __syncwarp();
}

inline auto by_columns(Descriptor b) {
  return [=](int k, int column) { return described(b, column, k); };
}

inline void square_wgmma(float* sums, Descriptor a, Descriptor b, bool adds) {
  auto left = [=](int row, int k) { return described(a, warp_index() % 4 * 16 + row, k); };
  start_wgmma(sums, 64, adds, left, by_columns(b));
}

inline void square_wgmma(float* sums, const unsigned* a, Descriptor b, bool adds) {
  start_wgmma(sums, 64, adds, in_registers(a), by_columns(b));
}

inline void add_wgmma_by_rows(float* sums, const unsigned* a, Descriptor b) {
  auto right = [=](int k, int column) { return described(b, k, column); };
  start_wgmma(sums, 64, true, in_registers(a), right);
}
