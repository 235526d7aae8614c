// Stands in for kernels/cuda/hopper.cuh.
//
// A warp runs until it must wait. A copy spoils its target at once, and arrives only when its
// barrier is waited for. So a stage that is released too early, or read too early, gives NaN.
#pragma once
#include <map>
#include <utility>

#include "ptx.cuh"

#define __grid_constant__
#define __int_as_float std::bit_cast<float>

struct alignas(64) TensorMap { long long address, shape[5], strides[4], box[5]; };

inline unsigned shared_address(const void* pointer) { return (unsigned char*)pointer - shared; }

inline unsigned short& swizzled(unsigned address) {
  return *(unsigned short*)(shared + (address ^ (address >> 7 & 7) << 4));
}

template <class Value> Value __shfl_sync(unsigned, Value own, int lane) {
  return from_every_lane(own)[lane];
}
inline auto __shfl_xor_sync(unsigned, auto own, int bits) {
  return from_every_lane(own)[threadIdx.x % 32 ^ bits];
}
inline bool __any_sync(unsigned, bool own) { return std::ranges::max(from_every_lane(own)); }
inline void __syncwarp() { yield(FOR_WARP); }
inline bool elected() { return threadIdx.x % 32 == 0; }

inline unsigned atomicInc(unsigned* counter, unsigned most) {
  unsigned before = *counter;
  *counter = before < most ? before + 1 : 0;
  return before;
}

inline void wait_until(auto condition) {
  for (int turns = 0; !__shfl_sync(~0u, condition(), 0); turns++) {
    if (turns > 10000) abort();  // a deadlock
    yield(FOR_BLOCK);
  }
}

struct MBarrier {
  unsigned long long state;

  operator unsigned() const { return shared_address(this); }
};

struct Barrier {
  int arrivals, missing = arrivals, bytes = 0, phase = 0;
  std::vector<std::function<void()>> copies;

  void settle() { if (!missing && !bytes) missing = arrivals, phase++; }
};
static std::map<unsigned, Barrier> barriers;
static std::map<int, std::pair<int, int>> named_barriers;  // arrivals, and phases

inline void init_barrier(unsigned barrier, int arrivals) {
  barriers[barrier] = {arrivals}, named_barriers.clear();
}

inline void arrive_expecting(unsigned barrier, int bytes) {
  Barrier& it = barriers.at(barrier);
  it.bytes += bytes, it.missing--, it.settle();
}
inline void arrive(unsigned barrier) { arrive_expecting(barrier, 0); }

// The barrier takes over the copies that aren't yet committed.
inline void arrive_after_copies(unsigned barrier) {
  barriers.at(barrier).copies.push_back([=, own = std::exchange(self->copies.groups.back(), {})] {
    for (auto& copy : own) copy();
    arrive(barrier);
  });
}

inline void stream_bytes(void* target, const void* source, int bytes, unsigned barrier) {
  if ((size_t(target) | size_t(source) | bytes) % 16) abort();
  memset(target, 0xFF, bytes);
  Barrier& it = barriers.at(barrier);
  it.copies.push_back([=, &it] { memcpy(target, source, bytes), it.bytes -= bytes, it.settle(); });
}

inline void wait_for_phase(unsigned barrier, int parity) {
  Barrier& it = barriers.at(barrier);
  wait_until([&] {
    if (it.phase % 2 == parity)
      for (; !it.copies.empty(); it.copies.pop_back()) it.copies.back()();
    return it.phase % 2 != parity;
  });
}

inline void pass_by(int name, int threads) {
  auto& [arrivals, phase] = named_barriers[name];
  if (++arrivals == threads) arrivals = 0, phase++;
}

inline void wait_at(int name, int threads) {
  int phase = named_barriers[name].second;
  pass_by(name, threads), __syncwarp();
  wait_until([&] { return named_barriers[name].second > phase; });
}

void sync_cluster(), fence_cluster(), arrive_in_block(...), store_in_block(...);

template <int COUNT> void shrink_registers() {}
template <int COUNT> void grow_registers() {}
inline float fast_exp2(float x) { return std::exp2(x); }

inline void store_transposed(void* row, const unsigned* pairs) {
  auto rows = from_every_lane((unsigned short*)row);
  for (int index = 0, lane = threadIdx.x % 32; index < 8; index++)
    rows[index / 2 * 8 + lane % 4 * 2 + index % 2][lane / 4] = pairs[index / 2] >> index % 2 * 16;
  __syncwarp();
}

typedef unsigned long long Descriptor;

inline Descriptor descriptor(const void* rows) { return 64ull << 32 | shared_address(rows) >> 4; }

// An element of an operand that is stored as rows of 64, in atoms of 8 rows.
inline unsigned short described(unsigned long long descriptor, int row, int column) {
  auto field = [&](int bit) { return (descriptor >> bit & 0x3FFF) << 4; };
  unsigned atom = field(0) + row / 8 * field(32) + column / 64 * field(16);
  return swizzled(atom + row % 8 * 128 + column % 64 * 2);
}

// a is a function of the warp's row and the depth, and b of the depth and the column.
inline void start_wgmma(float* sums, int columns, bool adds, auto a, auto b) {
  self->wgmmas.groups.back().push_back([=] {
    for (int i = 0, lane = threadIdx.x % 32; i < columns / 2; i++) {
      int row = lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (!adds) sums[i] = 0;
      for (int k = 0; k < 16; k++) sums[i] += to_float(a(row, k)) * to_float(b(k, column));
    }
  });
}

inline auto in_registers(const unsigned* a) {
  return [all = from_every_lane(std::array{a[0], a[1], a[2], a[3]})](int row, int k) {
    return all[row % 8 * 4 + k % 8 / 2][k / 8 * 2 + row / 8] >> k % 2 * 16;
  };
}
