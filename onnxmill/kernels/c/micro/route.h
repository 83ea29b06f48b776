// From a token's router logits to its experts, and their shares.
#pragma once

#include "maths.h"

// NaN beats any number, so that it reaches the result.
INLINE bool beats(float a, float b) { return a > b || (a != a && b == b); }

// Of equal logits, the lower index goes first.
INLINE void choose_best(const float *logits, int64_t experts, int64_t active, int32_t *chosen) {
    for (int32_t expert = 0; expert < experts; expert++) {
        int64_t at = least(expert, active);
        for (; at > 0 && beats(logits[expert], logits[chosen[at - 1]]); at--)
            if (at < active) chosen[at] = chosen[at - 1];
        if (at < active) chosen[at] = expert;
    }
}

INLINE Floats powers(const float *logits, int64_t at, int64_t count, float top) {
    Floats exponents = (load_at(logits, at, count) - top) * LOG2_E;
    return choose(LANE < (int32_t)(count - at), two_to(exponents), splat(0));
}

static void route(const Routing *r, int64_t token) {
    const float *logits = r->logits + token * r->experts;
    int32_t *chosen = r->chosen + token * r->active;
    float *shares = r->shares + token * r->active;
    choose_best(logits, r->experts, r->active, chosen);
    for (int64_t i = 0; i < r->active; i++) shares[i] = logits[chosen[i]];

    const float *rivals = r->softmax_over_all ? logits : shares, top = shares[0];
    int64_t count = r->softmax_over_all ? r->experts : r->active;
    Floats total = {};
    for (int64_t at = 0; at < count; at += LANES) total += powers(rivals, at, count, top);
    for (int64_t at = 0; at < r->active; at += LANES)
        store_at(shares, at, r->active, powers(shares, at, r->active, top) / sum(total));
    for (int64_t i = 0; r->scales && i < r->active; i++) shares[i] *= r->scales[chosen[i]];
}
