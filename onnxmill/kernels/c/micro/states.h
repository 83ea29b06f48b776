// Layers with a state. They take a row's tokens one after another, each by the same arithmetic, so
// a token's bits do not depend on its chunk.
//
// A convolution keeps inputs[taps - 1][channels], the oldest first. The delta rule keeps, for each
// value head, columns[value size / 16][key size][16]: no column of a matrix affects another.
#pragma once

#include "maths.h"

static void convolve(const Convolution *convolution, Stretch s, int64_t first, int64_t end) {
    const Convolution c = *convolution;
    const int64_t width = c.channels, x_width = (c.gated ? 3 : 1) * width, kept = c.taps - 1;
    for (int64_t tap = 0; s.is_first && tap < kept; tap++)
        memset(s.state + tap * width + first, 0, sizeof(float) * (size_t)(end - first));
    for (int64_t token = s.token; token < s.token + s.count; token++) {
        const float *x = c.x + token * x_width;
        for (int64_t at = first; at < end; at += LANES) {
            // The next token's channels lie too far on for the CPU to guess.
            for (int64_t part = at; part < x_width; part += width)
                prefetch((uintptr_t)(x + part) + 4 * (uintptr_t)x_width);
            prefetch_to_write((uintptr_t)c.y + 4 * (uintptr_t)((token + 1) * width + at));
            Floats input = load_at(x, at, end), y = c.bias ? load_at(c.bias, at, end) : splat(0);
            if (c.gated) input *= load_at(x + 2 * width, at, end);
            for (int64_t tap = kept; tap > 0; tap--) {
                y = fused(input, load_at(c.kernel + tap * width, at, end), y);
                Floats older = load_at(s.state + (tap - 1) * width, at, end);
                store_at(s.state + (tap - 1) * width, at, end, input);
                input = older;
            }
            y = activate(c.activation, 0, fused(input, load_at(c.kernel, at, end), y));
            store_at(c.y + token * width, at, end, c.gated ? y * load_at(x + width, at, end) : y);
        }
    }
}

// A column stays in the first-level cache while this many tokens pass it.
enum { TOKENS_AT_ONCE = LANES };
// Sums that run side by side, so that none waits for its last multiply-add.
enum { CHAINS = 4 };

// `body` for each key dimension k, with the chain that adds it.
#define FOR_EACH_KEY(size, body) \
    do { \
        int64_t k = 0; \
        ROLLED_FOR (; k + CHAINS <= size;) \
            UNROLLED_FOR (int chain = 0; chain < CHAINS; chain++, k++) body; \
        ROLLED_FOR (const int chain = 0; k < size; k++) body; \
    } while (0)

INLINE Floats joined(const Floats sums[CHAINS]) { return sums[0] + sums[1] + (sums[2] + sums[3]); }

// One token's part in one head.
typedef struct {
    const float *query, *key;
    float kept, strength;
} Update;

// Returns the column's Sᵀq.
INLINE Floats update_column(float *column, int64_t size, Update u, Floats value, uintptr_t ahead) {
    Floats recalled[CHAINS] = {}, results[CHAINS] = {};
    FOR_EACH_KEY(size, recalled[chain] = fused(LOAD(Floats, column + k * LANES), splat(u.key[k]),
                                               recalled[chain]));
    Floats change = (value - joined(recalled) * u.kept) * u.strength;
    FOR_EACH_KEY(size, ({
                     if (ahead) prefetch_to_write(ahead + sizeof(Floats) * (size_t)k);
                     Floats row = LOAD(Floats, column + k * LANES);
                     row = fused(row, splat(u.kept), change * u.key[k]);
                     STORE(column + k * LANES, row);
                     results[chain] = fused(row, splat(u.query[k]), results[chain]);
                 }));
    return joined(results);
}

static const float *with_length(float length, const float *x, int64_t size, Floats *to) {
    Floats squares = {};
    for (int64_t at = 0; at < size; at += LANES)
        squares = fused(load_at(x, at, size), load_at(x, at, size), squares);
    float factor = length / __builtin_sqrtf(sum(squares) + 1e-6f);
    for (int64_t at = 0; at < size; at += LANES) to[at / LANES] = load_at(x, at, size) * factor;
    return (const float *)to;
}

INLINE int64_t qkv_width(const DeltaRule *d) {
    return 2 * d->key_heads * d->key_size + d->value_heads * d->value_size;
}

// The queries and the keys go into `room`.
static void prepare_updates(const DeltaRule *d, int64_t token, int64_t count, int64_t head,
                            Update *updates, Floats *room) {
    Floats decay = {}, strength = {};
    for (int64_t i = 0; i < count; i++) {
        decay[i] = d->decay[(token + i) * d->value_heads + head];
        strength[i] = d->strength[(token + i) * d->value_heads + head];
    }
    Floats rate = two_to(at_most(splat(d->decay_log[head] * LOG2_E), splat(100)));
    Floats kept = two_to(rate * softplus(decay) * -LOG2_E);
    strength = gated(splat(1), strength);

    int64_t size = d->key_size, vectors = parts(size, LANES);
    int64_t key_head = head / (d->value_heads / d->key_heads);
    for (int64_t i = 0; i < count; i++, room += 2 * vectors) {
        const float *query = d->qkv + (token + i) * qkv_width(d) + key_head * size;
        updates[i] = (Update){
            .query = with_length(1 / __builtin_sqrtf((float)size), query, size, room),
            .key = with_length(1, query + d->key_heads * size, size, room + vectors),
            .kept = kept[i],
            .strength = strength[i],
        };
    }
}

static void apply_delta_rule(const DeltaRule *rule, Stretch s, int64_t head) {
    const DeltaRule d = *rule;
    const int64_t size = d.value_size, width = d.value_heads * size;
    float *matrix = s.state + head * head_state_floats(&d);
    if (s.is_first) memset(matrix, 0, sizeof(float) * (size_t)head_state_floats(&d));
    for (int64_t done = 0; done < s.count; done += TOKENS_AT_ONCE) {
        int64_t token = s.token + done, count = least(TOKENS_AT_ONCE, s.count - done);
        Update updates[TOKENS_AT_ONCE];
        Floats room[2 * TOKENS_AT_ONCE * LARGEST_HEAD / LANES];
        prepare_updates(&d, token, count, head, updates, room);
        const float *values = d.qkv + (token + 1) * qkv_width(&d) - width + head * size;
        float *y = d.y + token * width + head * size;
        for (int64_t at = 0; at < size; at += LANES) {
            float *column = matrix + at * d.key_size;
            uintptr_t next = done ? 0 : (uintptr_t)(column + LANES * d.key_size);
            for (int64_t i = 0; i < count; i++, next = 0) {
                Floats value = load_at(values + i * qkv_width(&d), at, size);
                store_at(y + i * width, at, size,
                         update_column(column, d.key_size, updates[i], value, next));
            }
        }
        for (int64_t i = 0; i < count; i++)
            add_norm(&d.norm, y + i * width, NULL, size, y + i * width);
    }
}
