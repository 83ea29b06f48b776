// From the QKV product to queries, and to keys and values in their page.
//
// A word is two int8 values, which meet two int16 ones, or else one float. One head of a page has
//     keys[words in a head][PAGE_TOKENS] and values[words in PAGE_TOKENS][head size],
// so that a vector of scores spans a page, and a vector of results spans 16 dimensions. An int8
// page ends with a float step for each key, and one for each value: so no token is ever clipped.
#pragma once

#include "maths.h"

typedef Floats Head[LARGEST_HEAD / LANES]; // zeros from the head's end to that of its group

INLINE uint8_t *page_keys(const Attention *a, const Segment *s, int64_t page) {
    return a->cache + s->pages[page] * a->page_bytes + s->kv_head * head_bytes(a);
}

// These two count from a page's keys.
INLINE int64_t key_steps_at(const Attention *a) { return 2 * key_bytes(a); }
INLINE int64_t value_steps_at(const Attention *a) { return key_steps_at(a) + 4 * PAGE_TOKENS; }

// Into the int8 cache's basis with its gains, or out of it with its steps.
INLINE void scale_and_rotate(Head x, const float *factors, int64_t size) {
    for (int64_t at = 0; at < size; at += GROUP) {
        EACH_OF_GROUP (i) x[at / LANES + i] *= load_at(factors, at + i * LANES, size);
        rotate(x + at / LANES, size);
    }
}

// `index` counts tokens in the segment, and `head` those of Q, K and V side by side.
INLINE const float *head_at(const Attention *a, const Segment *s, int64_t index, int64_t head) {
    return a->qkv + (s->token + index) * a->width + head * a->head_size;
}

INLINE void prefetch_heads(const Attention *a, const Segment *s, int64_t first, int64_t count) {
    for (int64_t index = 0; index < s->count; index++)
        for (int64_t at = 0; at < count * a->head_size; at += LANES)
            prefetch((uintptr_t)(head_at(a, s, index, first) + at));
}

// A head as attention sees it.
static void read_head(const Attention *a, const Segment *s, int64_t index, int64_t head, Head x) {
    int64_t size = a->head_size, pairs = a->pairs, turning = a->heads + a->kv_heads;
    const float *from = head_at(a, s, index, head);
    Norm norm = head < a->heads ? a->query_norm : head < turning ? a->key_norm : a->value_norm;
    Moments measured = moments(&norm, from, size);
    for (int64_t at = 0; at < padded(size, GROUP); at += LANES)
        x[at / LANES] = normalized(&norm, measured, from, at, size);

    int64_t table_row = (s->position + index + s->rope_offset) * pairs;
    float *low = (float *)x, *high = low + pairs;
    for (int64_t at = 0; head < turning && at < pairs; at += LANES) {
        Floats cos = load_at(a->cos + table_row, at, pairs),
               sin = load_at(a->sin + table_row, at, pairs);
        Floats first = load_at(low, at, pairs), second = load_at(high, at, pairs);
        store_at(low, at, pairs, first * cos - second * sin);
        store_at(high, at, pairs, second * cos + first * sin);
    }
    if (a->gains) scale_and_rotate(x, a->gains + head * size, size);
}

// The step at which x's largest magnitude is `top`.
INLINE float step_to_fill(float top, const Floats *x, int64_t vectors) {
    Ints magnitudes = (Ints)splat(LEAST_MAGNITUDE);
    for (int64_t i = 0; i < vectors; i++) magnitudes = widest(magnitudes, x[i]);
    int32_t largest = __builtin_reduce_max(magnitudes);
    return LOAD(float, &largest) * (1 / top);
}

INLINE void prefetch_for_remembering(const Attention *a, const Segment *s) {
    prefetch_heads(a, s, a->heads + s->kv_head, 1);
    prefetch_heads(a, s, a->heads + a->kv_heads + s->kv_head, 1);
    uintptr_t page = (uintptr_t)page_keys(a, s, s->position / PAGE_TOKENS);
    for (uintptr_t at = 0; at < (uintptr_t)head_bytes(a); at += 64) prefetch_to_write(page + at);
}

INLINE void write_floats(const Attention *a, Head key, Head value, uint8_t *page, int64_t slot) {
    int64_t size = padded(a->head_size, LANES);
    for (int64_t at = 0; at < size; at += LANES) {
        UNROLLED_FOR (int i = 0; i < LANES; i++)
            STORE(page + 4 * ((at + i) * PAGE_TOKENS + slot), key[at / LANES][i]);
        STORE(page + key_bytes(a) + 4 * (slot * size + at), value[at / LANES]);
    }
}

INLINE void write_codes(const Attention *a, Head key, Head value, uint8_t *page, int64_t slot) {
    int64_t size = padded(a->head_size, LANES);
    float key_step = step_to_fill(INT8_MAX, key, size / LANES),
          value_step = step_to_fill(INT8_MAX, value, size / LANES);
    STORE(page + key_steps_at(a) + 4 * slot, key_step);
    STORE(page + value_steps_at(a) + 4 * slot, value_step);
    for (int64_t at = 0; at < size; at += LANES) {
        Bytes codes = nearest_bytes(key[at / LANES] * (1 / key_step));
        UNROLLED_FOR (int i = 0; i < LANES; i += 2)
            memcpy(page + (at + i) * PAGE_TOKENS + 2 * slot, (int8_t *)&codes + i, 2);
        uint8_t *pairs = page + key_bytes(a) + 2 * (slot / 2 * size + at);
        Shorts own = nearest_shorts(value[at / LANES] * (1 / value_step)) & 0xff;
        STORE(pairs, slot % 2 ? (Shorts)(own << 8 | (LOAD(Shorts, pairs) & 0xff)) : own);
    }
}

static void remember(const Attention *a, const Segment *s) {
    prefetch_for_remembering(a, s + 1);
    uint8_t *page = page_keys(a, s, s->position / PAGE_TOKENS);
    int64_t slot = s->position % PAGE_TOKENS;
    // Unused slots get a weight of 0, which would not silence another row's NaN in their floats.
    int64_t slot_bytes = a->gains ? 4 : key_bytes(a) / PAGE_TOKENS,
            unused = (PAGE_TOKENS - slot) * slot_bytes;
    memset(page + head_bytes(a) - unused, 0, (size_t)unused);
    for (int64_t index = 0; index < s->count; index++) {
        Head key, value;
        read_head(a, s, index, a->heads + s->kv_head, key);
        read_head(a, s, index, a->heads + a->kv_heads + s->kv_head, value);
        if (a->gains)
            write_codes(a, key, value, page, slot + index);
        else
            write_floats(a, key, value, page, slot + index);
    }
}
