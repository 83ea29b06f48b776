// Packing matrices at load, and finding them again.
#include "matrix.h"

// Sums of 4-bit products fit 16 bits for this many inputs.
enum { LARGEST_NIBBLE_BLOCK = 32 };

static bool is_valid(const Matrix *m) {
    if (!within(m->inputs, 1, LARGEST_SIZE) || !within(m->outputs, 1, LARGEST_SIZE)) return false;
    if (!within(m->count, 1, LARGEST_SIZE / m->outputs)) return false;
    if (m->encoding == FLOAT32 || m->encoding == INT8) return m->block == GROUP;
    bool known = m->block == 16 || m->block == 32 || (m->block == 64 && m->encoding == BLOCKS8);
    return within(m->encoding, 0, ENCODINGS - 1) && known && m->inputs % m->block == 0;
}

static Matrix header(int64_t target, const StoredMatrix *stored) {
    bool is_split =
        stored->encoding == BLOCKS4 && stored->block == GROUP && stored->inputs % GROUP == 0;
    int64_t block = is_split ? LARGEST_NIBBLE_BLOCK : stored->block;
    return (Matrix){target, stored->encoding, stored->inputs, stored->outputs,
                    block,  stored->count};
}

// 0 for a shape that cannot be packed. Reads none of the pointers.
EXPORT int64_t onnxmill_packed_bytes(int64_t target, const StoredMatrix *stored) {
    Matrix m = header(target, stored);
    return runnable_target(target) && is_valid(&m)
               ? padded(runnable_target(target)->packed_bytes(&m), sizeof m)
               : 0;
}

// One of the `count`, into that many zeroed bytes, aligned to 64. Threads may each pack others.
EXPORT void onnxmill_pack_one(int64_t target, const StoredMatrix *stored, int64_t expert,
                              Matrix *packed) {
    Matrix m = header(target, stored);
    if (!expert) *packed = m;
    runnable_target(target)->pack(stored, &m, expert, (uint8_t *)packed);
}

const Matrix *matrix_at(const Call *call, Tensor weights, int64_t offset) {
    int64_t size = weights.rows * weights.width;
    if (!within(offset, 0, size - (int64_t)sizeof(Matrix))) return NULL;
    const uint8_t *start = (const uint8_t *)weights.data + offset;
    if ((uintptr_t)start % _Alignof(Matrix)) return NULL;
    const Matrix *m = (const void *)start;
    bool whole = m->target == call->target && is_valid(m) &&
                 runnable_target(m->target)->packed_bytes(m) <= size - offset;
    return whole ? m : NULL;
}
