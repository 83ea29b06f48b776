// A tile of rows times a strip of a matrix. Each output adds its blocks in order, by itself, so its
// bits do not depend on the tile.
#pragma once

#include "layout.h"
#include "maths.h"

#define EACH_VECTOR(v) UNROLLED_FOR (int v = 0; v < STRIP_VECTORS; v++)

typedef Floats Totals[TILE_ROWS][STRIP_VECTORS];
typedef Ints Sums[TILE_ROWS][STRIP_VECTORS];

// The tiles of one strip take turns to fetch the next strip from memory.
typedef struct {
    const Matrix *matrix;
    const uint8_t *strip, *tile;
    uintptr_t ahead;
    int64_t lines_per_block;
} Cursor;

INLINE Ints unsigned_bytes(const uint8_t *bytes) {
    return CONVERT(LOAD(UnsignedBytes, bytes), Ints);
}

// In the low half of each lane.
INLINE Ints zero_points(const uint8_t *bytes) {
    return WEIGHT_BIAS != 0 ? unsigned_bytes(bytes) : CONVERT(LOAD(Bytes, bytes), Ints) & 0xffff;
}

// 16 inputs.
INLINE void add_piece(int rows, Encoding encoding, const uint8_t *w, const uint8_t *x, Sums sums) {
    UNROLLED_FOR (int step = 0; step < 4; step++) {
        Ints words[STRIP_VECTORS];
        EACH_VECTOR (v) {
            words[v] = LOAD(Ints, w + 4 * (4 * step / word_inputs(encoding) * STRIP + LANES * v));
            if (encoding == BLOCKS4) words[v] = words[v] >> step % 2 * 4 & 0x0f0f0f0f;
        }
        EACH_ROW (r) {
            Ints codes = splat_word(x + r * LANES + 4 * step);
            EACH_VECTOR (v) {
                sums[r][v] = encoding == BLOCKS4 ? dot_nibbles(sums[r][v], words[v], codes)
                                                 : dot_bytes(sums[r][v], words[v], codes);
            }
        }
    }
}

INLINE void add_block(int rows, Encoding encoding, int64_t block, const uint8_t *w,
                      const uint8_t *x, Totals totals) {
    const BlockFacts *facts = (const void *)(x + block * TILE_ROWS);
    const int64_t piece_bytes = LANES / word_inputs(encoding) * 4 * STRIP;
    const uint8_t *scales = w + block / LANES * piece_bytes, *zeros = scales + STRIP;
    Sums sums = {};
    if (WEIGHT_BIAS != 0 && !has_zeros(encoding))
        EACH_CELL (r, v, STRIP_VECTORS) sums[r][v] = splat_word(&facts[r].correction);
    __builtin_assume(w < scales);
    if (ONLY_AVX2 && encoding == INT8) // That saves another 2% on Zen 3.
        UNROLLED_FOR (int i = 0; i < GROUP_VECTORS; i++)
            add_piece(rows, encoding, w + i * piece_bytes, x + i * LANES * TILE_ROWS, sums);
    else
        ROLLED_FOR (; w < scales; w += piece_bytes, x += LANES * TILE_ROWS)
            add_piece(rows, encoding, w, x, sums);

    EACH_VECTOR (v) {
        Floats scale = has_zeros(encoding) ? floats(unsigned_bytes(scales + v * LANES)) : splat(1);
        EACH_ROW (r) {
            Ints whole = encoding == BLOCKS4 ? nibble_sums(sums[r][v]) : sums[r][v];
            if (has_zeros(encoding))
                whole = dot_shorts(whole, zero_points(zeros + v * LANES),
                                   splat_word(&facts[r].correction));
            totals[r][v] = fused(floats(whole), scale * facts[r].step, totals[r][v]);
        }
    }
}

// Summing a block by itself first also loses fewer bits on a long row.
INLINE void add_float_block(int rows, const uint8_t *w, const uint8_t *x, Totals totals) {
    Totals sums = {};
    ROLLED_FOR (int64_t at = 0; at < GROUP; at++, w += 4 * STRIP)
        EACH_ROW (r) {
            Floats value =
                (Floats)splat_word(x + 4 * ((at / LANES * TILE_ROWS + r) * LANES + at % LANES));
            EACH_VECTOR (v) sums[r][v] = fused(LOAD(Floats, w + 4 * LANES * v), value, sums[r][v]);
        }
    EACH_CELL (r, v, STRIP_VECTORS) totals[r][v] += sums[r][v];
}

INLINE void multiply_encoded(int rows, Encoding encoding, Cursor *cursor, Totals out) {
    const Matrix *m = cursor->matrix;
    const uint8_t *w = cursor->strip, *x = cursor->tile;
    int64_t block = m->block, w_stride = block_bytes(m), x_stride = tile_block_bytes(m);
    int64_t lines = cursor->lines_per_block;
    uintptr_t ahead = cursor->ahead;
    Totals totals = {};
    for (int64_t left = m->inputs; left > 0; left -= block, w += w_stride, x += x_stride) {
        ROLLED_FOR (int64_t line = 0; line < lines; line++, ahead += 64) prefetch(ahead);
        if (encoding == FLOAT32)
            add_float_block(rows, w, x, totals);
        else
            add_block(rows, encoding, block, w, x, totals);
    }
    EACH_CELL (r, v, STRIP_VECTORS)
        out[r][v] = fused(totals[r][v], LOAD(Floats, w + 4 * LANES * v),
                          LOAD(Floats, w + 4 * (STRIP + LANES * v)));
    cursor->ahead = ahead;
}

__attribute__((noinline)) static void multiply_tile(int64_t rows, Cursor *cursor, Totals totals) {
    UNROLLED_FOR (int encoding = 0; encoding < ENCODINGS; encoding++)
        if (encoding == cursor->matrix->encoding) {
            WITH_ROWS(rows, multiply_encoded, (Encoding)encoding, cursor, totals);
        }
    cursor->tile += tile_bytes(cursor->matrix);
}

INLINE Cursor start(const Factor *factor, int64_t strip, int64_t next_strip, Band band) {
    const Matrix *m = factor->matrix;
    return (Cursor){
        .matrix = m,
        .strip = (const uint8_t *)m + strip_start(m, strip),
        .tile = factor->tiles + band.first / TILE_ROWS * tile_bytes(m),
        .ahead = (uintptr_t)m + (uintptr_t)strip_start(m, next_strip),
        .lines_per_block = parts(block_bytes(m), 64 * parts(band.end - band.first, TILE_ROWS)),
    };
}

INLINE int64_t first_output(const Matrix *m, int64_t strip) {
    return strip % strip_count(m) * STRIP;
}

static void multiply(const Product *product, int64_t strip, int64_t next_strip, Band band) {
    const Product p = *product;
    int64_t outputs = p.first.matrix->outputs, column = first_output(p.first.matrix, strip);
    Cursor first = start(&p.first, strip, next_strip, band);
    Cursor second = p.second.matrix ? start(&p.second, strip, next_strip, band) : (Cursor){};
    for (int64_t row = band.first; row < band.end; row += TILE_ROWS) {
        int64_t rows = least(TILE_ROWS, band.end - row);
        // Their place arrives while the results are computed.
        for (int64_t r = row; r < row + rows; r++)
            EACH_VECTOR (v) {
                int64_t at = r * outputs + column + v * LANES;
                prefetch_to_write((uintptr_t)p.y + 4 * (uintptr_t)at);
                if (p.residual) prefetch((uintptr_t)p.residual + 4 * (uintptr_t)at);
            }
        Totals totals, factors;
        multiply_tile(rows, &first, totals);
        if (second.matrix) multiply_tile(rows, &second, factors);
        for (int64_t r = 0; r < rows; r++)
            EACH_VECTOR (v) {
                int64_t at = column + v * LANES, line = (row + r) * outputs;
                Floats y = activate(p.activation, p.limit, totals[r][v] * p.scale);
                if (second.matrix) y *= gate_factor(p.activation, p.limit, factors[r][v]);
                if (p.residual) y += load_at(p.residual + line, at, outputs);
                store_at(p.y + line, at, outputs, y);
            }
    }
}

static void scatter(const Scatter *given, int64_t strip, int64_t next_strip, Band band) {
    const Scatter s = *given;
    int64_t outputs = s.factor.matrix->outputs, column = first_output(s.factor.matrix, strip);
    Cursor cursor = start(&s.factor, strip, next_strip, band);
    for (int64_t row = band.first; row < band.end; row += TILE_ROWS) {
        int64_t rows = least(TILE_ROWS, band.end - row);
        for (int64_t r = row; r < row + rows; r++)
            EACH_VECTOR (v)
                prefetch_to_write((uintptr_t)(s.y + s.tokens[r] * outputs + column) +
                                  sizeof(Floats) * (size_t)v);
        Totals totals;
        multiply_tile(rows, &cursor, totals);
        for (int64_t r = 0; r < rows; r++)
            EACH_VECTOR (v) {
                float *y = s.y + s.tokens[row + r] * outputs;
                int64_t at = column + v * LANES;
                store_at(y, at, outputs,
                         totals[r][v] * s.shares[row + r] + load_at(y, at, outputs));
            }
    }
}
