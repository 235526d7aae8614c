// What the CPU's kernels share: dtypes, vector arithmetic, and the step's spans and tiles.
//
// A library is compiled with the macros T, which is the model's dtype, and U, which is a second
// dtype that each file names. Arithmetic is in float32. Each kernel takes one struct of 8-byte
// fields, and strides count elements. Nothing calls libm in a loop, so that loops vectorize.

#include <stdint.h>
#include <string.h>

using Index = int64_t;
using float32 = float;
using int8 = int8_t;

template <class To, class From>
inline To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline uint32_t bits_of(float x) { return bit_cast<uint32_t>(x); }
inline float from_bits(uint32_t bits) { return bit_cast<float>(bits); }
inline float larger(float a, float b) { return a < b ? b : a; }  // a NaN in `a` stays
inline float smaller(float a, float b) { return a > b ? b : a; }

// Each 16-bit float converts to and from float32. It rounds to nearest, with ties to even.
enum bfloat16 : uint16_t {};
enum float16 : uint16_t {};

inline float load(float x) { return x; }
inline float load(int8 x) { return x; }
inline float load(bfloat16 x) { return from_bits(uint32_t(x) << 16); }
inline float load(float16 x) {
  uint32_t magnitude = x & 0x7fff, sign = uint32_t(x & 0x8000) << 16;
  uint32_t finite = bits_of(from_bits(magnitude << 13) * 0x1p112f);  // the biases differ by 112
  return from_bits(sign | finite | (magnitude >= 0x7c00 ? 0x7f800000 : 0));
}

inline void store(float& to, float x) { to = x; }
inline void store(int8& to, float x) { to = int8(int(__builtin_rintf(x))); }
inline void store(bfloat16& to, float x) {
  uint32_t bits = bits_of(x);
  to = bfloat16(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
inline void store(float16& to, float x) {
  uint32_t magnitude = bits_of(x) & 0x7fffffff;
  uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  uint32_t subnormal = bits_of(from_bits(magnitude) + 0.5f) - bits_of(0.5f);  // in units of 2^-24
  uint32_t finite = magnitude < bits_of(0x1p-14f) ? subnormal : normal;
  uint32_t half = magnitude < bits_of(0x1p16f) ? finite : x != x ? 0x7e00 : 0x7c00;
  to = float16((bits_of(x) >> 16 & 0x8000) | half);
}

// e^x as 2^n e^r, with a Taylor series for e^r. It stays within the normal numbers.
inline float fast_exp(float x) {
  x = smaller(larger(x, -87.f), 88.f);
  float n = __builtin_rintf(x * 1.44269504f);
  float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts; the first is exact
  float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
  float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail)));
  return series * from_bits(uint32_t(int(n) + 127) << 23);
}

inline float sigmoid(float x) { return 1 / (1 + fast_exp(-x)); }
inline float silu(float x) { return x * sigmoid(x); }

constexpr Index LANES = 32;  // independent sums, which hide the latency of an addition

// It prefetches `AHEAD` bytes past `a`, since the hardware's prefetcher stops at each page's end.
template <Index AHEAD = 0, class A>
inline float dot(const A* a, const float* b, Index size) {
  float lanes[LANES] = {}, sum = 0;
  Index i = 0;
  for (; i + LANES <= size; i += LANES) {
    for (Index byte = 0; AHEAD && byte < LANES * Index(sizeof *a); byte += 64)
      __builtin_prefetch((const char*)(a + i) + AHEAD + byte);
#pragma omp simd
    for (Index lane = 0; lane < LANES; lane++) lanes[lane] += load(a[i + lane]) * b[i + lane];
  }
  for (; i < size; i++) sum += load(a[i]) * b[i];
#pragma omp simd reduction(+ : sum)
  for (Index lane = 0; lane < LANES / 2; lane++) sum += lanes[lane] + lanes[lane + LANES / 2];
  return sum;
}

template <class A>
inline void load_row(float* to, const A* from, Index size) {
  for (Index i = 0; i < size; i++) to[i] = load(from[i]);
}

template <class A>
inline void store_row(A* to, const float* from, Index size) {
  for (Index i = 0; i < size; i++) store(to[i], from[i]);
}

inline float inverse_rms(const float* x, Index size, float eps) {
  return 1 / __builtin_sqrtf(dot(x, x, size) / size + eps);
}

// A matrix whose rows are contiguous.
template <class A>
struct Rows {
  A* first;
  Index stride;
  A* operator[](Index row) const { return first + row * stride; }
};

// As `Span` in step.py.
struct Span {
  int32_t row, first_token, size, first_scan_chunk, settled, start, folded, fold_to;
};

// A step's spans, and a page table for each of the arena's rows.
struct Batch {
  const Span* spans;
  Index count;
  Rows<const int32_t> tables;
};

// As `Tiles` in arena.py.
template <class A>
struct Tiles {
  Rows<A> pages;
  Index slot_stride, slots_per_page, first_slot;

  A* find(const int32_t* table, Index tile) const {
    Index slot = first_slot + tile;
    return pages[table[slot / slots_per_page]] + slot % slots_per_page * slot_stride;
  }
};
