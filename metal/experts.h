// Tiles of choices, which let the rows that chose an expert share one reading of its weights.
#pragma once

#include "common.h"

// The `rows` sorted choices from `start` on, all of one expert. An unused tile has no rows.
struct Choices {
  int expert, start, rows;
};

METAL_FUNC uint votes(bool vote) { return uint(simd_vote::vote_t(simd_ballot(vote))); }

// A lone token needs no sorting: each choice is a tile, and `tiles` are the experts themselves.
template <bool SORTED, typename Tiles>
METAL_FUNC Choices choices_of(Tiles tiles, int tile) {
  if (!SORTED) return {int(tiles[tile]), tile, 1};
  return {int(tiles[3 * tile]), int(tiles[3 * tile + 1]), int(tiles[3 * tile + 2])};
}
