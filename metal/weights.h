// Readers of the weight formats. `Format.reader` in checkpoint/formats.py builds one from a
// kernel's inputs. A matrix is read as one run of values, in chunks that never span two groups:
//
//   skip(n)          the reader that starts n values later, n being whole rows
//   load(at, codes)  the CHUNK (8 or 16) codes from value `at` on, which is a multiple of CHUNK
//
// Value i of a chunk is codes[i] * place(i) * scale(at) * unit() + bias(at). The factors are kept
// apart so that a dot product can apply each where it is cheapest. `decode` applies them all.
// Every kernel reads weights through these members only, so a new format is one more struct.
//
// A format whose values are small whole numbers times a scale can also be read as int8:
//
//   integer_group<SIZE>(at)            the scale and bias that the SIZE values from `at` on share
//   load_integers(at, group, bytes)    words with the integers of the SPAN values from `at` on
//   slot(i)                            which of 32 such bytes is value i
#pragma once

#include "common.h"

struct IntegerGroup {
  float scale, bias;
  bool exact;  // whether int8 holds all the values at that scale. It does for any 32
};

// A word of 4-bit codes gives a word of its even ones, and then one of its odd ones.
METAL_FUNC int nibble_slot(int i) { return (i & 24) + 4 * (i & 1) + (i & 7) / 2; }

template <typename Value>
struct Dense {
  using Code = float;
  MEMBER_CONSTANT int CHUNK = 8;
  MEMBER_CONSTANT bool BIASED = false;
  const device Value* values;

  METAL_FUNC Dense skip(size_t n) const thread { return {values + n}; }
  METAL_FUNC void load(uint at, thread Code* codes) const thread {
    const device Value* chunk = values + at;
    UNROLL for (int i = 0; i < CHUNK; i++) codes[i] = static_cast<float>(chunk[i]);
  }
  METAL_FUNC float scale(uint) const thread { return 1.0f; }
  METAL_FUNC float bias(uint) const thread { return 0.0f; }
  static METAL_FUNC float place(int) { return 1.0f; }
  static METAL_FUNC float unit() { return 1.0f; }
};

// Codes follow each other from the lowest bit up. None is converted from an integer, which runs at
// a quarter of the rate: masked within the low 10 bits of a half, a code is a denormal, and `unit`
// and `place` are the powers of two that make up for where it lies.
template <typename Scale, int BITS, int GROUP>
struct Affine {
  using Code = half;
  // Sixteen codes of 3 or 5 bits fill whole half-words only.
  using Word = metal::conditional_t<BITS % 2 == 1, ushort, uint>;
  MEMBER_CONSTANT int WORD_BITS = BITS % 2 == 1 ? 16 : 32;
  MEMBER_CONSTANT int CHUNK = BITS == 8 ? 8 : 16;
  MEMBER_CONSTANT int WORDS = CHUNK * BITS / WORD_BITS;
  MEMBER_CONSTANT int PER_SHIFT = BITS == 2 ? 4 : 10 / BITS;  // codes that one shift brings down
  MEMBER_CONSTANT bool BIASED = true;
  const device uint* words;
  const device Scale* scales;
  const device Scale* biases;

  METAL_FUNC Affine skip(size_t n) const thread {
    return {words + n / 32 * BITS, scales + n / GROUP, biases + n / GROUP};
  }
  METAL_FUNC void load(uint at, thread Code* codes) const thread {
    const device Word* chunk = (const device Word*)words + at / CHUNK * WORDS;
    uint held[WORDS + 1];
    UNROLL for (int w = 0; w < WORDS; w++) held[w] = chunk[w];
    held[WORDS] = 0;
    UNROLL for (int i = 0; i < CHUNK; i++) {
      const int bit = (i - i % PER_SHIFT) * BITS, w = bit / WORD_BITS, shift = bit % WORD_BITS;
      const uint mask = ((1u << BITS) - 1) << (i % PER_SHIFT * BITS);
      if (16 % BITS == 0) {
        // Both halves of a word hold whole codes, so one mask serves two.
        const half2 pair = as_type<half2>((held[w] >> (shift % 16)) & (mask * 0x10001u));
        codes[i] = pair[shift / 16];
      } else {
        const bool split = shift + PER_SHIFT * BITS > WORD_BITS;
        const uint rest = split ? held[w + 1] << ((WORD_BITS - shift) % 32) : 0u;
        codes[i] = as_type<half>(ushort(((held[w] >> shift) | rest) & mask));
      }
    }
  }
  METAL_FUNC float scale(uint at) const thread { return static_cast<float>(scales[at / GROUP]); }
  METAL_FUNC float bias(uint at) const thread { return static_cast<float>(biases[at / GROUP]); }
  static METAL_FUNC float place(int i) { return 1.0f / float(1u << (i % PER_SHIFT * BITS)); }
  static METAL_FUNC float unit() { return 16777216.0f; }

  // A code of 4 bits is an int8 as it is, and one of 8 once 128 is taken from it.
  MEMBER_CONSTANT int SPAN = 16;
  MEMBER_CONSTANT bool ALWAYS_EXACT = true;
  template <int SIZE>
  METAL_FUNC IntegerGroup integer_group(uint at) const thread {
    static_assert(BITS == 4 || BITS == 8, "other codes take too long to spread over bytes");
    return {scale(at), BITS == 8 ? metal::fma(scale(at), 128.0f, bias(at)) : bias(at), true};
  }
  METAL_FUNC void load_integers(uint at, IntegerGroup, thread uint* bytes) const thread {
    const device uint* chunk = words + at / 8 * (BITS / 4);
    UNROLL for (int w = 0; w < 4; w++) {
      bytes[w] = BITS == 8 ? chunk[w] ^ 0x80808080u : chunk[w / 2] >> w % 2 * 4 & 0x0F0F0F0Fu;
    }
  }
  static METAL_FUNC int slot(int i) { return BITS == 8 ? i : nibble_slot(i); }
};

// E2M1 or E4M3 codes, with a power of two for every 32. Sign, exponent and mantissa move into a
// half's bits, two codes at a time; `unit` makes up for the half's larger exponent bias.
template <int BITS>
struct Microscaled {
  using Code = half;
  MEMBER_CONSTANT int CHUNK = 64 / BITS;
  MEMBER_CONSTANT bool BIASED = false;
  const device uint* words;
  const device uint8_t* scales;

  METAL_FUNC Microscaled skip(size_t n) const thread {
    return {words + n / 32 * BITS, scales + n / 32};
  }
  METAL_FUNC void load(uint at, thread Code* codes) const thread {
    const device uint* chunk = words + at / CHUNK * 2;
    UNROLL for (int w = 0; w < 2; w++) {
      const uint word = chunk[w];
      thread Code* out = codes + w * CHUNK / 2;
      if (BITS == 4) {
        // Each code first becomes the top byte of its half.
        const uint even = ((word & 0x07070707u) << 1) | ((word & 0x08080808u) << 4);
        const uint odd = ((word & 0x70707070u) >> 3) | (word & 0x80808080u);
        split((even << 8) & 0xFF00FF00u, out);
        split((odd << 8) & 0xFF00FF00u, out + 1);
        split(even & 0xFF00FF00u, out + 2);
        split(odd & 0xFF00FF00u, out + 3);
      } else {
        split(((word & 0x007F007Fu) << 7) | ((word & 0x00800080u) << 8), out);
        split(((word & 0x7F007F00u) >> 1) | (word & 0x80008000u), out + 1);
      }
    }
  }
  METAL_FUNC float scale(uint at) const thread {
    return as_type<float>(uint(scales[at / 32]) << 23);
  }
  METAL_FUNC float bias(uint) const thread { return 0.0f; }
  static METAL_FUNC float place(int) { return 1.0f; }
  static METAL_FUNC float unit() { return BITS == 4 ? 16384.0f : 256.0f; }

  // Doubled, E2M1 values are whole numbers up to 12, so int8 holds scales up to 3 octaves apart.
  MEMBER_CONSTANT int SPAN = 32;
  MEMBER_CONSTANT bool ALWAYS_EXACT = false;
  template <int SIZE>
  METAL_FUNC IntegerGroup integer_group(uint at) const thread {
    static_assert(BITS == 4, "E4M3 values span too many octaves");
    uint low = 0xFF, high = 0;
    UNROLL for (int n = 0; n < SIZE / 32; n++) {
      low = metal::min(low, uint(scales[at / 32 + n]));
      high = metal::max(high, uint(scales[at / 32 + n]));
    }
    return {as_type<float>(low << 23) * 0.5f, 0.0f, high - low <= 3};
  }
  METAL_FUNC void load_integers(uint at, IntegerGroup group, thread uint* bytes) const thread {
    const uint octaves = (scales[at / 32] - (as_type<uint>(group.scale * 2.0f) >> 23)) & 3;
    UNROLL for (int w = 0; w < 4; w++) {
      // The magnitudes 0 to 7 stand for 0, 1, 2, 3, 4, 6, 8 and 12.
      const uint word = words[at / 8 + w], past_4 = word & (word >> 2 & 0x11111111u) * 3;
      const uint sizes = (word & 0x77777777u) + past_4 + (past_4 & past_4 << 1 & 0x22222222u);
      UNROLL for (int odd = 0; odd < 2; odd++) {
        const uint size = (sizes >> 4 * odd & 0x0F0F0F0Fu) << octaves;
        const uint signs = word << (4 - 4 * odd) & 0x80808080u, ones = signs >> 7;
        bytes[2 * w + odd] = ((size ^ (signs - ones)) + ones) ^ signs;  // -0 carries into no byte
      }
    }
  }
  static METAL_FUNC int slot(int i) { return nibble_slot(i); }

  // The two codes lay 16 bits apart.
  static METAL_FUNC void split(uint halves, thread Code* out) {
    const half2 pair = as_type<half2>(halves);
    out[0] = pair.x;
    out[16 / BITS] = pair.y;
  }
};

using Mxfp4 = Microscaled<4>;
using Mxfp8 = Microscaled<8>;

// The code of docs/trellis.md, for Hadamard-transformed inputs. Every step works on the 2-bit
// fields of 16 weights at once. A level is an E2M float with one more mantissa bit, always set, and
// moves into a half as the microscaled codes do.
template <typename Scale, int BITS, int GROUP>
struct Trellis {
  using Code = half;
  MEMBER_CONSTANT int CHUNK = 16;
  MEMBER_CONSTANT int RUN = GROUP < 64 ? GROUP : 64;
  MEMBER_CONSTANT bool BIASED = false;
  const device uint* words;
  const device Scale* scales;

  METAL_FUNC Trellis skip(size_t n) const thread {
    return {words + n / 32 * BITS, scales + n / GROUP};
  }
  METAL_FUNC void load(uint at, thread Code* codes) const thread {
    const device uint* block = words + at / 32 * BITS;
    const int span = at / CHUNK % 2;
    const bool first = at % RUN == 0;
    const uint word = block[span];
    const uint before = block[first || span == 1 ? 0 : 1 - BITS] & (first ? 0u : ~0u);
    // A field holds the sign above the path bit. The subset, flipped by the sign, is the low two
    // bits of the magnitude.
    const uint upper = word ^ (word << 1) ^ earlier(word, before, 3) ^ earlier(word, before, 7);
    const uint lower = (word >> 1) ^ earlier(word, before, 4);
    const uint low = (upper & 0xAAAAAAAAu) | (lower & 0x55555555u);
    const uint high = BITS == 2 ? 0u : BITS == 3 ? block[2] >> span : block[2 + span];

    // Each level first becomes the top byte of its half. At 4 bits the set bit lies below that.
    const uint set = 0x00010001u << (11 - BITS), above = (set & 0xFF00FF00u) / 0x100u * 0x101u;
    UNROLL for (int i = 0; i < 4; i++) {
      const uint bytes = moved(word, 2 * i + 1, 7, 1) | moved(high, 2 * i, 6 - BITS, BITS - 2) |
          moved(low, 2 * i, 4 - BITS, 2) | above;
      UNROLL for (int odd = 0; odd < 2; odd++) {
        const uint tops = (bytes << (8 - 8 * odd)) & 0xFF00FF00u;
        const half2 pair = as_type<half2>(tops | (set & 0x00FF00FFu));
        codes[i + 4 * odd] = pair.x;
        codes[i + 4 * odd + 8] = pair.y;
      }
    }
  }
  METAL_FUNC float scale(uint at) const thread { return static_cast<float>(scales[at / GROUP]); }
  METAL_FUNC float bias(uint) const thread { return 0.0f; }
  static METAL_FUNC float place(int) { return 1.0f; }
  static METAL_FUNC float unit() { return 16384.0f; }

  // Sixteen times a level is a whole number up to 120. Each word here is one bit of 32 weights.
  MEMBER_CONSTANT int SPAN = 32;
  MEMBER_CONSTANT bool ALWAYS_EXACT = true;
  template <int SIZE>
  METAL_FUNC IntegerGroup integer_group(uint at) const thread {
    return {scale(at) / 16.0f, 0.0f, true};
  }
  METAL_FUNC void load_integers(uint at, IntegerGroup, thread uint* bits) const thread {
    const device uint* block = words + at / 32 * BITS;
    const bool first = at % RUN == 0;
    const uint before = zipped(block[first ? 0 : 1 - BITS] & (first ? 0u : ~0u), block[0]);
    const uint path = zipped(block[0], block[1]), sign = zipped(block[0] >> 1, block[1] >> 1);
    const uint magnitude[4] = {
        earlier(path, before, 4) ^ sign,
        path ^ earlier(path, before, 2) ^ earlier(path, before, 6) ^ sign,
        BITS == 2 ? 0u : BITS == 3 ? block[2] : zipped(block[2], block[3]),
        BITS < 4 ? 0u : zipped(block[2] >> 1, block[3] >> 1)};
    const uint low = magnitude[BITS - 2], high = magnitude[BITS - 1];  // of the exponent

    // The significand is odd, so to negate it is to flip the bits above its lowest.
    const int lowest = 5 - BITS;
    UNROLL for (int n = 0; n < 8; n++) bits[n] = n < lowest ? 0u : n == lowest ? ~0u : sign;
    UNROLL for (int n = 0; n < BITS - 2; n++) bits[lowest + 1 + n] ^= magnitude[n];
    bits[4] ^= low | high;
    UNROLL for (int n = 7; n > 0; n--) bits[n] ^= (bits[n] ^ bits[n - 1]) & high;  // doubled
    UNROLL for (int n = 7; n > 0; n--) bits[n] ^= (bits[n] ^ bits[n - 1]) & (high & low);
    transpose_bits(bits);
  }
  static METAL_FUNC int slot(int i) { return 8 * (i & 3) + 4 * (i / 16) + (i & 15) / 4; }

  // The low bits of two words' fields, alternating.
  static METAL_FUNC uint zipped(uint even, uint odd) {
    return (even & 0x55555555u) | (odd << 1 & 0xAAAAAAAAu);
  }
  // In each of the four bytes, bit j of word i changes places with bit i of word j.
  static METAL_FUNC void transpose_bits(thread uint* bits) {
    UNROLL for (int n = 0; n < 24; n++) {
      const int apart = 1 << n / 8, i = n % 8;
      if ((i & apart) != 0) continue;
      const uint differ = (bits[i] >> apart ^ bits[i + apart]) & 0xFFFFFFFFu / ((1u << apart) + 1);
      bits[i] ^= differ << apart;
      bits[i + apart] ^= differ;
    }
  }
  // The 32 bits that start `bits` earlier than `word`.
  static METAL_FUNC uint earlier(uint word, uint before, int bits) {
    return (word << bits) | (before >> (32 - bits));
  }
  // In every byte, the `count` bits at `from`, moved to `to`.
  static METAL_FUNC uint moved(uint word, int from, int to, int count) {
    const uint shifted = to > from ? word << (to - from) : word >> (from - to);
    return shifted & (((1u << count) - 1) << to) * 0x01010101u;
  }
};

// The Reader::CHUNK values from `at` on.
template <typename Reader>
METAL_FUNC void decode(Reader reader, uint at, thread float* values) {
  typename Reader::Code codes[Reader::CHUNK];
  reader.load(at, codes);
  const float scale = reader.scale(at) * Reader::unit(), bias = reader.bias(at);
  UNROLL for (int i = 0; i < Reader::CHUNK; i++) {
    const float code = float(codes[i]), step = scale * Reader::place(i);
    values[i] = Reader::BIASED ? metal::fma(code, step, bias) : code * step;
  }
}
