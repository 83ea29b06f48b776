// Linear: y = activation(scale * W·norm(x)) * U·norm(x) + residual. All but W is optional.
#include <stdlib.h>

#include "matrix.h"

enum { X, WEIGHTS, GAIN, BIAS, BALANCE, UP_BALANCE, RESIDUAL };
enum { MATRIX, UP_MATRIX, EPSILON, SCALE, ACTIVATION, LIMIT };

// With this many rows each, threads had rather read all the weights than each other's rows.
enum { OWN_ROWS = 40 };

typedef struct {
    const Target *target;
    Product product;
    int64_t rows, tiles, bands, strips;
} Job;

static void prepare_tile(const void *data, int64_t tile) {
    const Job *job = data;
    const Product *p = &job->product;
    int64_t first = tile * job->target->tile_rows;
    for (int64_t row = first; row < least(first + job->target->tile_rows, job->rows); row++) {
        job->target->prepare(&p->first, row);
        if (p->second.matrix && p->second.tiles != p->first.tiles)
            job->target->prepare(&p->second, row);
    }
}

static void multiply_band(const void *data, int64_t item) {
    const Job *job = data;
    int64_t band = item / job->strips, tile_rows = job->target->tile_rows;
    int64_t first = job->tiles * band / job->bands * tile_rows;
    int64_t end = least(job->tiles * (band + 1) / job->bands * tile_rows, job->rows);
    int64_t strip = item % job->strips;
    job->target->multiply(&job->product, strip, strip + 1, (Band){first, end});
}

static Error compute(Call *call, const Target *target, Product p, int64_t rows) {
    const Matrix *m = p.first.matrix;
    int64_t tiles = parts(rows, target->tile_rows), first_bytes = tiles * target->tile_bytes(m);
    bool twice = p.second.matrix && !round_alike(&p.first, &p.second);
    int64_t bytes = first_bytes + (twice ? tiles * target->tile_bytes(p.second.matrix) : 0);
    uint8_t *scratch = malloc((size_t)bytes + 64);
    REQUIRE(scratch, NO_MEMORY);
    p.first.tiles = scratch + -(uintptr_t)scratch % 64;
    p.second.tiles = p.first.tiles + (twice ? first_bytes : 0);

    int64_t strips = parts(m->outputs, target->strip_outputs);
    int64_t bands =
        padded(parts(bytes, BAND_BYTES), most(least(call->threads, rows / OWN_ROWS), 1));
    bands = least(most(bands, parts(ITEMS_PER_THREAD * call->threads, strips)), tiles);
    Job job = {target, p, rows, tiles, bands, strips};
    spread(call, tiles, rows * m->inputs / 2, prepare_tile, &job);
    spread(call, bands * strips, product_cost(m, rows), multiply_band, &job);
    free(scratch);
    return NULL;
}

static Error run(Call *call, const Target *target) {
    const Tensor *in = call->inputs;
    const Attribute *attributes = call->attributes;
    bool is_gated = attributes[UP_MATRIX].whole; // The token table has offset 0.
    const Matrix *m = matrix_at(call, in[WEIGHTS], attributes[MATRIX].whole);
    const Matrix *up = is_gated ? matrix_at(call, in[WEIGHTS], attributes[UP_MATRIX].whole) : NULL;
    REQUIRE(m && (up || !is_gated), "there is no whole matrix at that offset");
    REQUIRE(!up || (up->inputs == m->inputs && up->outputs == m->outputs),
            "the two matrices differ in shape");
    int64_t rows = in[X].rows;
    REQUIRE(in[X].width == m->inputs && rows <= LARGEST_SIZE, "x does not fit the matrix");
    for (int i = GAIN; i <= UP_BALANCE; i++)
        REQUIRE(absent_or(in[i], 1, m->inputs), "a norm or a balance is not as wide as x");
    REQUIRE(absent_or(in[RESIDUAL], rows, m->outputs), "the residual is not of the result's shape");
    REQUIRE(within(attributes[ACTIVATION].whole, 0, ACTIVATIONS - 1), "the activation is unknown");

    Norm norm = {in[GAIN].data, in[BIAS].data, attributes[EPSILON].real};
    Product product = {
        .first = {in[X].data, norm, in[BALANCE].data, m, NULL},
        .second = {in[X].data, norm, in[UP_BALANCE].data, up, NULL},
        .activation = (Activation)attributes[ACTIVATION].whole,
        .scale = attributes[SCALE].real,
        .limit = attributes[LIMIT].real,
        .residual = in[RESIDUAL].data,
        .y = call->output(call, rows, m->outputs),
    };
    if (!rows) return NULL;
    REQUIRE(product.y, NO_MEMORY);
    return compute(call, target, product, rows);
}

const Operator LINEAR = {
    "Linear",
    .inputs =
        {
            [X] = {"x", FLOAT},
            [WEIGHTS] = {"weights", UINT8},
            [GAIN] = {"gain", FLOAT, .optional = true},
            [BIAS] = {"bias", FLOAT, .optional = true},
            [BALANCE] = {"balance", FLOAT, .optional = true},
            [UP_BALANCE] = {"up_balance", FLOAT, .optional = true},
            [RESIDUAL] = {"residual", FLOAT, .optional = true},
        },
    .attributes =
        {
            [MATRIX] = {"matrix", INT64},
            [UP_MATRIX] = {"up_matrix", INT64},
            [EPSILON] = {"epsilon", FLOAT},
            [SCALE] = {"scale", FLOAT},
            [ACTIVATION] = {"activation", INT64},
            [LIMIT] = {"limit", FLOAT},
        },
    .run = run,
};
