// Checks the chunks of a call, and finds their states.
#include "chunks.h"

#include <stdlib.h>

Error check_chunks(Tensor chunks, int64_t tokens) {
    REQUIRE(chunks.width == sizeof(Chunk) / sizeof(int32_t), "a chunk is not four numbers");
    for (int64_t i = 0; i < chunks.rows; i++) {
        Chunk chunk = ((const Chunk *)chunks.data)[i];
        REQUIRE(chunk.tokens > 0 && chunk.past >= 0, "a chunk's length is out of range");
        tokens -= chunk.tokens;
    }
    REQUIRE(!tokens, "the chunks do not add up to the tokens");
    return NULL;
}

Error check_slots(const StateSlots *s, int64_t tokens) {
    TRY_TO(check_chunks(s->chunks, tokens));
    REQUIRE(s->states.data && within(s->offset, 0, s->states.width - s->floats),
            "the state does not fit in a slot");
    REQUIRE(has_shape(s->slots, 1, s->chunks.rows), "the slots are not one for each chunk");
    const int32_t *slots = s->slots.data;
    for (int64_t i = 0; i < s->chunks.rows; i++) {
        REQUIRE(within(slots[i], 0, s->states.rows - 1), "a slot is not in the states");
        for (int64_t other = 0; other < i; other++)
            REQUIRE(slots[other] != slots[i], "two chunks have one slot");
    }
    return NULL;
}

Stretch *make_stretches(const StateSlots *s) {
    const Chunk *chunks = s->chunks.data;
    const int32_t *slots = s->slots.data;
    Stretch *stretches = malloc((size_t)s->chunks.rows * sizeof *stretches);
    for (int64_t i = 0, token = 0; stretches && i < s->chunks.rows; token += chunks[i++].tokens) {
        float *state = (float *)s->states.data + slots[i] * s->states.width + s->offset;
        stretches[i] = (Stretch){token, chunks[i].tokens, !chunks[i].past, state};
    }
    return stretches;
}
