// The batch-invariant GEMM and attention. U is the dtype of the result.
//
// One piece of code computes every output, however many tokens there are, so the compiler can't
// round one differently from another.

#include <vector>

#include "common.h"

#if defined(__AVX512F__)
constexpr Index WIDTH = 16, TILE_TOKENS = 4;
#elif defined(__AVX__)
constexpr Index WIDTH = 8, TILE_TOKENS = 3;  // as many as 16 registers hold
#else
constexpr Index WIDTH = 4, TILE_TOKENS = 3;
#endif
constexpr Index TILE_ROWS = 4;
constexpr Index CACHED_BYTES = 1 << 19;  // of inputs, which stay in L2 while the weight streams by
constexpr Index PARALLEL_PRODUCTS = 1 << 15;  // fewer don't repay the waking of other threads

using Vector = float __attribute__((vector_size(WIDTH * sizeof(float))));

struct Gemm {
  Index threads, tokens, rows, depth;
  Rows<const T> x, weight;
  const T* bias;
  U* y;
};

// Each operand has `vectors` to a row. It prefetches `bytes` of `ahead` with each of those.
__attribute__((noinline)) static void multiply_tile(
    float (&sums)[TILE_TOKENS][TILE_ROWS], const Vector* x, const Vector* weight, Index vectors,
    const char* ahead, Index bytes) {
  Vector lanes[TILE_TOKENS][TILE_ROWS] = {};
  for (Index i = 0; i < vectors; i++, ahead += bytes) {
    for (Index byte = 0; byte < TILE_ROWS * WIDTH * Index(sizeof(T)); byte += 64)
      __builtin_prefetch(ahead + byte);
    for (Index token = 0; token < TILE_TOKENS; token++)
      for (Index row = 0; row < TILE_ROWS; row++)
        lanes[token][row] += x[token * vectors + i] * weight[row * vectors + i];
  }
  float stored[WIDTH][TILE_TOKENS][TILE_ROWS];
  for (Index token = 0; token < TILE_TOKENS; token++)
    for (Index row = 0; row < TILE_ROWS; row++)
      for (Index lane = 0; lane < WIDTH; lane++) stored[lane][token][row] = lanes[token][row][lane];
  memset(sums, 0, sizeof sums);
  for (Index lane = 0; lane < WIDTH; lane++)
    for (Index token = 0; token < TILE_TOKENS; token++)
      for (Index row = 0; row < TILE_ROWS; row++) sums[token][row] += stored[lane][token][row];
}

static Index least(Index a, Index b) { return a < b ? a : b; }

// Both operands are converted to float32, and padded with zeros to whole tiles.
extern "C" void gemm(const Gemm& a) {
  const Index vectors = (a.depth + WIDTH - 1) / WIDTH;
  const Index at_once = (CACHED_BYTES / (TILE_TOKENS * vectors * sizeof(Vector)) + 1) * TILE_TOKENS;
  const bool parallel = a.tokens * a.rows * a.depth > PARALLEL_PRODUCTS;
  std::vector<Vector> x((least(a.tokens, at_once) + TILE_TOKENS - 1) * vectors);
  for (Index first = 0; first < a.tokens; first += at_once) {
    const Index tokens = least(at_once, a.tokens - first);
    for (Index token = 0; token < tokens; token++)
      load_row((float*)&x[token * vectors], a.x[first + token], a.depth);
#pragma omp parallel num_threads(a.threads) if (parallel)
    {
      std::vector<Vector> weight(TILE_ROWS * vectors);
#pragma omp for
      for (Index row = 0; row < a.rows; row += TILE_ROWS) {
        const Index rows = least(TILE_ROWS, a.rows - row);
        for (Index i = 0; i < rows; i++)
          load_row((float*)&weight[i * vectors], a.weight[row + i], a.depth);
        for (Index token = 0; token < tokens; token += TILE_TOKENS) {
          float sums[TILE_TOKENS][TILE_ROWS];
          multiply_tile(sums, &x[token * vectors], weight.data(), vectors,
                        (const char*)a.weight[row + TILE_ROWS],
                        token ? 0 : TILE_ROWS * WIDTH * sizeof(T));
          for (Index t = 0; t < least(TILE_TOKENS, tokens - token); t++)
            for (Index i = 0; i < rows; i++)
              store(a.y[(first + token + t) * a.rows + row + i],
                    sums[t][i] + (a.bias ? load(a.bias[row + i]) : 0));
        }
      }
    }
  }
}

// All tensors are contiguous.
struct Attention {
  Index threads, spans, tokens, keys_in_span, heads, kv_heads, head_size;
  const T *queries, *keys, *values;  // [span, token or key, head, channel]
  const int64_t* ranges;             // [span, token, (first key, end)]
  double scale;
  U* y;
};

// The sums run over the query's own keys, from its first, so no other key or query changes them.
static void attend_query(const Attention& a, Index token, Index head, float* weights) {
  const Index size = a.head_size, stride = a.kv_heads * size;
  const Index first = a.ranges[2 * token], count = a.ranges[2 * token + 1] - first;
  const Index at = (token / a.tokens * a.keys_in_span + first) * stride +
                   head / (a.heads / a.kv_heads) * size;
  float query[size], y[size], largest = -__builtin_inff(), total = 0, scale = a.scale;
  load_row(query, a.queries + (token * a.heads + head) * size, size);
  memset(y, 0, sizeof y);
  for (Index key = 0; key < count; key++) {
    weights[key] = dot(a.keys + at + key * stride, query, size) * scale;
    largest = larger(largest, weights[key]);
  }
  for (Index key = 0; key < count; key++) weights[key] = fast_exp(weights[key] - largest);
  for (Index key = 0; key < count; key++) {
    const T* value = a.values + at + key * stride;
    total += weights[key];
    for (Index channel = 0; channel < size; channel++)
      y[channel] += weights[key] * load(value[channel]);
  }
  for (Index channel = 0; count && channel < size; channel++) y[channel] /= total;
  store_row(a.y + (token * a.heads + head) * size, y, size);
}

extern "C" void attention(const Attention& a) {
  const Index tokens = a.spans * a.tokens;
#pragma omp parallel num_threads(a.threads)
  {
    std::vector<float> weights(a.keys_in_span);
#pragma omp for schedule(dynamic)
    for (Index task = 0; task < a.heads * tokens; task++)
      attend_query(a, task % tokens, task / tokens, weights.data());
  }
}
