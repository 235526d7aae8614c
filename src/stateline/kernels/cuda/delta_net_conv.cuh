// The convolution and SiLU of delta_net_scan.cu's inner chunks, in place in shared memory.
//
// kernels/triton/conv.py has done a span's other chunks. So this needs no window of past inputs,
// and the keys that go into the ring are in memory.
#pragma once
#include "scan_common.cuh"

constexpr int CHANNELS = (QUERY_HEADS + KEY_HEADS + VALUE_HEADS) * D;

// Both are by pairs of channels: the queries', the keys' and then the values'.
struct Convolution {
  const unsigned *inputs, *taps;
  long long stride;  // between tokens
};

DEVICE float2 widened(unsigned pair) { return {low_of(pair), high_of(pair)}; }

// SiLU of twice its argument, which takes one special function in place of two.
DEVICE float silu_of_twice(float x) { return x * fast_tanh(x) + x; }

// A warp convolves TOKENS rows of a square, and each lane a pair of their channels. It goes
// backwards, so that it overwrites no input that it needs. The inputs before its first row may be
// another warp's, so they come from L2, and are needed last.
template <int TOKENS>
DEVICE void convolve(const Convolution& conv, long long first_token, Square& square, int first_row,
                     int first_channel) {
  constexpr int GROUP = 8;  // rows, after which the swizzle repeats
  unsigned column = lane(), pair = first_channel / 2 + column, earlier[HISTORY];
  float2 taps[TAPS], inputs[HISTORY + GROUP];
  UNROLL for (int tap = 0; tap < TAPS; tap++) {
    float2 whole = widened((conv.taps + pair)[tap * CHANNELS / 2]);
    taps[tap] = {whole.x / 2, whole.y / 2};
  }
  UNROLL for (int index = 0; index < HISTORY; index++)
    earlier[index] = conv.inputs[(first_token + first_row + index - HISTORY) * conv.stride + pair];

  auto rows = (unsigned(*)[32])square.pieces + first_row + TOKENS;
  auto own = [&](int row) -> unsigned& { return rows[row][column ^ (row & 7) * 4]; };
  auto convolve_group = [&](bool is_first) {
    rows -= GROUP;
    UNROLL for (int index = 0; index < HISTORY; index++) inputs[GROUP + index] = inputs[index];
    UNROLL for (int index = GROUP - 1; index >= 0; index--)
      inputs[index] = widened(is_first && index < HISTORY ? earlier[index] : own(index - HISTORY));
    UNROLL for (int row = GROUP - 1; row >= 0; row--) {
      float low = inputs[row].x * taps[0].x, high = inputs[row].y * taps[0].y;
      UNROLL for (int tap = 1; tap < TAPS; tap++)
        low += inputs[row + tap].x * taps[tap].x, high += inputs[row + tap].y * taps[tap].y;
      own(row) = to_pair(silu_of_twice(low), silu_of_twice(high));
    }
  };
  UNROLL for (int row = -HISTORY; row < 0; row++) inputs[HISTORY + row] = widened(own(row));
  _Pragma("unroll 3") for (int group = 1; group < TOKENS / GROUP; group++) convolve_group(false);
  convolve_group(true);
}
