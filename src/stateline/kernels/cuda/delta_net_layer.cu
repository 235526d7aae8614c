// One token of a Gated DeltaNet layer with a float32 state: the convolution, the ring and the gated
// norm. delta_net_layer.py defines the macros.
//
// A block takes one head of one sequence, and starts by asking for its whole state. A team of 8
// lanes has 8 rows of that, so a row's sum takes three shuffles. For all else, a thread has one
// channel of the query, the key and the value.
//
// In a large batch TMA brings the state, so that an SM has room for three. A small batch holds it
// IN_REGISTERS: with that much shared memory, Qwen3.5-0.8B's step on an H100 took 13% longer.
#include "activations.cuh"
#include "hopper.cuh"

constexpr int D = THREADS;                             // channels of a key, and of a value
constexpr int TEAM = 8, PIECES = D / TEAM / 4;         // a lane's part of a row, in fours
constexpr int CHANNELS = (2 * KEY_HEADS + HEADS) * D;  // of the convolution
enum Part { QUERY, KEY, VALUE, PARTS };

typedef unsigned short Half;
typedef float4 Row[PIECES];

struct Span {  // as in kernels/step.py
  int row, first_token, size, first_scan_chunk, settled, start, folded, fold_to;
};

template <class Element, int SIZE> struct Tiles {  // as in kernels/arena.py
  char* arena;
  long long first_slot;

  DEVICE Element* find(const int* pages, unsigned index) const {
    constexpr unsigned STRIDE = (SIZE * sizeof(Element) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    unsigned slot = first_slot + index, per_page = PAGE_BYTES / STRIDE;
    long long page = pages[slot / per_page];
    return (Element*)(arena + page * PAGE_BYTES + slot % per_page * STRIDE);
  }
};

struct Arguments {
  const Half *qkv, *gate, *beta, *dt, *taps, *norm;
  const float *a_log, *dt_bias;
  Half* out;
  const Span* spans;
  const int* table;
  Tiles<Half, WINDOW * CHANNELS> windows;
  Tiles<float, D * D> states;
  Tiles<Half, RING * D> ring_updates, ring_keys;
  Tiles<float, RING * HEADS> ring_decays;
  float eps;
};

struct alignas(16) Shared {
#if !IN_REGISTERS
  float state[D][D];
#endif
  float keys[ENTRIES][D], updates[ENTRIES][D];  // each update has decayed up to this token
  float query[D], key[D];
  float key_scores[ENTRIES], query_scores[ENTRIES], squares[THREADS / 32];
  MBarrier has_rows[THREADS / 32];  // a warp's, of the state
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE unsigned own_head() { return blockIdx.x; }
DEVICE unsigned key_head() { return own_head() / (HEADS / KEY_HEADS); }
DEVICE unsigned first_row() { return threadIdx.x / TEAM * TEAM; }

// The thread's channel of the convolution.
DEVICE unsigned channel_of(int part) {
  return (part * KEY_HEADS + (part == VALUE ? own_head() : key_head())) * D + threadIdx.x;
}

// A team's pieces make a whole cache line.
DEVICE float4* piece_of(float* row, int piece) {
  return (float4*)row + threadIdx.x % TEAM + piece * TEAM;
}

DEVICE void read_row(Row& own, float* row) {
  UNROLL for (int piece = 0; piece < PIECES; piece++) own[piece] = *piece_of(row, piece);
}

template <int LANES> DEVICE float sum_over(float value) {
  UNROLL for (int bit = 1; bit < LANES; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}

DEVICE float dot(const Row& left, const Row& right) {
  float sum = 0;
  UNROLL for (int piece = 0; piece < PIECES; piece++) {
    float4 a = left[piece], b = right[piece];
    sum = sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
  }
  return sum_over<TEAM>(sum);
}

DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(__expf(-fabsf(x))); }

// The block's part of a sequence's memory. The state starts at the thread's first row.
struct Memory {
  float *state, *log_decays;
  Half *window, *updates, *keys;

  DEVICE Memory(const Arguments& a, const int* pages)
      : state(a.states.find(pages, own_head()) + first_row() * D),
        log_decays(a.ring_decays.find(pages, 0) + own_head()),
        window(a.windows.find(pages, 0)),
        updates(a.ring_updates.find(pages, own_head())),
        keys(a.ring_keys.find(pages, key_head())) {}

  DEVICE Half* window_at(unsigned position) const { return window + position % WINDOW * CHANNELS; }
};

// The team's rows of the stored state, or zeros if that has never been written.
struct State {
  Row rows[TEAM] = {};

#if IN_REGISTERS
  DEVICE State(Shared& s, const Memory& memory, bool is_written) {
    if (!is_written) return;
    UNROLL for (int row = 0; row < TEAM; row++)
      UNROLL for (int piece = 0; piece < PIECES; piece++)
        rows[row][piece] = __ldcs(piece_of(memory.state + row * D, piece));
  }

  DEVICE void wait(Shared& s) {}
  DEVICE Row& read(Shared& s, int row) { return rows[row]; }
#else
  DEVICE State(Shared& s, const Memory& memory, bool is_written) {
    if (threadIdx.x % 32 == 0) {
      constexpr int BYTES = 32 * sizeof s.state[0];
      MBarrier& barrier = s.has_rows[threadIdx.x / 32];
      init_barrier(barrier, 1), show_copies_to_wgmma();  // the same fence shows the barrier to TMA
      arrive_expecting(barrier, is_written ? BYTES : 0);
      if (is_written) stream_bytes(s.state[first_row()], memory.state, BYTES, barrier);
    }
    if (is_written) return;
    _Pragma("unroll 1") for (int row = 0; row < TEAM; row++)
      UNROLL for (int piece = 0; piece < PIECES; piece++)
        *piece_of(s.state[first_row() + row], piece) = {};
  }

  DEVICE void wait(Shared& s) { wait_for_phase(s.has_rows[threadIdx.x / 32], 0); }

  DEVICE Row& read(Shared& s, int row) {
    read_row(rows[row], s.state[first_row() + row]);
    return rows[row];
  }
#endif

  DEVICE void fold(Shared& s, const Memory& memory, float decay, int entries) {
    UNROLL for (int row = 0; row < TEAM; row++)
      UNROLL for (float4& it : read(s, row))
        it = {it.x * decay, it.y * decay, it.z * decay, it.w * decay};
    _Pragma("unroll 1") for (int entry = 0; entry < entries; entry++)
      UNROLL for (int piece = 0; piece < PIECES; piece++) {
        float4 key = *piece_of(s.keys[entry], piece);
        UNROLL for (int row = 0; row < TEAM; row++) {
          float u = s.updates[entry][first_row() + row];
          float4& it = rows[row][piece];
          it = {it.x + u * key.x, it.y + u * key.y, it.z + u * key.z, it.w + u * key.w};
        }
      }
    UNROLL for (int row = 0; row < TEAM; row++)
      UNROLL for (int piece = 0; piece < PIECES; piece++)
        __stcs(piece_of(memory.state + row * D, piece), rows[row][piece]);
  }
};

// The ring's entries, oldest first, and zeros after them. LANES threads load one entry's key and
// update, and between them every entry's decay.
struct Ring {
  static constexpr int LANES = 16, ROUNDS = ENTRIES * LANES / THREADS;
  uint4 updates[ROUNDS] = {}, keys[ROUNDS] = {};
  float log_decay = 0;

  DEVICE static unsigned lane() { return threadIdx.x % LANES; }
  DEVICE static unsigned entry(int round) { return (round * THREADS + threadIdx.x) / LANES; }

  DEVICE Ring(const Memory& memory, const Span& span) {
    unsigned count = span.start - span.folded;
    if (lane() < count) log_decay = memory.log_decays[(span.folded + lane()) % RING * HEADS];
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      if (entry(round) >= count) continue;
      unsigned at = (span.folded + entry(round)) % RING * LANES + lane();
      updates[round] = ((uint4*)memory.updates)[at], keys[round] = ((uint4*)memory.keys)[at];
    }
  }

  DEVICE static void widen(float* row, const uint4& halves, float factor) {
    auto low = [=](unsigned pair) { return to_float(pair) * factor; };
    auto high = [=](unsigned pair) { return to_float(pair >> 16) * factor; };
    float4* at = (float4*)row + 2 * lane();
    at[0] = {low(halves.x), high(halves.x), low(halves.y), high(halves.y)};
    at[1] = {low(halves.z), high(halves.z), low(halves.w), high(halves.w)};
  }

  // Give the block the entries, and return the decay of the state before them.
  DEVICE float share(Shared& s) const {
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      float left = __expf(sum_over<LANES>(lane() > entry(round) ? log_decay : 0));
      // Never so, but without a branch here ptxas would start the token's loads one by one.
      if (entry(round) >= ENTRIES) continue;
      widen(s.updates[entry(round)], updates[round], left);
      widen(s.keys[entry(round)], keys[round], 1);
    }
    return __expf(sum_over<LANES>(log_decay));
  }
};

// The thread's channels of the convolution: their taps and inputs, oldest first.
struct Window {
  Half taps[PARTS][TAPS], inputs[PARTS][TAPS] = {};

  DEVICE Window(const Arguments& a, const Memory& memory, const Span& span) {
    UNROLL for (int tap = 0; tap < TAPS; tap++)
      UNROLL for (int part = 0; part < PARTS; part++) {
        taps[part][tap] = (a.taps + channel_of(part))[tap * CHANNELS];
        if (int back = TAPS - 1 - tap; back > 0 && span.start >= back)
          inputs[part][tap] = memory.window_at(span.start - back)[channel_of(part)];
      }
  }

  DEVICE Half& newest(int part) { return inputs[part][TAPS - 1]; }

  // The result is rounded, as the ring will hold a key.
  DEVICE Half convolve(int part) const {
    float sum = 0;
    UNROLL for (int tap = 0; tap < TAPS; tap++)
      sum += to_float(inputs[part][tap]) * to_float(taps[part][tap]);
    return to_pair(silu(sum), 0);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, IN_REGISTERS ? 2 : 3)
delta_net_layer(const Arguments a) {
  Shared& s = *(Shared*)shared;
  let_next_start();
  const Span span = a.spans[blockIdx.y];
  if (span.size == 0) return;
  Memory memory(a, a.table + (long long)span.row * STATE_PAGES);
  State state(s, memory, span.folded > 0);
  Ring ring(memory, span);
  Window window(a, memory, span);
  long long token = span.first_token;
  unsigned head = own_head(), channel = threadIdx.x;
  Half scale = a.norm[head * D + channel];
  float log_rate = a.a_log ? a.a_log[head] : 0, bias = a.dt_bias[head];

  wait_for_inputs();
  UNROLL for (int part = 0; part < PARTS; part++)
    window.newest(part) = a.qkv[token * QKV_STRIDE + channel_of(part)];
  Half gate = a.gate[token * GATE_STRIDE + head * D + channel];
  Half beta = a.beta[token * BETA_STRIDE + head], dt = a.dt[token * DT_STRIDE + head];
  float decay = ring.share(s);
  float value = to_float(window.convolve(VALUE));
  Half own_key = window.convolve(KEY);
  s.query[channel] = to_float(window.convolve(QUERY)), s.key[channel] = to_float(own_key);
  float log_decay = -softplus(to_float(dt) + bias) * __expf(log_rate);
  float share = sigmoid(to_float(beta)) * MAX_BETA;
  float opening = ACTIVATION(to_float(gate)) * to_float(scale);
  pin(log_decay), pin(share), pin(opening);  // or their loads would start only after the barrier
  __syncthreads();

  // The key and the query read the ring, where a team takes an entry, and then the state.
  Row query, key, past_key;
  unsigned own_entry = threadIdx.x / TEAM % ENTRIES;
  read_row(query, s.query), read_row(key, s.key), read_row(past_key, s.keys[own_entry]);
  s.key_scores[own_entry] = dot(past_key, key), s.query_scores[own_entry] = dot(past_key, query);
  float shrink = rsqrtf(dot(key, key) + L2_EPS), overlap = dot(key, query);
  float query_scale = rsqrtf((dot(query, query) + L2_EPS) * D), recalled = 0, out = 0;
  state.wait(s);
  UNROLL for (int row = 0; row < TEAM; row++) {
    Row& stored = state.read(s, row);
    float by_key = dot(stored, key), by_query = dot(stored, query);
    if (threadIdx.x % TEAM == row) recalled = by_key * decay, out = by_query * decay;
  }
  __syncthreads();
  UNROLL for (int entry = 0; entry < ENTRIES; entry++) {
    recalled += s.updates[entry][channel] * s.key_scores[entry];
    out += s.updates[entry][channel] * s.query_scores[entry];
  }
  float kept = __expf(log_decay), update = (value - recalled * kept * shrink) * (share * shrink);
  out = (out * kept + update * overlap) * query_scale;

  s.squares[threadIdx.x / 32] = sum_over<32>(out * out);
  __syncthreads();
  float squares = 0;
  UNROLL for (float part : s.squares) squares += part;
  out *= rsqrtf(squares / D + a.eps) * opening;
  a.out[(token * HEADS + head) * D + channel] = to_pair(out, 0);

  // The ring and the window each have an entry to spare, so no block is still reading these.
  unsigned newest = unsigned(span.start) % RING;
  bool is_first = head % (HEADS / KEY_HEADS) == 0;
  UNROLL for (int part = 0; part < PARTS; part++)
    if (part == VALUE || is_first)
      memory.window_at(span.start)[channel_of(part)] = window.newest(part);
  if (is_first) memory.keys[newest * D + channel] = own_key;
  memory.updates[newest * D + channel] = to_pair(update, 0);
  if (threadIdx.x == 0) memory.log_decays[newest * HEADS] = log_decay;
  if (span.fold_to > span.folded)  // in the warm-up, it may have been folded anywhere
    state.fold(s, memory, decay, min(span.start - span.folded, ENTRIES));
}
