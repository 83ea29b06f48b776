// Vectors of 16 lanes on every target. The compiler splits them into the registers that there are,
// so all targets add in the same order and give the same bits.
#pragma once

#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("clang loop unroll(full)") for
#define ROLLED_FOR _Pragma("nounroll") for
#define CONVERT __builtin_convertvector
#define SHUFFLE __builtin_shufflevector

enum { LANES = 16 };

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef uint8_t UnsignedBytes __attribute__((vector_size(LANES)));

// These two take any alignment.
#define LOAD(Type, address) \
    ({ \
        Type loaded; \
        memcpy(&loaded, address, sizeof loaded); \
        loaded; \
    })
#define STORE(address, value) \
    ({ \
        __auto_type stored = value; \
        memcpy(address, &stored, sizeof stored); \
    })

static const Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE Floats splat(float x) { return x - (Floats){}; }
INLINE Ints splat_word(const void *word) { return LOAD(int32_t, word) + (Ints){}; }
INLINE Floats floats(Ints x) { return CONVERT(x, Floats); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return __builtin_elementwise_fma(a, b, c); }

INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

// A NaN in x stays, so that it reaches the logits.
INLINE Floats at_least(Floats x, Floats low) { return choose(x < low, low, x); }
INLINE Floats at_most(Floats x, Floats high) { return choose(x > high, high, x); }
INLINE Floats clip(Floats x, float limit) {
    return at_most(at_least(x, splat(-limit)), splat(limit));
}

// Adding this rounds to a whole number, which the low bits then hold. A cast of NaN is undefined.
static const float ROUNDER = 0x1.8p23f;

INLINE Bytes nearest_bytes(Floats x) { return CONVERT((Ints)(x + ROUNDER), Bytes); }
INLINE Shorts nearest_shorts(Floats x) { return CONVERT((Ints)(x + ROUNDER), Shorts); }

// Magnitudes order like their bits, and NaN comes last.
INLINE Ints widest(Ints so_far, Floats x) {
    return __builtin_elementwise_max(so_far, (Ints)x & INT32_MAX);
}

static const float LEAST_MAGNITUDE = 1e-30f; // keeps zeros from being divided by zero

// Lane i takes lane i ^ distance.
#define PARTNERS(x, d) \
    SHUFFLE(x, x, 0 ^ d, 1 ^ d, 2 ^ d, 3 ^ d, 4 ^ d, 5 ^ d, 6 ^ d, 7 ^ d, 8 ^ d, 9 ^ d, 10 ^ d, \
            11 ^ d, 12 ^ d, 13 ^ d, 14 ^ d, 15 ^ d)

INLINE float sum(Floats x) {
    x += PARTNERS(x, 8);
    x += PARTNERS(x, 4);
    x += PARTNERS(x, 2);
    return x[0] + x[1];
}

// In every lane. x holds no NaN.
INLINE Floats highest(Floats x) {
    x = at_least(x, PARTNERS(x, 8));
    x = at_least(x, PARTNERS(x, 4));
    x = at_least(x, PARTNERS(x, 2));
    return at_least(x, PARTNERS(x, 1));
}

// From a row of `width` values, with zeros past its end.
INLINE Floats load_at(const float *row, int64_t at, int64_t width) {
    if (__builtin_expect(at + LANES <= width, 1)) return LOAD(Floats, row + at);
    float rest[LANES] = {};
    if (at < width) memcpy(rest, row + at, sizeof(float) * (size_t)(width - at));
    return LOAD(Floats, rest);
}

INLINE void store_at(float *row, int64_t at, int64_t width, Floats x) {
    if (__builtin_expect(at + LANES <= width, 1)) {
        STORE(row + at, x);
    } else if (at < width) {
        Floats rest = x;
        memcpy(row + at, &rest, sizeof(float) * (size_t)(width - at));
    }
}

// Into the second-level cache. The address may lie past an array, as a prefetch never faults.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }
INLINE void prefetch_to_write(uintptr_t address) {
    __builtin_prefetch((const void *)address, 1, 2);
}
