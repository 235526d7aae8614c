// A decode step's convolution, and its Mamba-2 recurrence. U is the state's dtype.

#include "common.h"

struct Conv {
  Index channels, size, entries;  // `size` taps, and `entries` in a window
  Rows<const T> x;
  const T *taps, *bias;
  Tiles<T> window;
  Batch batch;
  T* y;
};

extern "C" void causal_conv(const Conv& a) {
  const Index channels = a.channels;
  for (const Span* span = a.batch.spans; span < a.batch.spans + a.batch.count; span++) {
    if (!span->size) continue;
    Rows<T> window = {a.window.find(a.batch.tables[span->row], 0), channels};
    memcpy(window[span->start % a.entries], a.x[span->first_token], channels * sizeof(T));
    float total[channels];
    memset(total, 0, sizeof total);
    for (Index tap = 0; tap < a.size; tap++) {
      Index position = span->start + 1 - a.size + tap;
      if (position < 0) continue;
      const T *x = window[position % a.entries], *weights = a.taps + tap * channels;
      for (Index i = 0; i < channels; i++) total[i] += load(x[i]) * load(weights[i]);
    }
    for (Index i = 0; a.bias && i < channels; i++) total[i] += load(a.bias[i]);
    T* y = a.y + span->first_token * channels;
    for (Index i = 0; i < channels; i++) store(y[i], silu(total[i]));
  }
}

// A state's row scales, as state_format.py defines them.
template <class State>
struct RowScale {
  static float read(const RowScale*, Index) { return 1; }
  static float write(RowScale*, Index, float) { return 1; }
};

template <>
struct RowScale<float16> {
  uint8_t exponent;
  static float read(const RowScale* all, Index row) { return from_bits(all[row].exponent << 23); }
  static float write(RowScale* all, Index row, float largest) {
    int exponent = int(bits_of(largest) >> 23) - ROW_EXPONENT;
    all[row].exponent = exponent < 1 ? 1 : exponent;
    return read(all, row);
  }
};

template <>
struct RowScale<int8> {
  float scale;
  static float read(const RowScale* all, Index row) { return all[row].scale; }
  static float write(RowScale* all, Index row, float largest) {
    return all[row].scale = larger(largest / 127, LEAST_INT8_SCALE);
  }
};

// Store a row of a state, with a scale for its largest value.
static void store_state_row(U* to, RowScale<U>* scales, Index row, const float* x, Index size) {
  uint32_t largest = 0;  // as bits, so that a NaN is the largest
  for (Index i = 0; i < size; i++) {
    uint32_t magnitude = bits_of(x[i]) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  float scale = RowScale<U>::write(scales, row, from_bits(largest));
  for (Index i = 0; i < size; i++) store(to[i], x[i] / scale);
}

struct Mamba2 {
  Index threads, heads, groups, head_size, state_size, ring;
  Rows<const T> x, b, c, dt;
  const float *a_log, *dt_bias, *skip;
  double dt_low, dt_high;
  Tiles<U> state;
  Tiles<RowScale<U>> scales;
  Tiles<T> ring_x, ring_b;
  Tiles<float> ring_dt;
  Batch batch;
  T* y;
};

static void join_ring(const Mamba2& a, const Span& span) {
  const int32_t* table = a.batch.tables[span.row];
  const Index token = span.first_token, entry = span.start % a.ring;
  const Index P = a.head_size, N = a.state_size;
  for (Index group = 0; group < a.groups; group++)
    memcpy(a.ring_b.find(table, group) + entry * N, a.b[token] + group * N, N * sizeof(T));
  for (Index head = 0; head < a.heads; head++) {
    memcpy(a.ring_x.find(table, head) + entry * P, a.x[token] + head * P, P * sizeof(T));
    float raw = load(a.dt[token][head]) + a.dt_bias[head];
    float dt = raw > 20 ? raw : __builtin_log1pf(__builtin_expf(raw));
    a.ring_dt.find(table, 0)[entry * a.heads + head] = smaller(larger(dt, a.dt_low), a.dt_high);
  }
}

// The output is a decayed read of the state, plus an attention over the ring.
static void decode_head(const Mamba2& a, const Span& span, Index head) {
  const int32_t* table = a.batch.tables[span.row];
  const Index P = a.head_size, N = a.state_size, group = head / (a.heads / a.groups);
  const Index earlier = span.start - span.folded;  // entries before the token's own
  const float rate = -__builtin_expf(a.a_log[head]), *dts = a.ring_dt.find(table, 0) + head;
  const Rows<U> state = {a.state.find(table, head), N};
  auto* scales = a.scales.pages.first ? a.scales.find(table, 0) + head * P : nullptr;

  // What is left of the state, and of each entry, just before the token.
  float x[earlier + 1][P], b[earlier + 1][N], weights[earlier + 1], log_decay = 0;
  for (Index i = earlier; i >= 0; i--) {
    Index entry = (span.folded + i) % a.ring;
    load_row(x[i], a.ring_x.find(table, head) + entry * P, P);
    load_row(b[i], a.ring_b.find(table, group) + entry * N, N);
    weights[i] = dts[entry * a.heads] * fast_exp(log_decay);
    if (i < earlier) log_decay += dts[entry * a.heads] * rate;
  }
  const float left = fast_exp(log_decay), own_decay = fast_exp(weights[earlier] * rate);

  float c[N], y[P];
  load_row(c, a.c[span.first_token] + group * N, N);
  for (Index p = 0; p < P; p++) {
    float scale = span.folded ? RowScale<U>::read(scales, p) * left * own_decay : 0;
    y[p] = x[earlier][p] * a.skip[head] + (span.folded ? dot<2048>(state[p], c, N) * scale : 0);
  }
  for (Index i = 0; i <= earlier; i++) {
    float score = dot(b[i], c, N) * weights[i] * (i < earlier ? own_decay : 1);
    for (Index p = 0; p < P; p++) y[p] += x[i][p] * score;
  }
  store_row(a.y + (span.first_token * a.heads + head) * P, y, P);

  for (Index p = 0; span.fold_to > span.folded && p < P; p++) {
    float row[N], scale = span.folded ? RowScale<U>::read(scales, p) * left : 0;
    for (Index n = 0; n < N; n++) row[n] = span.folded ? load(state[p][n]) * scale : 0;
    for (Index i = 0; i < earlier; i++)
      for (Index n = 0; n < N; n++) row[n] += x[i][p] * weights[i] * b[i][n];
    store_state_row(state[p], scales, p, row, N);
  }
}

extern "C" void mamba2_decode(const Mamba2& a) {
  for (Index i = 0; i < a.batch.count; i++)
    if (a.batch.spans[i].size) join_ring(a, a.batch.spans[i]);
#pragma omp parallel for num_threads(a.threads)
  for (Index task = 0; task < a.batch.count * a.heads; task++) {
    const Span& span = a.batch.spans[task / a.heads];
    if (span.size) decode_head(a, span, task % a.heads);
  }
}
