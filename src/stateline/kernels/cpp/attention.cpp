// RoPE with the KV write, and a decode step's attention over the pages. U is not used.

#include "common.h"

// As `PagedKV` in arena.py.
struct PagedKV {
  Rows<T> keys, values;  // by page
  Index page_tokens, heads, head_size;

  Index offset(Index token, Index head) const { return (token * heads + head) * head_size; }
};

struct RopeAndStore {
  Index tokens, heads;  // of queries
  Rows<T> qkv;
  const T *query_norm, *key_norm;
  double eps, offset;
  const float* angles;  // [token, cosine or sine, frequency]
  Index frequencies;
  const int32_t* slots;
  PagedKV kv;
};

static void normalise_and_rotate(const RopeAndStore& a, T* head, const T* norm, Index token) {
  const Index size = a.kv.head_size, half = a.frequencies;
  float x[size], offset = a.offset;
  load_row(x, head, size);
  if (norm) {
    float scale = inverse_rms(x, size, a.eps);
    for (Index i = 0; i < size; i++) x[i] *= scale * (load(norm[i]) + offset);
  }
  const float *cos = a.angles + token * 2 * half, *sin = cos + half;
  for (Index i = 0; i < half; i++) {
    float first = x[i], second = x[half + i];
    x[i] = first * cos[i] - second * sin[i];
    x[half + i] = second * cos[i] + first * sin[i];
  }
  store_row(head, x, size);
}

// The queries and keys change in place.
extern "C" void rope_and_store(const RopeAndStore& a) {
  const PagedKV& kv = a.kv;
  const Index kv_width = kv.heads * kv.head_size;
  for (Index token = 0; token < a.tokens; token++) {
    for (Index head = 0; head < a.heads + kv.heads; head++) {
      const T* norm = head < a.heads ? a.query_norm : a.key_norm;
      normalise_and_rotate(a, a.qkv[token] + head * kv.head_size, norm, token);
    }
    if (a.slots[token] < 0) continue;
    Index page = a.slots[token] / kv.page_tokens;
    Index offset = kv.offset(a.slots[token] % kv.page_tokens, 0);
    const T* keys = a.qkv[token] + a.heads * kv.head_size;
    memcpy(kv.keys[page] + offset, keys, kv_width * sizeof(T));
    memcpy(kv.values[page] + offset, keys + kv_width, kv_width * sizeof(T));
  }
}

struct Attend {
  Index threads, heads, first_key;
  Rows<const T> queries;
  double scale;
  PagedKV kv;
  Batch batch;
  T* y;
};

// The softmax is online, a page at a time.
static void attend_head(const Attend& a, const Span& span, Index head) {
  const PagedKV& kv = a.kv;
  const Index size = kv.head_size, kv_head = head / (a.heads / kv.heads), end = span.start + 1;
  float query[size], y[size], weights[kv.page_tokens], largest = -__builtin_inff(), total = 0;
  load_row(query, a.queries[span.first_token] + head * size, size);
  memset(y, 0, sizeof y);
  for (Index key = a.first_key, count; key < end; key += count) {
    Index page = a.batch.tables[span.row][key / kv.page_tokens], first = key % kv.page_tokens;
    count = kv.page_tokens - first < end - key ? kv.page_tokens - first : end - key;
    float before = largest;
    for (Index i = 0; i < count; i++) {
      weights[i] = dot(kv.keys[page] + kv.offset(first + i, kv_head), query, size) * a.scale;
      largest = larger(largest, weights[i]);
    }
    float shrink = fast_exp(before - largest);
    total *= shrink;
    for (Index channel = 0; channel < size; channel++) y[channel] *= shrink;
    for (Index i = 0; i < count; i++) weights[i] = fast_exp(weights[i] - largest);
    for (Index i = 0; i < count; i++) {
      const T* value = kv.values[page] + kv.offset(first + i, kv_head);
      total += weights[i];
      for (Index channel = 0; channel < size; channel++)
        y[channel] += weights[i] * load(value[channel]);
    }
  }
  for (Index channel = 0; total != 0 && channel < size; channel++) y[channel] /= total;
  store_row(a.y + (span.first_token * a.heads + head) * size, y, size);
}

extern "C" void attend(const Attend& a) {
#pragma omp parallel for num_threads(a.threads) schedule(dynamic)
  for (Index task = 0; task < a.batch.count * a.heads; task++) {
    const Span& span = a.batch.spans[task / a.heads];
    if (span.size) attend_head(a, span, task % a.heads);
  }
}
