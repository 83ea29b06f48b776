// How both sides of a product lie in memory, so that its inner loop reads each in one stream.
//
// A matrix is cut into strips of STRIP outputs. A word is as many of one output's weights as fit in
// 4 bytes. For each block of inputs, a strip has
//     words[words in a block][STRIP], and if the blocks have them, scales[STRIP] and zeros[STRIP];
// and after its last block, float units[STRIP] and bias[STRIP].
//
// The rows are cut into tiles of TILE_ROWS. For each block, a tile has
//     values[block / 16][TILE_ROWS][16], and if they are rounded, BlockFacts[TILE_ROWS].
#pragma once

#include "../target.h"
#include "dots.h"

enum { STRIP = STRIP_VECTORS * LANES };

typedef struct {
    float step;
    // Minus the codes' sum, times WEIGHT_BIAS if the matrix has no zero points.
    int32_t correction;
} BlockFacts;

INLINE bool has_zeros(int64_t encoding) { return encoding == BLOCKS4 || encoding == BLOCKS8; }
INLINE int64_t word_inputs(int64_t encoding) {
    return encoding == FLOAT32 ? 1 : encoding == BLOCKS4 ? 8 : 4;
}
INLINE int64_t block_count(const Matrix *m) { return parts(m->inputs, m->block); }
INLINE int64_t word_bytes(const Matrix *m) {
    return m->block / word_inputs(m->encoding) * 4 * STRIP;
}
INLINE int64_t block_bytes(const Matrix *m) {
    return word_bytes(m) + (has_zeros(m->encoding) ? 2 * STRIP : 0);
}
INLINE int64_t strip_bytes(const Matrix *m) {
    return block_count(m) * block_bytes(m) + 2 * 4 * STRIP;
}
INLINE int64_t strip_start(const Matrix *m, int64_t strip) {
    return (int64_t)sizeof *m + strip * strip_bytes(m);
}
INLINE int64_t strip_count(const Matrix *m) { return parts(m->outputs, STRIP); } // of one expert
static int64_t packed_bytes(const Matrix *m) { return strip_start(m, m->count * strip_count(m)); }

INLINE int64_t tile_block_bytes(const Matrix *m) {
    return TILE_ROWS *
           (m->encoding == FLOAT32 ? 4 * m->block : m->block + (int64_t)sizeof(BlockFacts));
}
// Whole cache lines, so that two threads never write to one.
static int64_t tile_bytes(const Matrix *m) {
    return padded(block_count(m) * tile_block_bytes(m), 64);
}
