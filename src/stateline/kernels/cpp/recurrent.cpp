// The convolution, and a decode step's Mamba-2 recurrence and delta rule. U is the state's dtype.

#include "common.h"

struct Conv {
  Index channels, size, entries;  // `size` taps, and `entries` in a window
  Rows<const T> x, gate;  // a gate replaces the SiLU
  const T *taps, *bias;
  Tiles<T> window;
  Batch batch;
  T* y;
};

// Not inlined, so that every token runs the same instructions.
[[gnu::noinline]] static void convolve(const Conv& a, Rows<T> window, Index token, Index position) {
  const Index channels = a.channels;
  memcpy(window[position % a.entries], a.x[token], channels * sizeof(T));
  float total[channels];
  memset(total, 0, sizeof total);
  for (Index tap = 0; tap < a.size; tap++) {
    Index earlier = position + 1 - a.size + tap;
    if (earlier < 0) continue;
    const T *x = window[earlier % a.entries], *weights = a.taps + tap * channels;
    for (Index i = 0; i < channels; i++) total[i] += load(x[i]) * load(weights[i]);
  }
  for (Index i = 0; a.bias && i < channels; i++) total[i] += load(a.bias[i]);
  T* y = a.y + token * channels;
  if (a.gate.first)
    for (Index i = 0; i < channels; i++) store(y[i], total[i] * load(a.gate[token][i]));
  else
    for (Index i = 0; i < channels; i++) store(y[i], silu(total[i]));
}

extern "C" void causal_conv(const Conv& a) {
  for (const Span* span = a.batch.spans; span < a.batch.spans + a.batch.count; span++) {
    Rows<T> window = {a.window.find(a.batch.tables[span->row], 0), a.channels};
    for (Index i = 0; i < span->size; i++)
      convolve(a, window, span->first_token + i, span->start + i);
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

// One head's stored state. Before its first fold it is zero, whatever its page holds.
struct HeadState {
  Rows<U> rows;
  RowScale<U>* scales;
  bool is_zero;

  float times(Index row, const float* x) const {
    return is_zero ? 0 : dot<2048>(rows[row], x, rows.stride) * RowScale<U>::read(scales, row);
  }

  void read(Index row, float* to) const {
    memset(to, 0, rows.stride * sizeof(float));
    if (is_zero) return;
    float scale = RowScale<U>::read(scales, row);
    for (Index i = 0; i < rows.stride; i++) to[i] = load(rows[row][i]) * scale;
  }

  void write(Index row, const float* x) const {
    U* to = rows[row];
    const Index size = rows.stride;
    uint32_t largest = 0;  // as bits, so that a NaN is the largest
    for (Index i = 0; i < size; i++) {
      uint32_t magnitude = bits_of(x[i]) & 0x7fffffff;
      largest = magnitude > largest ? magnitude : largest;
    }
    float scale = RowScale<U>::write(scales, row, from_bits(largest));
    for (Index i = 0; i < size; i++) store(to[i], x[i] / scale);
  }
};

struct State {
  Index rows, columns;  // of a head
  Tiles<U> tiles;
  Tiles<RowScale<U>> scales;

  HeadState of(const int32_t* table, Index head, const Span& span) const {
    auto* own = scales.pages.first ? scales.find(table, 0) + head * rows : nullptr;
    return {{tiles.find(table, head), columns}, own, span.folded == 0};
  }
};

static float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

struct Mamba2 {
  Index threads, heads, groups, ring;
  Rows<const T> x, b, c, dt;
  const float *a_log, *dt_bias, *skip;
  double dt_low, dt_high;
  State state;
  Tiles<T> ring_x, ring_b;
  Tiles<float> ring_dt;
  Batch batch;
  T* y;
};

static void join_ring(const Mamba2& a, const Span& span) {
  const int32_t* table = a.batch.tables[span.row];
  const Index token = span.first_token, entry = span.start % a.ring;
  const Index P = a.state.rows, N = a.state.columns;
  for (Index group = 0; group < a.groups; group++)
    memcpy(a.ring_b.find(table, group) + entry * N, a.b[token] + group * N, N * sizeof(T));
  for (Index head = 0; head < a.heads; head++) {
    memcpy(a.ring_x.find(table, head) + entry * P, a.x[token] + head * P, P * sizeof(T));
    float dt = softplus(load(a.dt[token][head]) + a.dt_bias[head]);
    a.ring_dt.find(table, 0)[entry * a.heads + head] = smaller(larger(dt, a.dt_low), a.dt_high);
  }
}

// The output is a decayed read of the state, plus an attention over the ring.
static void decode_head(const Mamba2& a, const Span& span, Index head) {
  const int32_t* table = a.batch.tables[span.row];
  const Index P = a.state.rows, N = a.state.columns, group = head / (a.heads / a.groups);
  const Index earlier = span.start - span.folded;  // entries before the token's own
  const float rate = -__builtin_expf(a.a_log[head]), *dts = a.ring_dt.find(table, 0) + head;
  const HeadState state = a.state.of(table, head, span);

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
  for (Index p = 0; p < P; p++)
    y[p] = x[earlier][p] * a.skip[head] + state.times(p, c) * left * own_decay;
  for (Index i = 0; i <= earlier; i++) {
    float score = dot(b[i], c, N) * weights[i] * (i < earlier ? own_decay : 1);
    for (Index p = 0; p < P; p++) y[p] += x[i][p] * score;
  }
  store_row(a.y + (span.first_token * a.heads + head) * P, y, P);

  for (Index p = 0; span.fold_to > span.folded && p < P; p++) {
    float row[N];
    state.read(p, row);
    for (Index n = 0; n < N; n++) row[n] *= left;
    for (Index i = 0; i < earlier; i++)
      for (Index n = 0; n < N; n++) row[n] += x[i][p] * weights[i] * b[i][n];
    state.write(p, row);
  }
}

// An input whose heads may each serve several neighbours among the state's.
struct SharedHeads {
  Rows<const T> tokens;
  Index neighbours;

  void read(float* to, const Span& span, Index head, Index size) const {
    load_row(to, tokens[span.first_token] + head / neighbours * size, size);
  }
};

// With one decay for each head. `DeltaNetMemory` in interface/recurrent.py describes the ring.
struct DeltaNet {
  Index threads, heads, ring;
  SharedHeads query, key, value;
  Rows<const T> beta, dt;
  const float *a_log, *dt_bias;
  double max_beta, least_log_decay, eps;
  State state;
  Tiles<T> ring_updates, ring_keys;
  Tiles<float> ring_log_decays;
  Batch batch;
  T* y;
};

// The key and the query each read the state and the ring. What the key recalls gives the update.
static void decode_head(const DeltaNet& a, const Span& span, Index head) {
  const int32_t* table = a.batch.tables[span.row];
  const Index V = a.state.rows, K = a.state.columns, earlier = span.start - span.folded;
  const HeadState state = a.state.of(table, head, span);
  const Rows<T> ring_updates = {a.ring_updates.find(table, head), V};
  const Rows<T> ring_keys = {a.ring_keys.find(table, head / a.key.neighbours), K};
  const Rows<float> ring_log_decays = {a.ring_log_decays.find(table, 0), a.heads};

  // What is left of the state, and of each entry's key, just before the token.
  float updates[earlier + 1][V], keys[earlier + 1][K], log_decay = 0;
  for (Index i = earlier - 1; i >= 0; i--) {
    Index entry = (span.folded + i) % a.ring;
    load_row(updates[i], ring_updates[entry], V);
    float left = fast_exp(log_decay);
    for (Index k = 0; k < K; k++) keys[i][k] = load(ring_keys[entry][k]) * left;
    log_decay += ring_log_decays[entry][head];
  }
  const float left = fast_exp(log_decay);

  float query[K], *key = keys[earlier], *update = updates[earlier], recalled[V], y[V];
  a.query.read(query, span, head, K);
  a.key.read(key, span, head, K);
  a.value.read(update, span, head, V);
  for (Index v = 0; v < V; v++) {
    recalled[v] = state.times(v, key) * left;
    y[v] = state.times(v, query) * left;
  }
  for (Index i = 0; i < earlier; i++) {
    float overlap = dot(keys[i], key, K), score = dot(keys[i], query, K);
    for (Index v = 0; v < V; v++) recalled[v] += updates[i][v] * overlap;
    for (Index v = 0; v < V; v++) y[v] += updates[i][v] * score;
  }

  const Index token = span.first_token, newest = span.start % a.ring;
  const float rate = a.a_log ? __builtin_expf(a.a_log[head]) : 1, eps = a.eps;
  const float dt = softplus(load(a.dt[token][head]) + a.dt_bias[head]);
  const float own_log_decay = larger(-dt * rate, a.least_log_decay), own = fast_exp(own_log_decay);
  const float key_scale = 1 / __builtin_sqrtf(dot(key, key, K) + eps);
  const float query_scale = 1 / __builtin_sqrtf((dot(query, query, K) + eps) * K);
  const float share = a.max_beta * sigmoid(load(a.beta[token][head])) * key_scale;
  const float score = dot(key, query, K);
  for (Index v = 0; v < V; v++) {
    update[v] = share * (update[v] - key_scale * own * recalled[v]);
    y[v] = query_scale * (own * y[v] + update[v] * score);
  }
  store_row(a.y + (token * a.heads + head) * V, y, V);

  // The ring has an entry to spare, so no other head is still reading this one.
  store_row(ring_updates[newest], update, V);
  if (head % a.key.neighbours == 0) store_row(ring_keys[newest], key, K);
  ring_log_decays[newest][head] = own_log_decay;

  for (Index v = 0; span.fold_to > span.folded && v < V; v++) {
    float row[K];
    state.read(v, row);
    for (Index k = 0; k < K; k++) row[k] *= left;
    for (Index i = 0; i < earlier; i++)
      for (Index k = 0; k < K; k++) row[k] += updates[i][v] * keys[i][k];
    state.write(v, row);
  }
}

template <class Layer>
static void decode_heads(const Layer& a) {
#pragma omp parallel for num_threads(a.threads)
  for (Index task = 0; task < a.batch.count * a.heads; task++) {
    const Span& span = a.batch.spans[task / a.heads];
    if (span.size) decode_head(a, span, task % a.heads);
  }
}

extern "C" void mamba2_decode(const Mamba2& a) {
  for (Index i = 0; i < a.batch.count; i++)
    if (a.batch.spans[i].size) join_ring(a, a.batch.spans[i]);
  decode_heads(a);
}

extern "C" void delta_net_decode(const DeltaNet& a) { decode_heads(a); }
