// Activations, norms and the Hadamard rotation.
#pragma once

#include "../target.h"
#include "vector.h"

static const float LOG2_E = 1.44269504f;

// For x up to 127. It is within 2e-7, exactly 1 at 0, and exactly 0 from -127 down.
INLINE Floats two_to(Floats x) {
    x = at_least(x, splat(-127));
    Floats whole = x + (ROUNDER + 127), rest = x - (whole - (ROUNDER + 127));
    Floats power = splat(0.00132647273f);
    power = fused(power, rest, splat(0.00967151299f));
    power = fused(power, rest, splat(0.0555073358f));
    power = fused(power, rest, splat(0.240222424f));
    power = fused(power, rest, splat(0.693147004f));
    return fused(power, rest, splat(1)) * (Floats)((Words)whole << 23);
}

// x times the sigmoid of `gate`.
INLINE Floats gated(Floats x, Floats gate) {
    return x / (1 + two_to(at_most(gate * -LOG2_E, splat(100))));
}

INLINE Floats soft_cap(Floats x, float cap) { return gated(splat(2 * cap), x * (2 / cap)) - cap; }

// The normal distribution's tail, by formula 26.2.17 of Abramowitz and Stegun.
INLINE Floats gelu(Floats x) {
    Floats t = 1 / fused(__builtin_elementwise_abs(x), splat(0.2316419f), splat(1));
    Floats series = fused(t, splat(1.330274429f), splat(-1.821255978f));
    series = fused(series, t, splat(1.781477937f));
    series = fused(series, t, splat(-0.356563782f));
    series = fused(series, t, splat(0.319381530f));
    Floats tail = series * t * 0.39894228f * two_to(x * x * (-LOG2_E / 2));
    return x * choose(x < 0, tail, 1 - tail);
}

// ln(1 + eˣ), by the series of 2 artanh(s).
INLINE Floats softplus(Floats x) {
    Floats small = two_to(__builtin_elementwise_abs(x) * -LOG2_E), s = small / (2 + small);
    Floats series = {};
    UNROLLED_FOR (int n = 13; n > 0; n -= 2) series = fused(series, s * s, splat(2 / (float)n));
    return fused(series, s, at_least(x, splat(0)));
}

INLINE Floats activate(Activation activation, float limit, Floats x) {
    switch (activation) {
    case SILU: return gated(x, x);
    case GELU: return gelu(x);
    case GELU_TANH: return gated(x, x * fused(x * x, splat(0.0713548163f), splat(1.59576912f)));
    case GEGELU:
        if (limit > 0) x = at_most(x, splat(limit));
        return gated(x, x * 1.702f);
    case SOFTCAP: return soft_cap(x, limit);
    case SIGMOID: return gated(splat(1), x);
    default: return x;
    }
}

// What the activation is multiplied by.
INLINE Floats gate_factor(Activation activation, float limit, Floats up) {
    return activation != GEGELU ? up : (limit > 0 ? clip(up, limit) : up) + 1;
}

typedef struct {
    float mean, inverse_spread;
} Moments;

INLINE Moments moments(const Norm *norm, const float *x, int64_t width) {
    if (!norm->gain) return (Moments){};
    Floats values = {}, squares = {};
    if (norm->bias)
        for (int64_t at = 0; at < width; at += LANES) values += load_at(x, at, width);
    float mean = sum(values) / (float)width;
    for (int64_t at = 0; at < width; at += LANES) {
        Floats centred =
            choose(LANE < (int32_t)(width - at), load_at(x, at, width) - mean, splat(0));
        squares = fused(centred, centred, squares);
    }
    return (Moments){mean, 1 / __builtin_sqrtf(sum(squares) / (float)width + norm->epsilon)};
}

INLINE Floats normalized(const Norm *norm, Moments m, const float *x, int64_t at, int64_t width) {
    Floats value = load_at(x, at, width);
    if (!norm->gain) return value;
    value = (value - m.mean) * m.inverse_spread * load_at(norm->gain, at, width);
    return norm->bias ? value + load_at(norm->bias, at, width) : value;
}

static void add_norm(const Norm *norm, const float *x, const float *residual, int64_t width,
                     float *y) {
    Moments m = moments(norm, x, width);
    for (int64_t at = 0; at < width; at += LANES) {
        Floats value = normalized(norm, m, x, at, width);
        store_at(y, at, width, residual ? value + load_at(residual, at, width) : value);
    }
}

enum { GROUP_VECTORS = GROUP / LANES };
#define EACH_OF_GROUP(i) UNROLLED_FOR (int i = 0; i < GROUP_VECTORS; i++)

INLINE void butterfly(Floats *a, Floats *b) {
    Floats difference = *a - *b;
    *a += *b, *b = difference;
}

// One group of a row of this width, as `quantize.rotation.rotate` turns it.
INLINE void rotate(Floats x[GROUP_VECTORS], int64_t width) {
    int64_t size = least(width & -width, GROUP);
#define WITHIN(d) \
    if (size > d) \
    x[i] = fused(x[i], choose((LANE & d) != 0, splat(-1), splat(1)), PARTNERS(x[i], d))
    EACH_OF_GROUP (i) {
        WITHIN(1);
        WITHIN(2);
        WITHIN(4);
        WITHIN(8);
    }
#undef WITHIN
    if (size > 16) butterfly(x, x + 1), butterfly(x + 2, x + 3);
    if (size > 32) butterfly(x, x + 2), butterfly(x + 1, x + 3);
    EACH_OF_GROUP (i) x[i] *= 1 / __builtin_sqrtf((float)size);
}
