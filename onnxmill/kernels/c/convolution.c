// Convolution: causal, and by channel. A row's last inputs stay in its slot of `states`.
#include <stdlib.h>

#include "chunks.h"

enum { X, STATES, CHUNKS, SLOTS, KERNEL, BIAS };
enum { OFFSET, GATED, ACTIVATION };

enum { ITEM_CHANNELS = 512 };

typedef struct {
    const Target *target;
    Convolution convolution;
    Stretch *stretches;
    int64_t items_per_chunk;
} Job;

static void convolve_channels(const void *data, int64_t item) {
    const Job *job = data;
    int64_t first = item % job->items_per_chunk * ITEM_CHANNELS;
    job->target->convolve(&job->convolution, job->stretches[item / job->items_per_chunk], first,
                          least(first + ITEM_CHANNELS, job->convolution.channels));
}

static Error run(Call *call, const Target *target) {
    const Tensor *in = call->inputs;
    const Attribute *attributes = call->attributes;
    int64_t tokens = in[X].rows, taps = in[KERNEL].rows, channels = in[KERNEL].width;
    bool gated = attributes[GATED].whole;
    REQUIRE(in[KERNEL].data && in[X].width == (gated ? 3 : 1) * channels,
            "x does not fit the kernel");
    REQUIRE(absent_or(in[BIAS], 1, channels), "the bias is not one for each channel");
    REQUIRE(within(attributes[ACTIVATION].whole, 0, ACTIVATIONS - 1), "the activation is unknown");
    StateSlots slots = {in[STATES], in[CHUNKS], in[SLOTS], attributes[OFFSET].whole,
                        (taps - 1) * channels};
    TRY_TO(check_slots(&slots, tokens));

    Convolution convolution = {
        .channels = channels,
        .taps = taps,
        .gated = gated,
        .x = in[X].data,
        .kernel = in[KERNEL].data,
        .bias = in[BIAS].data,
        .activation = (Activation)attributes[ACTIVATION].whole,
        .y = call->output(call, tokens, channels),
    };
    if (!tokens) return NULL;
    Job job = {target, convolution, NULL, parts(channels, ITEM_CHANNELS)};
    REQUIRE(convolution.y && (job.stretches = make_stretches(&slots)), NO_MEMORY);
    spread(call, in[CHUNKS].rows * job.items_per_chunk, tokens * channels / 2, convolve_channels,
           &job);
    free(job.stretches);
    return NULL;
}

const Operator CONVOLUTION = {
    "Convolution",
    .inputs =
        {
            [X] = {"x", FLOAT},
            [STATES] = {"states", FLOAT},
            [CHUNKS] = {"chunks", INT32},
            [SLOTS] = {"slots", INT32},
            [KERNEL] = {"kernel", FLOAT},
            [BIAS] = {"bias", FLOAT, .optional = true},
        },
    .attributes =
        {
            [OFFSET] = {"offset", INT64},
            [GATED] = {"gated", INT64},
            [ACTIVATION] = {"activation", INT64},
        },
    .run = run,
};
