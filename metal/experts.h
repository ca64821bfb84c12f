// Lets the rows of a tile that chose the same expert share one reading of its weights.
#pragma once

#include "matvec.h"

// Whether (row, slot) is the tile's first choice of its expert, and so works for all of them.
// If so, slots[r] is where row r made that choice, or ABSENT. A hash table may name an expert
// twice for one token: second choices then go with second choices.
template <int TILE, int TOP_K, typename Ids>
METAL_FUNC bool claim(Ids ids, int rows, int row, int slot, uint lane, thread int* slots) {
  slots[0] = slot;
  if (TILE == 1) return true;

  const int expert = int(ids[row * TOP_K + slot]);
  int repeats = 0;
  for (int s = 0; s < slot; s++) repeats += int(ids[row * TOP_K + s]) == expert ? 1 : 0;
  int found = ABSENT;  // lane r searches row r
  if (int(lane) < rows) {
    for (int s = 0; s < TOP_K; s++) {
      if (int(ids[lane * TOP_K + s]) == expert && repeats-- == 0) found = s;
    }
  }
  if (simd_any(found != ABSENT && int(lane) < row)) return false;
  UNROLL for (int r = 0; r < TILE; r++) slots[r] = simd_shuffle(found, ushort(r));
  return true;
}
