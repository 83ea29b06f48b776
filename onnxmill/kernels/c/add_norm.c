// AddNorm: y = norm(x) + any residual, for the norms that follow a product. Linear does the others.
#include "operator.h"

enum { X, RESIDUAL, GAIN, BIAS };
enum { EPSILON };

typedef struct {
    const Target *target;
    Norm norm;
    int64_t width;
    const float *x, *residual;
    float *y;
} Job;

static void add_row(const void *data, int64_t row) {
    const Job *job = data;
    int64_t at = row * job->width;
    const float *residual = job->residual ? job->residual + at : NULL;
    job->target->add_norm(&job->norm, job->x + at, residual, job->width, job->y + at);
}

static Error run(Call *call, const Target *target) {
    const Tensor *in = call->inputs;
    int64_t rows = in[X].rows, width = in[X].width;
    REQUIRE(within(width, 1, LARGEST_SIZE) && absent_or(in[RESIDUAL], rows, width),
            "the residual is not of x's shape");
    REQUIRE(has_shape(in[GAIN], 1, width) && absent_or(in[BIAS], 1, width),
            "the norm is not as wide as x");

    Norm norm = {in[GAIN].data, in[BIAS].data, call->attributes[EPSILON].real};
    Job job = {target, norm, width, in[X].data, in[RESIDUAL].data, call->output(call, rows, width)};
    REQUIRE(job.y || !rows, NO_MEMORY);
    spread(call, rows, rows * width / 4, add_row, &job);
    return NULL;
}

const Operator ADD_NORM = {
    "AddNorm",
    .inputs =
        {
            [X] = {"x", FLOAT},
            [RESIDUAL] = {"residual", FLOAT, .optional = true},
            [GAIN] = {"gain", FLOAT},
            [BIAS] = {"bias", FLOAT, .optional = true},
        },
    .attributes = {[EPSILON] = {"epsilon", FLOAT}},
    .run = run,
};
