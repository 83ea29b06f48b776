// Stored matrices into strips, and a token's row back out of them.
#pragma once

#include "layout.h"
#include "maths.h"

// What 8-bit codes and zero points are xored with, to become a signed value plus WEIGHT_BIAS.
INLINE uint8_t flip(int64_t encoding) {
    return encoding == INT8 ? WEIGHT_BIAS : encoding == BLOCKS8 ? 128 ^ WEIGHT_BIAS : 0;
}

// From [inputs, outputs].
static void pack_int8_block(const StoredMatrix *from, int64_t input, int64_t output, uint8_t *to) {
    for (int64_t at = input; at < input + GROUP; at += 4)
        for (int64_t first = output; first < output + STRIP; first += LANES, to += sizeof(Words)) {
            Words words = {};
            UNROLLED_FOR (int i = 0; i < 4; i++) {
                UnsignedBytes codes = {};
                int64_t count = at + i < from->inputs ? from->outputs - first : 0;
                int64_t start = (at + i) * from->outputs + first;
                if (count >= LANES)
                    codes = LOAD(UnsignedBytes, from->codes + start);
                else
                    for (int lane = 0; lane < count; lane++)
                        codes[lane] = from->codes[start + lane];
                words |= CONVERT(codes ^ flip(INT8), Words) << 8 * i;
            }
            STORE(to, words);
        }
}

// From [outputs, inputs]. A stored block may span two packed ones.
static void pack_block(const StoredMatrix *from, const Matrix *m, int64_t input, int64_t output,
                       uint8_t *to) {
    int64_t per_word = word_inputs(m->encoding), row_words = m->inputs / per_word;
    int64_t words = least(m->block, m->inputs - input) / per_word;
    int64_t blocks = m->inputs / from->block, block = input / from->block;
    uint8_t *scales = to + word_bytes(m), flipped = flip(m->encoding);
    for (int64_t i = 0; i < least(STRIP, m->outputs - output); i++) {
        int64_t row = output + i;
        const uint8_t *source = from->codes + 4 * (row * row_words + input / per_word);
        for (int64_t word = 0; word < words; word++)
            STORE(to + 4 * (word * STRIP + i),
                  LOAD(uint32_t, source + 4 * word) ^ flipped * 0x01010101u);
        if (!has_zeros(m->encoding)) continue;
        scales[i] = from->scales[row * blocks + block];
        scales[STRIP + i] =
            m->encoding == BLOCKS8
                ? from->zeros[row * blocks + block] ^ flipped
                : from->zeros[row * parts(blocks, 2) + block / 2] >> block % 2 * 4 & 15;
    }
}

// `packed` is where the header goes, and the expert's strips hold zeros.
static void pack(const StoredMatrix *from, const Matrix *m, int64_t expert, uint8_t *packed) {
    int64_t strips = strip_count(m), blocks = block_count(m);
    packed += expert * strips * strip_bytes(m);
    for (int64_t i = 0; i < strips * blocks; i++) {
        // In the order of the file.
        int64_t strip = m->encoding == INT8 ? i % strips : i / blocks;
        int64_t block = m->encoding == INT8 ? i / strips : i % blocks;
        uint8_t *to = packed + strip_start(m, strip) + block * block_bytes(m);
        if (m->encoding == INT8)
            pack_int8_block(from, block * m->block, strip * STRIP, to);
        else
            pack_block(from, m, block * m->block, strip * STRIP, to);
    }
    for (int64_t output = 0; output < m->outputs; output++) {
        float *units = (float *)(packed + strip_start(m, output / STRIP + 1)) - 2 * STRIP;
        units[output % STRIP] = from->units ? from->units[output] : 1;
        units[STRIP + output % STRIP] = from->bias ? from->bias[output] : 0;
    }
}

// Of any encoding but BLOCKS4.
static void look_up(const Matrix *m, int64_t output, float scale, float *y) {
    const uint8_t *block = (const uint8_t *)m + strip_start(m, output / STRIP);
    int64_t column = output % STRIP;
    for (int64_t input = 0; input < m->inputs; input += m->block, block += block_bytes(m)) {
        const uint8_t *facts = block + word_bytes(m) + column;
        int zero = has_zeros(m->encoding) ? (int8_t)(facts[STRIP] ^ WEIGHT_BIAS) : 0;
        int step = has_zeros(m->encoding) ? facts[0] : 1;
        for (int64_t i = 0; i < least(m->block, m->inputs - input); i++)
            y[input + i] =
                m->encoding == FLOAT32
                    ? LOAD(float, block + 4 * (i * STRIP + column))
                    : (float)(((int8_t)(block[4 * (i / 4 * STRIP + column) + i % 4] ^ WEIGHT_BIAS) -
                               zero) *
                              step);
    }
    float unit = LOAD(float, block + 4 * column);
    for (int64_t at = 0; at < m->inputs; at += GROUP) {
        Floats x[GROUP_VECTORS];
        EACH_OF_GROUP (i) x[i] = load_at(y, at + i * LANES, m->inputs) * unit;
        if (m->encoding != FLOAT32) rotate(x, m->inputs);
        EACH_OF_GROUP (i) store_at(y, at + i * LANES, m->inputs, x[i] * scale);
    }
}
