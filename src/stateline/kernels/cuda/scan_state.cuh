// Moves a state between the arena and a scan's registers.
// STATE and SCALE are the stored types. kernels/state_format.py describes them.
#pragma once
#include "scan_common.cuh"

struct Float32 {
  float value;

  DEVICE static Float32 of(float value) { return {value}; }
  DEVICE operator float() const { return value; }
};

struct Int8 {
  signed char value;

  DEVICE static Int8 of(float value) { return {(signed char)rintf(value)}; }
  DEVICE operator float() const { return value; }
};

// A row's scale is made from its largest magnitude.
struct Int8Scale {
  float value;

  DEVICE static Int8Scale of(float largest) { return {fmaxf(largest / INT8_LIMIT, LEAST_SCALE)}; }
  DEVICE operator float() const { return value; }
};

struct Exponent {
  unsigned char bits;

  DEVICE static Exponent of(float largest) {
    return {(unsigned char)max((__float_as_int(largest) >> 23) - ROW_EXPONENT, 1)};
  }

  DEVICE operator float() const { return __uint_as_float(bits << 23); }
};

struct alignas(2 * sizeof(STATE)) StoredPair {
  STATE low, high;
};

template <class Element>
DEVICE Element* find_tile(const ScanArguments& a, const Work& work, const Tiles& tiles, int index) {
  int slot = tiles.first_slot + index;
  long long page = a.table[(long long)work.row * STATE_PAGES + slot / tiles.per_page];
  return (Element*)(tiles.arena + page * PAGE_BYTES + slot % tiles.per_page * tiles.stride_bytes);
}

// Each of the scan's eight warps has 16 value channels of one head.
DEVICE int own_head(const Work& work) { return work.head + threadIdx.x / 32 * 16 / ROWS; }
DEVICE int channel_of(int index) { return threadIdx.x / 32 * 16 % ROWS + row_of(index); }

// A token in the ring decays the state, and then adds its value times its key so strongly.
struct Entry {
  float decay, strength;
};

// The state at the span's start: the stored one, and then the ring's entries.
template <class EntryOf>
DEVICE void load_state(const ScanArguments& a, const Work& work, State& state, EntryOf entry_of) {
  int head = own_head(work);
  UNROLL for (int index = 0; index < D / 2; index++) state[index] = 0;
  if (work.folded > 0) {
    auto tile = find_tile<StoredPair>(a, work, a.states, head);
    UNROLL for (int half = 0; half < 2; half++) {
      int row = channel_of(2 * half);
      float scale = 1;
      if (IS_SCALED) scale = find_tile<SCALE>(a, work, a.scales, 0)[head * ROWS + row];
      UNROLL for (int index = 2 * half; index < D / 2; index += 4) {
        StoredPair pair = tile[(row * D + column_of(index)) / 2];
        state[index] = pair.low * scale, state[index + 1] = pair.high * scale;
      }
    }
  }
  auto values = find_tile<Half>(a, work, a.ring_values, head);
  auto keys = find_tile<unsigned>(a, work, a.ring_keys, head / (HEADS / KEY_HEADS));
  auto decays = find_tile<float>(a, work, a.ring_decays, 0);
  _Pragma("unroll 1") for (int position = work.folded; position < work.start; position++) {
    int place = position % RING;
    Entry entry = entry_of(decays[place * HEADS + head]);
    UNROLL for (int index = 0; index < D / 2; index += 2) {
      float value = to_float(values[place * ROWS + channel_of(index)]) * entry.strength;
      unsigned key = keys[(place * D + column_of(index)) / 2];
      state[index] = state[index] * entry.decay + value * low_of(key);
      state[index + 1] = state[index + 1] * entry.decay + value * high_of(key);
    }
  }
}

// Store the state, if the span has passed a fold.
DEVICE void store_state(const ScanArguments& a, const Work& work, const State& state) {
  if (work.fold_to <= work.folded) return;
  int head = own_head(work);
  auto tile = find_tile<StoredPair>(a, work, a.states, head);
  UNROLL for (int half = 0; half < 2; half++) {
    int row = channel_of(2 * half);
    float inverse = 1;
    if (IS_SCALED) {
      float largest = 0;
      UNROLL for (int index = 2 * half; index < D / 2; index += 4)
        largest = fmaxf(largest, fmaxf(fabsf(state[index]), fabsf(state[index + 1])));
      UNROLL for (int bit = 1; bit < 4; bit *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, bit));
      SCALE scale = SCALE::of(largest);
      if (lane() % 4 == 0) find_tile<SCALE>(a, work, a.scales, 0)[head * ROWS + row] = scale;
      inverse = 1 / float(scale);
    }
    UNROLL for (int index = 2 * half; index < D / 2; index += 4) {
      StoredPair pair = {STATE::of(state[index] * inverse), STATE::of(state[index + 1] * inverse)};
      tile[(row * D + column_of(index)) / 2] = pair;
    }
  }
}
