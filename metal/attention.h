// What attend.metal reads: which keys a query sees, their channels, and the query's own size.
#pragma once

#include "weights.h"

constant constexpr int STEP = LANES;  // keys at a time: in the softmax a lane has one
constant constexpr int RUN = 16;  // consecutive channels that a lane loads of a key

// The keys of one or two queries, as numbered slots. First come the WINDOW positions up to each
// one's `last`, padded to whole steps. Then come the `choices` entries in `chosen` or, if none, the
// first `visible` ones. A slot that two queries both fill holds the same key for both.
template <int WINDOW, int QUERIES, typename Chosen>
struct Slots {
  static_assert(QUERIES <= 2, "only two windows are lined up");
  MEMBER_CONSTANT int FIRST_ENTRY = (QUERIES * WINDOW + STEP - 1) / STEP * STEP;
  int2 last, visible;
  int ring_rows;
  Chosen chosen;
  int choices;

  METAL_FUNC int end(int m) const thread { return FIRST_ENTRY + (choices > 0 ? choices : visible[m]); }
  METAL_FUNC bool in_window(int slot) const thread { return WINDOW > 0 && slot < FIRST_ENTRY; }

  // The row of the ring, or of the entries, that holds a slot's key. -1 if query m does not see it.
  METAL_FUNC int find(int slot, int m) const thread {
    if (in_window(slot)) {
      // The later window starts as many slots on as it is ahead, or right after the earlier one.
      const int ahead = metal::min(metal::max(last[m] - last[QUERIES - 1 - m], 0), WINDOW);
      const int place = slot - ahead, position = last[m] - (WINDOW - 1) + place;
      return uint(place) >= uint(WINDOW) || position < 0 ? -1 : int(uint(position) % uint(ring_rows));
    }
    if (slot >= end(m)) return -1;
    return choices > 0 ? int(chosen[slot - FIRST_ENTRY]) : slot - FIRST_ENTRY;
  }
};

// `chosen` is `constant` or `device` according to its size, so its type is deduced.
template <int WINDOW, int QUERIES, typename Chosen>
METAL_FUNC Slots<WINDOW, QUERIES, Chosen> slots_of(
    int2 last, int2 visible, int ring_rows, Chosen chosen, int choices) {
  return {last, visible, ring_rows, chosen, choices};
}

// RUN channels, from `at` on, of the row that begins at value `start` of a dense buffer.
template <typename Value>
METAL_FUNC void load_run(const device Value* rows, size_t start, int at, thread Value* run) {
  const device Value* from = rows + start + at;
  UNROLL for (int c = 0; c < RUN; c++) run[c] = from[c];
}

// The same from a quantized buffer, through its reader in weights.h.
template <typename Value, typename Reader, int CHUNK = Reader::CHUNK>
METAL_FUNC void load_run(Reader rows, size_t start, int at, thread Value* run) {
  static_assert(RUN % CHUNK == 0, "a run is whole chunks");
  float values[RUN];
  UNROLL for (int c = 0; c < RUN; c += CHUNK) decode(rows.skip(start), uint(at + c), values + c);
  UNROLL for (int c = 0; c < RUN; c++) run[c] = static_cast<Value>(values[c]);
}

// The factor by which an unweighted RMS norm scales a head. A whole simdgroup calls it.
template <int WIDTH, typename Value>
METAL_FUNC float inverse_rms(const device Value* head, int lane, float eps) {
  float squares = 0.0f;
  UNROLL for (int i = 0; i < WIDTH / LANES; i++) {
    const float value = static_cast<float>(head[i * LANES + lane]);
    squares = metal::fma(value, value, squares);
  }
  return metal::precise::rsqrt(simd_sum(squares) / float(WIDTH) + eps);
}
