// What decode and prefill attention share: which keys a query sees, and the query's scale.
#pragma once

#include "weights.h"

constant constexpr int IN_WINDOW = 0, IN_ENTRIES = 1;

// Loads COUNT channels of a row, whatever the reader's chunk.
template <int COUNT, typename Reader>
METAL_FUNC void load_channels(Reader row, int at, thread float* values) {
  static_assert(COUNT % Reader::CHUNK == 0, "channels come in whole chunks");
  UNROLL for (int i = 0; i < COUNT; i += Reader::CHUNK) decode(row, uint(at + i), values + i);
}

// One query's keys, in two parts of numbered slots. The first part is the WINDOW positions up to
// `last`. The second is the `choices` entries in `chosen` or, if none, the first `visible` ones.
template <int WIDTH, int WINDOW, typename Ring, typename Entries, typename Chosen>
struct Keys {
  Ring ring;
  int ring_rows, last;
  Entries entries;
  Chosen chosen;
  int choices, visible;

  METAL_FUNC int slots(int part) const thread {
    return part == IN_WINDOW ? WINDOW : choices > 0 ? choices : visible;
  }

  // The row that holds a slot's key, or -1 if there is none.
  METAL_FUNC int find(int part, int slot) const thread {
    if (slot >= slots(part)) return -1;
    if (part == IN_ENTRIES) return choices > 0 ? int(chosen[slot]) : slot;
    const int position = last - (WINDOW - 1) + slot;
    return position < 0 ? -1 : position % ring_rows;
  }

  // A branch around a load would make the next one wait for it. So row -1 reads as row 0, and
  // channels past the end as the last ones: they meet a query of zeros, and are never stored.
  template <int COUNT>
  METAL_FUNC void load(int part, int row, int at, thread float* values) const thread {
    const size_t first = size_t(metal::max(row, 0)) * WIDTH;
    at = metal::min(at, WIDTH - COUNT);
    if (part == IN_WINDOW) {
      load_channels<COUNT>(ring.skip(first), at, values);
    } else {
      load_channels<COUNT>(entries.skip(first), at, values);
    }
  }
};

template <int WIDTH, int WINDOW, typename Ring, typename Entries, typename Chosen>
METAL_FUNC Keys<WIDTH, WINDOW, Ring, Entries, Chosen> keys_of(
    size_t batch, Ring ring, int ring_rows, int last,
    Entries entries, int entry_rows, Chosen chosen, int choices, int visible) {
  return {
      ring.skip(batch * ring_rows * WIDTH), ring_rows, last,
      entries.skip(batch * entry_rows * WIDTH), chosen, choices, visible};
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
