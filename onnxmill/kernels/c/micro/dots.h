// The integer dot products, and the tiles that fit the registers: all that differs between targets.
//
//   dot_bytes     adds four weights times four activations, which all lanes share, to each lane. A
//                 weight is stored as its value plus WEIGHT_BIAS: VNNI wants one side unsigned.
//   dot_nibbles   the same for weights from 0 to 15, at most eight times before `nibble_sums`.
//   dot_shorts    adds two 16-bit products to each lane.
//   dot_pairs     the same, for the int8 pairs of `load_pairs`, with one word for all lanes.
#pragma once

#include "vector.h"

#define REGISTERS \
    union { \
        Ints whole; \
        Register part[sizeof(Ints) / sizeof(Register)]; \
    }

// Applies `function` to each register's worth of three vectors.
#define BY_REGISTER(function, first, second, third) \
    ({ \
        REGISTERS a = {first}, b = {second}, c = {third}; \
        UNROLLED_FOR (size_t i = 0; i < sizeof(Ints) / sizeof(Register); i++) \
            a.part[i] = function(a.part[i], b.part[i], c.part[i]); \
        a.whole; \
    })

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__AVXVNNI__)
#define ONLY_AVX2 1
#else
#define ONLY_AVX2 0
#endif

#if defined(__aarch64__)

#include <arm_neon.h>
typedef int32x4_t Register;
enum { TILE_ROWS = 5, STRIP_VECTORS = 1, ATTENTION_VECTORS = 1, WEIGHT_BIAS = 0 };

INLINE Register bytes(Register sums, Register w, Register x) {
    return vdotq_s32(sums, (int8x16_t)w, (int8x16_t)x);
}
INLINE Register nibbles(Register sums, Register w, Register x) { return bytes(sums, w, x); }
INLINE Ints nibble_sums(Ints sums) { return sums; }

INLINE Ints low_shorts(Ints x) { return CONVERT(CONVERT(x, Shorts), Ints); }
INLINE Ints dot_shorts(Ints sums, Ints w, Ints x) {
    return sums + low_shorts(w) * low_shorts(x) + (w >> 16) * (x >> 16);
}
// The even bytes, and then the odd ones, as 16 bits each.
INLINE Ints load_pairs(const uint8_t *pairs) {
    int8x16x2_t split = vld2q_s8((const int8_t *)pairs);
    union {
        Shorts halves[2];
        Ints whole;
    } loaded = {{CONVERT(split.val[0], Shorts), CONVERT(split.val[1], Shorts)}};
    return loaded.whole;
}
INLINE Ints dot_pairs(Ints sums, Ints pairs, const void *word) {
    UNROLLED_FOR (int i = 0; i < 2; i++)
        sums += CONVERT(LOAD(Shorts, (Shorts *)&pairs + i), Ints) *
                (int32_t)LOAD(int16_t, (const int16_t *)word + i);
    return sums;
}

#else

#include <immintrin.h>
#if defined(__AVX512F__)
typedef __m512i Register;
#define X86(name) _mm512_##name
enum { TILE_ROWS = 6, STRIP_VECTORS = 2, ATTENTION_VECTORS = 4 };
#else
typedef __m256i Register;
#define X86(name) _mm256_##name
enum { TILE_ROWS = 4, STRIP_VECTORS = 1, ATTENTION_VECTORS = 1 };
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

enum { WEIGHT_BIAS = 128 };
INLINE Register shorts(Register sums, Register w, Register x) {
    return X86(dpwssd_epi32)(sums, w, x);
}
INLINE Register bytes(Register sums, Register w, Register x) {
    return X86(dpbusd_epi32)(sums, w, x);
}
INLINE Register nibbles(Register sums, Register w, Register x) { return bytes(sums, w, x); }
INLINE Ints nibble_sums(Ints sums) { return sums; }

#else

enum { WEIGHT_BIAS = 0 };
INLINE Register shorts(Register sums, Register w, Register x) {
    return X86(add_epi32)(sums, X86(madd_epi16)(w, x));
}
// With the weight's sign moved to the activation, two products cannot saturate 16 bits.
#if ONLY_AVX2
// The two registers take turns. The order that the compiler finds is 5% slower on Zen 3.
INLINE Ints dot_bytes(Ints sums, Ints weights, Ints codes) {
    REGISTERS s = {sums}, w = {weights}, x = {codes};
    Register low, high = x.part[0];
    __asm__ volatile(
        "vpsignb    %[w0], %[high], %[low];  vpsignb    %[w1], %[high], %[high];"
        "vpmaddubsw %[low], %[size0], %[low]; vpmaddubsw %[high], %[size1], %[high];"
        "vpmaddwd   %[ones], %[low], %[low]; vpmaddwd   %[ones], %[high], %[high];"
        "vpaddd     %[low], %[s0], %[s0];    vpaddd     %[high], %[s1], %[s1];"
        : [low] "=&x"(low), [high] "+&x"(high), [s0] "+x"(s.part[0]), [s1] "+x"(s.part[1])
        : [w0] "x"(w.part[0]), [w1] "x"(w.part[1]), [size0] "x"(X86(abs_epi8)(w.part[0])),
          [size1] "x"(X86(abs_epi8)(w.part[1])), [ones] "x"(X86(set1_epi16)(1)));
    return s.whole;
}
#else
INLINE Register bytes(Register sums, Register w, Register x) {
    x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
    return shorts(sums, X86(maddubs_epi16)(X86(abs_epi8)(w), x), X86(set1_epi16)(1));
}
#endif
INLINE Register nibbles(Register sums, Register w, Register x) {
    sums = X86(add_epi16)(sums, X86(maddubs_epi16)(w, x));
    __asm__("" : "+v"(sums)); // Or the compiler regroups the chain, and runs out of registers.
    return sums;
}
INLINE Ints nibble_sums(Ints sums) {
    return BY_REGISTER(shorts, (Ints){}, sums, 0x10001 + (Ints){});
}

#endif

INLINE Ints dot_shorts(Ints sums, Ints w, Ints x) { return BY_REGISTER(shorts, sums, w, x); }
INLINE Ints load_pairs(const uint8_t *pairs) {
    typedef int8_t Narrow __attribute__((vector_size(2 * LANES)));
    typedef int16_t Wide __attribute__((vector_size(4 * LANES)));
    return (Ints)CONVERT(LOAD(Narrow, pairs), Wide);
}
INLINE Ints dot_pairs(Ints sums, Ints pairs, const void *word) {
    return dot_shorts(sums, pairs, splat_word(word));
}

#endif

#if !ONLY_AVX2
INLINE Ints dot_bytes(Ints sums, Ints w, Ints x) { return BY_REGISTER(bytes, sums, w, x); }
#endif
INLINE Ints dot_nibbles(Ints sums, Ints w, Ints x) { return BY_REGISTER(nibbles, sums, w, x); }

// Gives `function` its first argument as a constant, so that its tile lives in registers.
#define WITH_ROWS(rows, function, ...) \
    UNROLLED_FOR (int constant = 1; constant <= TILE_ROWS; constant++) \
        if (constant == (rows)) function(constant, __VA_ARGS__)
#define EACH_ROW(r) \
    UNROLLED_FOR (int r = 0; r < TILE_ROWS; r++) \
        if (r < rows)
#define EACH_CELL(r, v, vectors) \
    EACH_ROW (r) \
        UNROLLED_FOR (int v = 0; v < ATTENTION_VECTORS; v++) \
            if (v < (vectors))
