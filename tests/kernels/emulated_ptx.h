// Stands in for kernels/cuda/ptx.cuh, so that a CUDA kernel runs on a CPU.
//
// Each thread is a coroutine. A warp runs on to the block's next barrier before another warp
// starts, and asynchronous work is done as late as it may be, so a missing wait gives garbage.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <vector>

#define DEVICE inline
#define UNROLL
#define __global__
#define __launch_bounds__(...)
#define __expf std::exp
#define __fdividef(a, b) ((a) / (b))
#define __ldcs(at) (*(at))
#define __stcs(at, value) (*(at) = (value))
using std::min;

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct Dim { unsigned x, y, z; };
static Dim threadIdx, blockIdx, gridDim;
alignas(1024) static unsigned char shared[SHARED_BYTES];

struct Pending {
  std::deque<std::vector<std::function<void()>>> groups{1};
  void finish(size_t but) {
    for (; groups.size() > but + 1; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};

enum Pause { FOR_WARP, FOR_BLOCK, FOR_GOOD };
struct Thread {
  ucontext_t context;
  Pause pause;
  Pending copies, wgmmas;
  std::vector<char> stack = std::vector<char>(1 << 16);
};
static ucontext_t scheduler;
static Thread* self;

inline void yield(Pause pause) { self->pause = pause, swapcontext(&self->context, &scheduler); }
inline void __syncthreads() { yield(FOR_BLOCK); }

template <class Value> std::array<Value, 32> from_every_lane(Value own) {
  static std::array<Value, 32> values;
  values[threadIdx.x % 32] = own, yield(FOR_WARP);
  auto all = values;
  yield(FOR_WARP);
  return all;
}

inline void run_block(int count, void (*kernel)()) {
  static std::vector<Thread> threads(count);
  memset(shared, 0xFF, SHARED_BYTES);  // NaN
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    thread.pause = FOR_BLOCK;
    thread.context.uc_link = &scheduler, thread.copies = thread.wgmmas = {};
    makecontext(&thread.context, kernel, 0);
  }
  auto running = [](Thread& thread) { return thread.pause != FOR_GOOD; };
  while (std::any_of(threads.begin(), threads.end(), running))
    for (int warp = 0; warp < count; warp += 32) if (running(threads[warp])) do {
      for (threadIdx.x = warp; threadIdx.x < warp + 32u; threadIdx.x++) {
        self = &threads[threadIdx.x], self->pause = FOR_GOOD;
        swapcontext(&scheduler, &self->context);
      }
    } while (self->pause == FOR_WARP);
}

inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline unsigned warp_index() { return threadIdx.x / 32; }
inline void let_next_start() {}
inline void wait_for_inputs() {}

inline void copy_async(void* target, const void* source, bool inside) {
  if ((size_t(target) | size_t(source)) % 16) abort();
  memset(target, 0xFF, 16);
  auto copy = [=] { inside ? memcpy(target, source, 16) : memset(target, 0, 16); };
  self->copies.groups.back().push_back(copy);
}
inline void commit_copies() { self->copies.groups.emplace_back(); }
template <int PENDING> void wait_for_copies() { self->copies.finish(PENDING); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned long long bytes = (unsigned long long)high << 32 | low, result = 0;
  for (int at = 0; at < 4; at++) result |= (bytes >> 8 * (choice >> 4 * at & 7) & 0xFF) << 8 * at;
  return result;
}

inline float to_float(unsigned short half) {
  if (BFLOAT16) return std::bit_cast<float>(unsigned(half) << 16);
  return std::bit_cast<_Float16>(half);
}

inline unsigned to_bfloat16(float value) {
  unsigned bits = std::bit_cast<unsigned>(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline unsigned to_half(float value) {
  return BFLOAT16 ? to_bfloat16(value) : std::bit_cast<unsigned short>(_Float16(value));
}

inline unsigned to_pair(float low, float high) { return to_half(low) | to_half(high) << 16; }
inline unsigned repeated(unsigned pair, int half) { return (pair >> 16 * half & 0xFFFF) * 0x10001; }
inline unsigned mask_and_set(unsigned x, unsigned mask, unsigned set) { return x & mask | set; }

inline unsigned pair_fma(unsigned a, unsigned b, unsigned c) {
  auto half = [&](int at) { return to_float(a >> at) * to_float(b >> at) + to_float(c >> at); };
  return to_pair(half(0), half(16));
}

inline void load_matrices(unsigned* operands, const void* row) {
  auto rows = from_every_lane((const unsigned*)row);
  for (int index = 0; index < 4; index++)
    operands[index] = rows[8 * index + threadIdx.x % 32 / 4][threadIdx.x % 4];
}

typedef std::array<std::array<unsigned, 4>, 32> Operands;

// Add a lane's 4 results for 8 columns of b, which is a function of the depth and the column.
template <class B> void accumulate(float* sums, int lane, const Operands& a, B b) {
  for (int index = 0; index < 4; index++)
    for (int k = 0; k < 16; k++) {
      unsigned pair = a[lane / 4 * 4 + k % 8 / 2][k / 8 * 2 + index / 2];
      sums[index] += to_float(pair >> k % 2 * 16) * to_float(b(k, lane % 4 * 2 + index % 2));
    }
}

inline void mma(float* sums, const unsigned* a, const unsigned* b) {
  Operands left = from_every_lane(std::array{a[0], a[1], a[2], a[3]});
  auto right = from_every_lane(std::array{b[0], b[1]});
  auto at = [&](int k, int column) { return right[4 * column + k % 8 / 2][k / 8] >> k % 2 * 16; };
  accumulate(sums, threadIdx.x % 32, left, at);
}

#ifdef WGMMA_SHAPE
inline void wgmma(float* sums, const unsigned* a, const void* b) {
  Operands left = from_every_lane(std::array{a[0], a[1], a[2], a[3]});
  self->wgmmas.groups.back().push_back([=] {
    for (int first = 0; first < TOKENS; first += 8)
      accumulate(sums + first / 2, threadIdx.x % 32, left, [&](int k, int column) {
        size_t address = size_t(b) + 128 * (first + column) + 2 * k;
        return *(const unsigned short*)(address ^ (address >> 7 & 7) << 4);
      });
  });
}
#endif

inline void show_copies_to_wgmma() {}
inline void begin_wgmmas() {}
inline void commit_wgmmas() { self->wgmmas.groups.emplace_back(); }
template <int PENDING> void wait_for_wgmmas() { self->wgmmas.finish(PENDING); }
template <class Value> void pin(Value&) {}
