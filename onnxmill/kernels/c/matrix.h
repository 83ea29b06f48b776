// What the operators that read packed matrices share.
#pragma once

#include "operator.h"

// A band of rows stays in the second-level cache while the strips pass by.
enum { BAND_BYTES = 384 << 10 };
enum { ITEMS_PER_THREAD = 4 };

// The packed matrix at this offset, or null if there is no whole one for the call's target.
const Matrix *matrix_at(const Call *, Tensor weights, int64_t offset);

// Whether the same tiles serve both.
static inline bool round_alike(const Factor *a, const Factor *b) {
    return a->matrix->encoding == b->matrix->encoding && a->matrix->block == b->matrix->block &&
           a->balance == b->balance;
}

// In nanoseconds, for `spread`.
static inline int64_t product_cost(const Matrix *m, int64_t rows) {
    return m->inputs * m->outputs / 256 * least(rows + 10, 1000);
}
