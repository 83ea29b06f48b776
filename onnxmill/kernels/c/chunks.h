// A call's tokens are those of its chunks, laid end to end. Each chunk continues one row.
#pragma once

#include "operator.h"

// A row of `chunks`. `first_page` is where the row's own begin in `pages`.
typedef struct {
    int32_t tokens, past, first_page, rope_offset;
} Chunk;

Error check_chunks(Tensor chunks, int64_t tokens);

// A layer's part of the rows' states: `floats` from `offset` on, in each chunk's slot.
typedef struct {
    Tensor states, chunks, slots;
    int64_t offset, floats;
} StateSlots;

// Also checks the chunks.
Error check_slots(const StateSlots *, int64_t tokens);

// One for each chunk, to be freed. Null if there is no memory.
Stretch *make_stretches(const StateSlots *);
