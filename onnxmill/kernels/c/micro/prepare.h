// One pass from a row of activations to its place in a tile: norm, balance, rotation and rounding.
#pragma once

#include "layout.h"
#include "maths.h"

// A lane for each block, since one block at a time would wait for its maximum and its division.
enum { BLOCKS_AT_ONCE = LANES };

// Lane i gets the largest, or else the sum, of x[i]'s lanes. It overwrites x.
INLINE Ints reduce_each(bool largest, Ints x[LANES]) {
    UNROLLED_FOR (int level = 1; level <= 4; level++)
        UNROLLED_FOR (int i = 0; i < LANES / 2; i++) {
            if (i >= LANES >> level) continue;
            Ints a = x[2 * i], b = x[2 * i + 1];
            Ints even = SHUFFLE(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
            Ints odd = SHUFFLE(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
            x[i] = largest ? __builtin_elementwise_max(even, odd) : even + odd;
        }
    return x[0];
}

// Each block has `vectors` of x. `to` is where the first lies in the tile.
INLINE void round_blocks(int vectors, const Matrix *m, const Floats *x, int64_t blocks, int64_t row,
                         uint8_t *to) {
    Ints lanes[BLOCKS_AT_ONCE];
    for (int64_t b = 0; b < BLOCKS_AT_ONCE; b++) {
        Ints magnitudes = (Ints)splat(LEAST_MAGNITUDE);
        for (int i = 0; b < blocks && i < vectors; i++)
            magnitudes = widest(magnitudes, x[b * vectors + i]);
        lanes[b] = magnitudes;
    }
    float steps[BLOCKS_AT_ONCE], inverses[BLOCKS_AT_ONCE];
    STORE(steps, (Floats)reduce_each(true, lanes) * (1.0f / INT8_MAX));
    STORE(inverses, 1 / LOAD(Floats, steps));

    for (int64_t b = 0; b < BLOCKS_AT_ONCE; b++) {
        Ints sums = {};
        for (int i = 0; b < blocks && i < vectors; i++) {
            Bytes codes = nearest_bytes(x[b * vectors + i] * inverses[b]);
            sums += CONVERT(codes, Ints);
            // A word's low nibbles are its even inputs.
            if (m->encoding == BLOCKS4)
                codes = SHUFFLE(codes, codes, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
            STORE(to + b * tile_block_bytes(m) + (i * TILE_ROWS + row) * LANES, codes);
        }
        lanes[b] = sums;
    }
    int32_t corrections[BLOCKS_AT_ONCE];
    STORE(corrections, reduce_each(false, lanes) * (has_zeros(m->encoding) ? -1 : -WEIGHT_BIAS));
    for (int64_t b = 0; b < blocks; b++) {
        BlockFacts *facts = (void *)(to + b * tile_block_bytes(m) + vectors * TILE_ROWS * LANES);
        facts[row] = (BlockFacts){steps[b], corrections[b]};
    }
}

static void prepare(const Factor *factor, int64_t row) {
    const Matrix m = *factor->matrix;
    const Norm norm = factor->norm;
    const float *x = factor->x + row * m.inputs, *balance = factor->balance;
    const Moments measured = moments(&norm, x, m.inputs);
    uint8_t *to = factor->tiles + row / TILE_ROWS * tile_bytes(&m);
    for (int64_t start = 0; start < m.inputs; start += BLOCKS_AT_ONCE * m.block) {
        Floats values[BLOCKS_AT_ONCE * GROUP_VECTORS];
        int64_t count = least(BLOCKS_AT_ONCE * m.block, m.inputs - start),
                blocks = parts(count, m.block);
        for (int64_t done = 0; done < count; done += GROUP) {
            Floats group[GROUP_VECTORS];
            EACH_OF_GROUP (i) {
                int64_t at = start + done + i * LANES;
                prefetch((uintptr_t)x + 4 * (uintptr_t)(m.inputs + at)); // the next row
                group[i] = normalized(&norm, measured, x, at, m.inputs);
                if (balance) group[i] *= load_at(balance, at, m.inputs);
            }
            if (m.encoding != FLOAT32) rotate(group, m.inputs);
            EACH_OF_GROUP (i) values[done / LANES + i] = group[i];
        }
        if (m.encoding == FLOAT32) {
            for (int64_t i = 0; i < blocks * GROUP_VECTORS; i++)
                STORE(to + (i * TILE_ROWS + row % TILE_ROWS) * 4 * LANES, values[i]);
        } else {
            UNROLLED_FOR (int vectors = 1; vectors <= GROUP_VECTORS; vectors *= 2)
                if (m.block == vectors * LANES)
                    round_blocks(vectors, &m, values, blocks, row % TILE_ROWS, to);
        }
        to += blocks * tile_block_bytes(&m);
    }
}

// A prepared row into other tiles, for the same matrix.
static void copy_row(const Factor *from, int64_t from_row, const Factor *to, int64_t to_row) {
    const Matrix m = *from->matrix;
    const uint8_t *source = from->tiles + from_row / TILE_ROWS * tile_bytes(&m);
    uint8_t *target = to->tiles + to_row / TILE_ROWS * tile_bytes(&m);
    from_row %= TILE_ROWS, to_row %= TILE_ROWS;
#define COPY(Piece) \
    ({ \
        memcpy(target + (size_t)to_row * sizeof(Piece), source + (size_t)from_row * sizeof(Piece), \
               sizeof(Piece)); \
        source += TILE_ROWS * sizeof(Piece), target += TILE_ROWS * sizeof(Piece); \
    })
    for (int64_t left = m.inputs; left > 0; left -= m.block) {
        for (int64_t at = 0; at < m.block; at += LANES)
            m.encoding == FLOAT32 ? COPY(Floats) : COPY(Bytes);
        if (m.encoding != FLOAT32) COPY(BlockFacts);
    }
#undef COPY
}
