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

enum { SPAN_PAGES = 16 };

typedef struct {
    int64_t head, position;
    Head words; // what multiplies the keys
    float step; // from that product to a score

    // The softmax so far, in powers of 2: both sums are relative to `top`.
    Floats top, weight;
    Head result;

    // In the current span.
    uint32_t visible[SPAN_PAGES]; // of its partial pages
    Floats scores[SPAN_PAGES];    // and then the words that multiply the values

    Floats kept, added; // how the span joins `result`
} Query;

// The pages of a span that some query of the tile sees.
typedef struct {
    int64_t count;
    uint32_t partial; // a bit for each that not all queries see whole
    const uint8_t *keys[SPAN_PAGES];
    // Pages to fetch from memory meanwhile, if `fetching`.
    bool fetching;
    uintptr_t ahead[SPAN_PAGES];
} Span;

// Bits `from` up to `to` of a page.
INLINE uint32_t slots(int64_t from, int64_t to) {
    return ((1u << most(least(to, PAGE_TOKENS), 0)) - 1) &
           ~((1u << most(least(from, PAGE_TOKENS), 0)) - 1);
}

INLINE uint32_t visible_slots(const Attention *a, const Query *q, int64_t page) {
    int64_t start = page * PAGE_TOKENS, end = q->position + 1 - start,
            size = a->sparsity.block_size;

    uint32_t seen = slots(a->window ? end - a->window : 0, end);
    for (int64_t block = size ? start / size : 0; size && block * size < start + PAGE_TOKENS;
         block++)
        if (q->position / size - block >= a->sparsity.local_blocks &&
            (block + q->head * a->sparsity.head_step + 1) % a->sparsity.stride)
            seen &= ~slots(block * size - start, (block + 1) * size - start);
    return seen;
}

// Rounds x to int16, in place. Returns their step.
INLINE float narrow(Floats *x, int64_t vectors) {
    float step = step_to_fill(INT16_MAX, x, vectors), inverse = 1 / step;
    for (int64_t i = 0; i < vectors; i++) STORE((Shorts *)x + i, nearest_shorts(x[i] * inverse));
    return step;
}

// The sums are floats over a float cache.
typedef Ints Cells[TILE_ROWS][ATTENTION_VECTORS];

INLINE Ints load_cached(bool int8, const uint8_t *words) {
    return int8 ? load_pairs(words) : LOAD(Ints, words);
}

INLINE Ints add_word(bool int8, Ints sums, Ints cached, const Floats *words, int64_t word) {
    const float *own = (const float *)words + word;
    return int8 ? dot_pairs(sums, cached, own)
                : (Ints)fused((Floats)cached, (Floats)splat_word(own), (Floats)sums);
}

INLINE Floats finished(bool int8, Ints sums) { return int8 ? floats(sums) : (Floats)sums; }
INLINE int64_t vector_bytes(bool int8) { return (int8 ? 2 : 4) * LANES; }

INLINE void score(int rows, bool int8, const Attention *a, const Span *span, Query *q) {
    int64_t words = key_bytes(a) / vector_bytes(int8);
    for (int64_t page = 0; page < span->count; page += ATTENTION_VECTORS) {
        Cells sums = {};
        ROLLED_FOR (int64_t word = 0; word < words; word++) {
            int64_t at = word * vector_bytes(int8);
            Ints keys[ATTENTION_VECTORS];
            UNROLLED_FOR (int v = 0; v < ATTENTION_VECTORS; v++) {
                keys[v] = load_cached(int8, span->keys[page + v] + at);
                if (span->fetching && at % 64 == 0) prefetch(span->ahead[page + v] + (uintptr_t)at);
            }
            EACH_CELL (r, v, ATTENTION_VECTORS)
                sums[r][v] = add_word(int8, sums[r][v], keys[v], q[r].words, word);
        }
        UNROLLED_FOR (int v = 0; v < ATTENTION_VECTORS; v++) {
            Floats steps = int8 ? LOAD(Floats, span->keys[page + v] + key_steps_at(a)) : splat(1);
            EACH_ROW (r) q[r].scores[page + v] = finished(int8, sums[r][v]) * (steps * q[r].step);
            if (!int8 || !span->fetching) continue;
            prefetch(span->ahead[page + v] + (uintptr_t)key_steps_at(a));
            prefetch(span->ahead[page + v] + (uintptr_t)value_steps_at(a));
        }
    }
}

INLINE void weigh(bool int8, const Attention *a, const Span *span, Query *q) {
    const int64_t pages = span->count;
    const Floats hidden = splat(-__builtin_inff());
    Floats top = splat(-__FLT_MAX__), weight = {}; // Finite, in case all keys are hidden.
    float cap = a->softcap * LOG2_E;
    for (int64_t page = 0; page < pages; page++) {
        if (cap > 0) q->scores[page] = soft_cap(q->scores[page], cap);
        if (span->partial >> page & 1)
            q->scores[page] =
                choose(((int32_t)q->visible[page] & 1 << LANE) != 0, q->scores[page], hidden);
        top = at_least(top, q->scores[page]);
    }
    top = highest(top);
    for (int64_t page = 0; page < pages; page++) {
        weight += q->scores[page] = two_to(q->scores[page] - top);
        if (int8) q->scores[page] *= LOAD(Floats, span->keys[page] + value_steps_at(a));
    }
    Floats new_top = at_least(q->top, top);
    q->kept = two_to(q->top - new_top), q->added = two_to(top - new_top), q->top = new_top;
    q->weight = fused(weight, q->added, q->weight * q->kept);
    if (int8) q->added *= narrow(q->scores, pages);
}

// For `vectors` times 16 dimensions, from vector `first` on.
INLINE void add_values(int rows, bool int8, int vectors, int64_t first, const Attention *a,
                       const Span *span, Query *q) {
    int64_t bytes = key_bytes(a), words = int8 ? PAGE_TOKENS / 2 : PAGE_TOKENS;
    Cells sums = {};
    for (int64_t page = 0; page < span->count; page++) {
        int64_t at = bytes + first * vector_bytes(int8);
        ROLLED_FOR (int64_t word = page * words; word < (page + 1) * words;
                    word++, at += bytes / words) {
            Ints values[ATTENTION_VECTORS];
            UNROLLED_FOR (int v = 0; v < ATTENTION_VECTORS; v++) {
                int64_t own = at + v * vector_bytes(int8);
                if (v < vectors) values[v] = load_cached(int8, span->keys[page] + own);
                if (v < vectors && span->fetching && v * vector_bytes(int8) % 64 == 0)
                    prefetch(span->ahead[page] + (uintptr_t)own);
            }
            EACH_CELL (r, v, vectors)
                sums[r][v] = add_word(int8, sums[r][v], values[v], q[r].scores, word);
        }
    }
    EACH_CELL (r, v, vectors) {
        Floats *result = q[r].result + first + v;
        *result = fused(finished(int8, sums[r][v]), q[r].added, *result * q[r].kept);
    }
}

INLINE void attend_span(int rows, bool int8, const Attention *a, const Span *span, Query *q) {
    score(rows, int8, a, span, q);
    ROLLED_FOR (int r = 0; r < rows; r++) weigh(int8, a, span, q + r);
    int64_t first = 0, vectors = parts(a->head_size, LANES);
    for (; first + ATTENTION_VECTORS <= vectors; first += ATTENTION_VECTORS)
        add_values(rows, int8, ATTENTION_VECTORS, first, a, span, q);
    for (; first < vectors; first++) add_values(rows, int8, 1, first, a, span, q);
}

INLINE int64_t first_page(const Attention *a, const Segment *s) {
    return a->window ? most(s->position + 1 - a->window, 0) / PAGE_TOKENS : 0;
}
INLINE int64_t last_page(const Segment *s) { return s->position / PAGE_TOKENS; }
INLINE int64_t span_end(const Segment *s, int64_t page) {
    return least(padded(page + 1, SPAN_PAGES), last_page(s) + 1);
}

INLINE void gather_span(const Attention *a, const Segment *s, int64_t first, int64_t rows, Query *q,
                        Span *span) {
    int64_t whole_from = a->window ? first_page(a, s) + 2 : 0,
            whole_to = a->sparsity.block_size ? 0 : last_page(s);
    span->count = span->partial = 0;
    for (int64_t page = first; page < span_end(s, first); page++) {
        if (page < whole_from || page >= whole_to) {
            uint32_t seen = 0;
            for (int64_t r = 0; r < rows; r++)
                seen |= q[r].visible[span->count] = visible_slots(a, q + r, page);
            if (!seen) continue;
            span->partial |= 1u << span->count;
        }
        span->keys[span->count++] = page_keys(a, s, page);
    }
    // Scores are taken for several pages at once, and the spare ones ignored.
    for (int64_t i = span->count; i % ATTENTION_VECTORS; i++) span->keys[i] = span->keys[0];
}

// Plans to fetch the span that begins at this page. What the current one has no time for goes now.
INLINE void look_ahead(const Attention *a, const Segment *s, int64_t first, Span *span) {
    int64_t count = span_end(s, first) - first;
    for (int64_t i = 0; i < SPAN_PAGES; i++)
        span->ahead[i] = (uintptr_t)page_keys(a, s, first + least(i, count - 1));
    for (int64_t i = span->count; i < count; i++)
        for (uintptr_t at = 0; at < (uintptr_t)head_bytes(a); at += 64)
            prefetch(span->ahead[i] + at);
}

// A segment's first tile fetches its own later spans, and its last tile the next segment's first.
static void attend_tile(const Attention *a, const Segment *s, int64_t rows, bool is_first,
                        bool is_last, Query *q) {
    for (int64_t page = first_page(a, s); page <= last_page(s); page = span_end(s, page)) {
        Span span;
        gather_span(a, s, page, rows, q, &span);
        bool goes_on = span_end(s, page) <= last_page(s);
        span.fetching = !a->sparsity.block_size && (goes_on ? is_first : is_last);
        if (span.fetching)
            look_ahead(a, goes_on ? s : s + 1, goes_on ? span_end(s, page) : first_page(a, s + 1),
                       &span);
        if (a->gains) {
            WITH_ROWS(rows, attend_span, true, a, &span, q);
        } else {
            WITH_ROWS(rows, attend_span, false, a, &span, q);
        }
    }
}

static void begin_query(const Attention *a, const Segment *s, int64_t index, int64_t head,
                        Query *q) {
    q->head = head, q->position = s->position + index, q->step = a->scale * LOG2_E;
    if (a->growth) q->step *= a->growth[q->position / a->period];
    // A sink is a first key, with no value.
    q->top = splat(a->sinks ? a->sinks[head] * LOG2_E : -__FLT_MAX__);
    q->weight = (Floats){a->sinks ? 1 : 0};
    for (int64_t i = 0; i < padded(a->head_size, GROUP) / LANES; i++) q->result[i] = splat(0);
    read_head(a, s, index, head, q->words);
    if (a->gains) q->step *= narrow(q->words, parts(a->head_size, LANES));
}

static void end_query(const Attention *a, const Segment *s, Query *q) {
    int64_t size = a->head_size, token = s->token + q->position - s->position;
    if (a->steps) scale_and_rotate(q->result, a->steps + q->head * size, size);
    float *y = a->y + (token * a->heads + q->head) * size, inverse = 1 / sum(q->weight);
    for (int64_t at = 0; at < size; at += LANES)
        store_at(y, at, size, q->result[at / LANES] * inverse);
}

static void attend(const Attention *a, const Segment *s) {
    int64_t group = a->heads / a->kv_heads, queries = s->count * group;
    prefetch_heads(a, s + 1, s[1].kv_head * group, group);
    for (int64_t first = 0; first < queries; first += TILE_ROWS) {
        Query q[TILE_ROWS];
        int64_t rows = least(TILE_ROWS, queries - first);
        for (int64_t i = first; i < first + rows; i++)
            begin_query(a, s, i / group, s->kv_head * group + i % group, &q[i - first]);
        attend_tile(a, s, rows, first == 0, first + rows == queries, q);
        for (int64_t r = 0; r < rows; r++) end_query(a, s, q + r);
    }
}
