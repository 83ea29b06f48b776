// Attention of a tile of queries that share a KV head.
//
// Keys are taken in spans that begin at fixed positions, and a key that a query cannot see adds an
// exact zero. So a query's bits do not depend on its tile, its chunk or its pages.
//
// Over an int8 cache, queries and weights are rounded to 16 bits: each weight against the largest
// of its own span, so that a heavy first token does not erase a long, flat rest.
#pragma once

#include "cache.h"
#include "dots.h"

enum { SPAN_PAGES = 16, WHOLE_PAGE = (1 << PAGE_TOKENS) - 1 };

typedef struct {
    int64_t head, position;
    Head words; // what multiplies the keys
    float step; // from that product to a score

    // The softmax so far, in powers of 2: both sums are relative to `top`.
    Floats top, weight;
    Head result;

    // In the current span.
    uint32_t visible[SPAN_PAGES];
    Floats scores[SPAN_PAGES];
    Floats weights[SPAN_PAGES]; // as words
    Floats kept, added;         // how the span joins `result`
} Query;

// The pages of a span that some query of the tile sees.
typedef struct {
    int64_t count;
    const uint8_t *keys[SPAN_PAGES + 2 * ATTENTION_VECTORS];
} Span;

// Bits `from` up to `to` of a page.
INLINE uint32_t slots(int64_t from, int64_t to) {
    return ((1u << most(least(to, PAGE_TOKENS), 0)) - 1) &
           ~((1u << most(least(from, PAGE_TOKENS), 0)) - 1);
}

INLINE uint32_t visible_slots(const Attention *a, const Query *q, int64_t page) {
    int64_t start = page * PAGE_TOKENS, end = q->position + 1 - start,
            size = a->sparsity.block_size;
    if (end >= PAGE_TOKENS && !a->window && !size) return WHOLE_PAGE;
    uint32_t seen = slots(a->window ? end - a->window : 0, end);
    for (int64_t block = size ? start / size : 0; size && block * size < start + PAGE_TOKENS;
         block++)
        if (q->position / size - block >= a->sparsity.local_blocks &&
            (block + q->head * a->sparsity.head_step + 1) % a->sparsity.stride)
            seen &= ~slots(block * size - start, (block + 1) * size - start);
    return seen;
}

// The sums are floats over a float cache.
INLINE Ints add_word(bool int8, Ints sums, const uint8_t *cached, const Floats *words,
                     int64_t word) {
    const float *own = (const float *)words + word;
    return int8 ? dot_cached(sums, cached, own)
                : (Ints)fused(LOAD(Floats, cached), (Floats)splat_word(own), (Floats)sums);
}
INLINE Floats finished(bool int8, Ints sums) { return int8 ? floats(sums) : (Floats)sums; }
INLINE int64_t vector_bytes(bool int8) { return (int8 ? 2 : 4) * LANES; }

INLINE void score(int rows, bool int8, const Attention *a, const Span *span, bool cold, Query *q) {
    int64_t bytes = key_bytes(a), words = bytes / vector_bytes(int8);
    for (int64_t page = 0; page < span->count; page += ATTENTION_VECTORS) {
        Ints sums[TILE_ROWS][ATTENTION_VECTORS] = {};
        const uint8_t *const *keys = span->keys + page;
        ROLLED_FOR (int64_t word = 0; word < words; word++) {
            int64_t at = word * vector_bytes(int8);
            if (cold && at % 64 == 0)
                UNROLLED_FOR (int v = 0; v < ATTENTION_VECTORS; v++) {
                    prefetch((uintptr_t)(keys[v] + bytes + at));
                    prefetch((uintptr_t)(keys[v + ATTENTION_VECTORS] + at));
                }
            EACH_CELL (r, v, ATTENTION_VECTORS)
                sums[r][v] = add_word(int8, sums[r][v], keys[v] + at, q[r].words, word);
        }
        EACH_CELL (r, v, ATTENTION_VECTORS)
            q[r].scores[page + v] = finished(int8, sums[r][v]) * q[r].step;
    }
}

INLINE void weigh(bool int8, const Attention *a, int64_t pages, Query *q) {
    const Floats hidden = splat(-__builtin_inff());
    Floats top = splat(-__FLT_MAX__), weight = {}; // Finite, in case all keys are hidden.
    float cap = a->softcap * LOG2_E;
    for (int64_t page = 0; page < pages; page++) {
        if (cap > 0) q->scores[page] = soft_cap(q->scores[page], cap);
        if (q->visible[page] != WHOLE_PAGE)
            q->scores[page] =
                choose(((int32_t)q->visible[page] & 1 << LANE) != 0, q->scores[page], hidden);
        top = at_least(top, q->scores[page]);
    }
    top = highest(top);
    for (int64_t page = 0; page < pages; page++) {
        Floats weights = two_to(q->scores[page] - top);
        if (int8) {
            weights = fused(weights, splat(INT16_MAX), splat(ROUNDER));
            STORE((Shorts *)q->weights + page, CONVERT((Ints)weights, Shorts));
            weights -= ROUNDER;
        } else {
            q->weights[page] = weights;
        }
        weight += weights;
    }
    Floats new_top = at_least(q->top, top);
    q->kept = two_to(q->top - new_top), q->added = two_to(top - new_top), q->top = new_top;
    q->weight = fused(weight, q->added, q->weight * q->kept);
}

INLINE void add_values(int rows, bool int8, int vectors, int64_t first, const Attention *a,
                       const Span *span, Query *q) {
    int64_t bytes = key_bytes(a), words = int8 ? PAGE_TOKENS / 2 : PAGE_TOKENS;
    Ints sums[TILE_ROWS][ATTENTION_VECTORS] = {};
    for (int64_t page = 0; page < span->count; page++) {
        const uint8_t *values = span->keys[page] + bytes + first * vector_bytes(int8);
        ROLLED_FOR (int64_t word = page * words; word < (page + 1) * words;
                    word++, values += bytes / words)
            EACH_CELL (r, v, vectors)
                sums[r][v] =
                    add_word(int8, sums[r][v], values + v * vector_bytes(int8), q[r].weights, word);
    }
    EACH_CELL (r, v, vectors)
        q[r].result[first + v] =
            fused(finished(int8, sums[r][v]), q[r].added, q[r].result[first + v] * q[r].kept);
}

INLINE void attend_span(int rows, bool int8, const Attention *a, const Span *span, bool cold,
                        Query *q) {
    score(rows, int8, a, span, cold, q);
    ROLLED_FOR (int r = 0; r < rows; r++) weigh(int8, a, span->count, q + r);
    int64_t first = 0, vectors = parts(a->head_size, LANES);
    for (; first + ATTENTION_VECTORS <= vectors; first += ATTENTION_VECTORS)
        add_values(rows, int8, ATTENTION_VECTORS, first, a, span, q);
    for (; first < vectors; first++) add_values(rows, int8, 1, first, a, span, q);
}

// `cold` says that the pages have not been read lately.
static void attend_tile(const Attention *a, const Segment *s, int64_t kv_head, int64_t rows,
                        bool cold, Query *q) {
    int64_t page = a->window ? most(q[0].position + 1 - a->window, 0) / PAGE_TOKENS : 0;
    int64_t end = s->position / PAGE_TOKENS + 1;
    while (page < end) {
        Span span;
        span.count = 0;
        for (int64_t stop = least(padded(page + 1, SPAN_PAGES), end); page < stop; page++) {
            uint32_t seen = 0;
            for (int64_t r = 0; r < rows; r++)
                seen |= q[r].visible[span.count] = visible_slots(a, q + r, page);
            if (seen) span.keys[span.count++] = page_keys(a, s, kv_head, page);
        }
        // The pages to fetch next. They also fill up the last group of scores.
        for (int64_t i = 0; i < 2 * ATTENTION_VECTORS; i++)
            span.keys[span.count + i] = page_keys(a, s, kv_head, least(page + i, end - 1));
        if (a->gains) {
            WITH_ROWS(rows, attend_span, true, a, &span, cold, q);
        } else {
            WITH_ROWS(rows, attend_span, false, a, &span, cold, q);
        }
    }
}

static void begin_query(const Attention *a, const Segment *s, int64_t index, int64_t head,
                        Query *q) {
    q->head = head, q->position = s->position + index, q->step = a->scale * LOG2_E;
    q->top = splat(-__FLT_MAX__), q->weight = splat(0);
    for (int64_t i = 0; i < padded(a->head_size, GROUP) / LANES; i++) q->result[i] = splat(0);
    read_head(a, s, index, head, q->words);
    if (!a->gains) return;
    Ints magnitudes = {};
    int64_t vectors = parts(a->head_size, LANES);
    for (int64_t i = 0; i < vectors; i++) magnitudes = widest(magnitudes, q->words[i]);
    float step = step_for(magnitudes, INT16_MAX), inverse = 1 / step;
    for (int64_t i = 0; i < vectors; i++)
        STORE((Shorts *)q->words + i, nearest_shorts(q->words[i] * inverse));
    q->step *= step;
}

static void end_query(const Attention *a, const Segment *s, Query *q) {
    int64_t size = a->head_size, token = s->token + q->position - s->position;
    if (a->steps) scale_and_rotate(q->result, a->steps + q->head * size, size);
    float *y = a->y + (token * a->heads + q->head) * size, inverse = 1 / sum(q->weight);
    for (int64_t at = 0; at < size; at += LANES)
        store_at(y, at, size, q->result[at / LANES] * inverse);
}

static void attend(const Attention *a, const Segment *s, int64_t kv_head) {
    int64_t group = a->heads / a->kv_heads, queries = s->count * group;
    prefetch_heads(a, s, kv_head * group, group);
    for (int64_t first = 0; first < queries; first += TILE_ROWS) {
        Query q[TILE_ROWS];
        int64_t rows = least(TILE_ROWS, queries - first);
        for (int64_t i = first; i < first + rows; i++)
            begin_query(a, s, i / group, kv_head * group + i % group, q + i - first);
        attend_tile(a, s, kv_head, rows, first == 0, q);
        for (int64_t r = 0; r < rows; r++) end_query(a, s, q + r);
    }
}
