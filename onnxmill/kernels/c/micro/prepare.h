// One pass from a row of activations to its place in a tile: norm, balance, rotation and rounding.
#pragma once

#include "layout.h"
#include "maths.h"

INLINE void round_block(const Floats *x, int vectors, int64_t encoding, int64_t row, uint8_t *to) {
    Ints magnitudes = {}, sums = {};
    for (int i = 0; i < vectors; i++) magnitudes = widest(magnitudes, x[i]);
    float step = step_for(magnitudes, 127), inverse = 1 / step;
    for (int i = 0; i < vectors; i++, to += TILE_ROWS * LANES) {
        Bytes codes = nearest_bytes(x[i] * inverse);
        sums += CONVERT(codes, Ints);
        // A word's low nibbles are its even inputs.
        if (encoding == BLOCKS4)
            codes = SHUFFLE(codes, codes, 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
        STORE(to + row * LANES, codes);
    }
    int32_t correction = -__builtin_reduce_add(sums) * (has_zeros(encoding) ? 1 : WEIGHT_BIAS);
    ((BlockFacts *)(void *)to)[row] = (BlockFacts){step, correction};
}

static void prepare(const Factor *factor, int64_t row) {
    const Matrix m = *factor->matrix;
    const Norm norm = factor->norm;
    const float *x = factor->x + row * m.inputs, *balance = factor->balance;
    Moments measured = moments(&norm, x, m.inputs);
    uint8_t *to = factor->tiles + row / TILE_ROWS * tile_bytes(&m);
    int64_t stride = tile_block_bytes(&m);
    row %= TILE_ROWS;
    for (int64_t at = 0; at < m.inputs; at += GROUP) {
        Floats group[GROUP_VECTORS];
        EACH_OF_GROUP (i) {
            group[i] = normalized(&norm, measured, x, at + i * LANES, m.inputs);
            prefetch((uintptr_t)x + 4 * (uintptr_t)(m.inputs + at + i * LANES)); // the next row
            if (balance) group[i] *= load_at(balance, at + i * LANES, m.inputs);
        }
        if (m.encoding == FLOAT32) {
            EACH_OF_GROUP (i) STORE(to + (i * TILE_ROWS + row) * 4 * LANES, group[i]);
            to += stride;
            continue;
        }
        rotate(group, m.inputs);
        UNROLLED_FOR (int vectors = 1; vectors <= GROUP_VECTORS; vectors *= 2)
            if (m.block == vectors * LANES)
                UNROLLED_FOR (int i = 0; i < GROUP_VECTORS; i += vectors, to += stride)
                    round_block(group + i, vectors, m.encoding, row, to);
    }
}
