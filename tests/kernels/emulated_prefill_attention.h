// Stands in for kernels/cuda/prefill_attention.cuh, for clusters of one block.
#pragma once
#include "hopper.cuh"

template <int BLOCKS>
void copy_box(unsigned target, const TensorMap& map, const int (&at)[5], unsigned barrier) {
  int count = map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4];
  if (target % 1024 || map.box[0] != 64) abort();
  memset(shared + target, 0xFF, 2 * count);
  Barrier& it = barriers.at(barrier);
  it.copies.push_back([=, &it, at = std::to_array(at)] {
    for (int index = 0; index < count; index++) {
      long long source = map.address, rest = index, inside = true;
      for (int axis = 0; axis < 5; rest /= map.box[axis++]) {
        long long place = at[axis] + rest % map.box[axis];
        source += place * (axis ? map.strides[axis - 1] : 2);
        inside &= place >= 0 && place < map.shape[axis];
      }
      swizzled(target + 2 * index) = inside ? *(unsigned short*)source : 0;
    }
    it.bytes -= 2 * count, it.settle();
  });
}

inline void wgmma_scores(float* sums, unsigned long long a, unsigned long long b, bool adds) {
  auto left = [=](int row, int k) { return described(a, warp_index() % 4 * 16 + row, k); };
  start_wgmma(sums, KEYS, adds, left, [=](int k, int column) { return described(b, column, k); });
}

inline void wgmma_scores(float* sums, unsigned* a, unsigned long long b, bool adds) {
  auto right = [=](int k, int column) { return described(b, column, k); };
  start_wgmma(sums, KEYS, adds, in_registers(a), right);
}

inline void wgmma_totals(float* sums, const unsigned* a, unsigned long long b) {
  auto right = [=](int k, int column) { return described(b, k, column); };
  start_wgmma(sums, D, true, in_registers(a), right);
}
