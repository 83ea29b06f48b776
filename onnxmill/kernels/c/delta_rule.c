// DeltaRule: linear attention, and the norm of each head's result. A row's matrices stay in its
// slot of `states`.
#include <stdlib.h>

#include "chunks.h"

enum { QKV, STATES, CHUNKS, SLOTS, STRENGTH, DECAY, DECAY_LOG, GAIN };
enum { OFFSET, KEY_HEADS, KEY_SIZE, EPSILON };

typedef struct {
    const Target *target;
    DeltaRule rule;
    Stretch *stretches;
    int64_t chunks;
} Job;

// Head by head, so that a long chunk among short ones is shared out evenly.
static void apply_to_head(const void *data, int64_t item) {
    const Job *job = data;
    job->target->apply_delta_rule(&job->rule, job->stretches[item % job->chunks],
                                  item / job->chunks);
}

static Error describe(const Call *call, DeltaRule *d) {
    const Tensor *in = call->inputs;
    *d = (DeltaRule){
        .key_heads = call->attributes[KEY_HEADS].whole,
        .value_heads = in[DECAY_LOG].width,
        .key_size = call->attributes[KEY_SIZE].whole,
        .value_size = in[GAIN].width,
        .qkv = in[QKV].data,
        .strength = in[STRENGTH].data,
        .decay = in[DECAY].data,
        .decay_log = in[DECAY_LOG].data,
        .norm = {in[GAIN].data, NULL, call->attributes[EPSILON].real},
    };
    REQUIRE(d->decay_log && within(d->key_heads, 1, d->value_heads) &&
                d->value_heads % d->key_heads == 0,
            "the key heads do not divide the value heads");
    REQUIRE(d->norm.gain && d->value_size <= LARGEST_HEAD && within(d->key_size, 1, LARGEST_HEAD) &&
                in[QKV].width == 2 * d->key_heads * d->key_size + d->value_heads * d->value_size,
            "qkv is not made of whole heads of at most 512");
    for (int i = STRENGTH; i <= DECAY; i++)
        REQUIRE(has_shape(in[i], in[QKV].rows, d->value_heads),
                "a strength or a decay is not one for each head");
    return NULL;
}

static Error run(Call *call, const Target *target) {
    const Tensor *in = call->inputs;
    Job job = {.target = target, .chunks = in[CHUNKS].rows};
    DeltaRule *d = &job.rule;
    TRY_TO(describe(call, d));
    int64_t tokens = in[QKV].rows;
    StateSlots slots = {in[STATES], in[CHUNKS], in[SLOTS], call->attributes[OFFSET].whole,
                        d->value_heads * head_state_floats(d)};
    TRY_TO(check_slots(&slots, tokens));

    d->y = call->output(call, tokens, d->value_heads * d->value_size);
    if (!tokens) return NULL;
    REQUIRE(d->y && (job.stretches = make_stretches(&slots)), NO_MEMORY);
    spread(call, job.chunks * d->value_heads, tokens * slots.floats / 16, apply_to_head, &job);
    free(job.stretches);
    return NULL;
}

const Operator DELTA_RULE = {
    "DeltaRule",
    .inputs =
        {
            [QKV] = {"qkv", FLOAT},
            [STATES] = {"states", FLOAT},
            [CHUNKS] = {"chunks", INT32},
            [SLOTS] = {"slots", INT32},
            [STRENGTH] = {"strength", FLOAT},
            [DECAY] = {"decay", FLOAT},
            [DECAY_LOG] = {"decay_log", FLOAT},
            [GAIN] = {"gain", FLOAT},
        },
    .attributes =
        {
            [OFFSET] = {"offset", INT64},
            [KEY_HEADS] = {"key_heads", INT64},
            [KEY_SIZE] = {"key_size", INT64},
            [EPSILON] = {"epsilon", FLOAT},
        },
    .run = run,
};
