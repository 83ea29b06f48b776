// Experts: y = residual + the gated MLPs that a token's router logits choose, each times its share.
//
// A token is normed, rotated and rounded once, and copied into a row for each of its experts. The
// rows are sorted by expert, and each expert's begin a tile. One thread adds all the experts to a
// strip of y, in their order, so a token's bits do not depend on the others.
#include <stdlib.h>
#include <string.h>

#include "matrix.h"

enum { X, WEIGHTS, LOGITS, SCALES, GAIN, BIAS, BALANCE, UP_BALANCE, DOWN_BALANCE, RESIDUAL };
enum { MATRIX, UP_MATRIX, DOWN_MATRIX, ACTIVE, SOFTMAX_OVER_ALL, EPSILON, ACTIVATION, LIMIT };

enum { NO_TOKEN = -1 }; // of the spare rows in an expert's last tile

typedef struct {
    int64_t expert;
    Band rows;
} ExpertBand;

typedef struct {
    const Target *target;
    int64_t tokens;
    Routing routing;
    const float *residual;
    Factor gate_tokens, up_tokens; // each token once
    bool rounds_twice;             // Otherwise the gate's tiles serve both.
    Product inner;                 // gate and up, of the sorted rows
    Scatter outer;                 // and then down

    Band *expert_rows;
    ExpertBand *bands; // One more follows the last, to fetch ahead for.
    int64_t tiles, band_count, strips, strip_ranges;
} Job;

static void route_tile(const void *data, int64_t tile) {
    const Job *job = data;
    const Target *target = job->target;
    int64_t first = tile * target->tile_rows, end = least(first + target->tile_rows, job->tokens);
    for (int64_t token = first; token < end; token++) {
        target->route(&job->routing, token);
        target->prepare(&job->gate_tokens, token);
        if (job->rounds_twice) target->prepare(&job->up_tokens, token);
    }
    int64_t width = job->outer.factor.matrix->outputs;
    size_t bytes = sizeof(float) * (size_t)((end - first) * width);
    if (job->residual)
        memcpy(job->outer.y + first * width, job->residual + first * width, bytes);
    else
        memset(job->outer.y + first * width, 0, bytes);
}

static void sort_by_expert(Job *job) {
    const Routing *r = &job->routing;
    int64_t choices = job->tokens * r->active, rows = 0;
    memset(job->expert_rows, 0, (size_t)r->experts * sizeof(Band));
    for (int64_t i = 0; i < choices; i++) job->expert_rows[r->chosen[i]].end++;
    for (Band *own = job->expert_rows; own < job->expert_rows + r->experts; own++) {
        int64_t count = own->end;
        *own = (Band){rows, rows};
        if (count) rows += padded(count, job->target->tile_rows);
    }
    job->tiles = rows / job->target->tile_rows;
    for (int64_t row = 0; row < rows; row++) job->outer.tokens[row] = NO_TOKEN;
    for (int32_t token = 0; token < job->tokens; token++)
        for (int64_t i = token * r->active; i < (token + 1) * r->active; i++) {
            int64_t row = job->expert_rows[r->chosen[i]].end++;
            job->outer.tokens[row] = token, job->outer.shares[row] = r->shares[i];
        }
}

#define EACH_TAKEN_ROW(row, job, tile) \
    for (int64_t row = tile * job->target->tile_rows; \
         row < (tile + 1) * job->target->tile_rows && job->outer.tokens[row] != NO_TOKEN; row++)

static void gather_tile(const void *data, int64_t tile) {
    const Job *job = data;
    EACH_TAKEN_ROW (row, job, tile) {
        int64_t token = job->outer.tokens[row];
        job->target->copy_row(&job->gate_tokens, token, &job->inner.first, row);
        if (job->rounds_twice)
            job->target->copy_row(&job->up_tokens, token, &job->inner.second, row);
    }
}

static void prepare_outer_tile(const void *data, int64_t tile) {
    const Job *job = data;
    EACH_TAKEN_ROW (row, job, tile) job->target->prepare(&job->outer.factor, row);
}

// For the product with this matrix. Returns that product's cost.
static int64_t cut_bands(Job *job, const Matrix *m) {
    int64_t tile_rows = job->target->tile_rows, cost = 0;
    int64_t most_rows = parts(BAND_BYTES, job->target->tile_bytes(m)) * tile_rows;
    job->band_count = 0, job->strips = parts(m->outputs, job->target->strip_outputs);
    for (int64_t expert = 0; expert < m->count; expert++) {
        Band own = job->expert_rows[expert];
        if (own.first == own.end) continue;
        int64_t count = own.end - own.first;
        int64_t step = padded(parts(count, parts(count, most_rows)), tile_rows);
        for (int64_t first = own.first; first < own.end; first += step)
            job->bands[job->band_count++] =
                (ExpertBand){expert, {first, least(first + step, own.end)}};
        cost += product_cost(m, count);
    }
    job->bands[job->band_count] = job->bands[0];
    return cost;
}

static void multiply_inner(const void *data, int64_t item) {
    const Job *job = data;
    const ExpertBand *band = job->bands + item / job->strips;
    int64_t own = item % job->strips, strip = band->expert * job->strips + own;
    int64_t next = own + 1 < job->strips ? strip + 1 : band[1].expert * job->strips;
    job->target->multiply(&job->inner, strip, next, band->rows);
}

static void multiply_outer(const void *data, int64_t range) {
    const Job *job = data;
    int64_t strips = job->strips, last_band = job->band_count - 1;
    int64_t first = strips * range / job->strip_ranges,
            end = strips * (range + 1) / job->strip_ranges;
    for (int64_t i = 0; i <= last_band; i++) {
        const ExpertBand *band = job->bands + i;
        int64_t next_start = band[1].expert * strips + (i < last_band ? first : end);
        for (int64_t own = first; own < end; own++) {
            int64_t strip = band->expert * strips + own;
            job->target->scatter(&job->outer, strip, own + 1 < end ? strip + 1 : next_start,
                                 band->rows);
        }
    }
}

// Gives the job's arrays their places from `start` on, and returns where they end.
static uintptr_t lay_out(Job *job, uintptr_t start) {
    const Target *target = job->target;
    Routing *r = &job->routing;
    Factor *gate = &job->inner.first, *up = &job->inner.second, *down = &job->outer.factor;
    int64_t choices = job->tokens * r->active, token_tiles = parts(job->tokens, target->tile_rows);
    int64_t tiles = choices / target->tile_rows + least(r->experts, choices);
    int64_t rows = tiles * target->tile_rows;
#define PLACE(array, count) \
    (array = (void *)start, start += (uintptr_t)padded((count) * (int64_t)sizeof *array, 64))
    PLACE(r->chosen, choices), PLACE(r->shares, choices);
    PLACE(job->outer.tokens, rows), PLACE(job->outer.shares, rows);
    PLACE(job->expert_rows, r->experts), PLACE(job->bands, tiles + 1);
    PLACE(job->gate_tokens.tiles, token_tiles * target->tile_bytes(gate->matrix));
    PLACE(gate->tiles, tiles * target->tile_bytes(gate->matrix));
    up->tiles = gate->tiles;
    if (job->rounds_twice) {
        PLACE(job->up_tokens.tiles, token_tiles * target->tile_bytes(up->matrix));
        PLACE(up->tiles, tiles * target->tile_bytes(up->matrix));
    }
    PLACE(job->inner.y, rows * down->matrix->inputs);
    PLACE(down->tiles, tiles * target->tile_bytes(down->matrix));
#undef PLACE
    down->x = job->inner.y;
    return start;
}

static Error compute(Call *call, Job *job) {
    void *scratch = malloc(lay_out(job, 0) + 64);
    REQUIRE(scratch, NO_MEMORY);
    lay_out(job, (uintptr_t)scratch + -(uintptr_t)scratch % 64);
    const Matrix *gate = job->inner.first.matrix, *down = job->outer.factor.matrix;
    int64_t tokens = job->tokens, choices = tokens * job->routing.active;

    spread(call, parts(tokens, job->target->tile_rows), tokens * gate->inputs, route_tile, job);
    sort_by_expert(job);
    spread(call, job->tiles, choices * gate->inputs / 16, gather_tile, job);
    int64_t cost = 2 * cut_bands(job, gate);
    spread(call, job->band_count * job->strips, cost, multiply_inner, job);
    spread(call, job->tiles, choices * down->inputs / 2, prepare_outer_tile, job);
    cost = cut_bands(job, down);
    job->strip_ranges = least(job->strips, ITEMS_PER_THREAD * call->threads);
    spread(call, job->strip_ranges, cost, multiply_outer, job);
    free(scratch);
    return NULL;
}

static bool is_shaped(const Matrix *m, int64_t count, int64_t inputs, int64_t outputs) {
    return m->count == count && m->inputs == inputs && m->outputs == outputs;
}

static Error run(Call *call, const Target *target) {
    const Tensor *in = call->inputs;
    const Attribute *attributes = call->attributes;
    const Matrix *gate = matrix_at(call, in[WEIGHTS], attributes[MATRIX].whole);
    const Matrix *up = matrix_at(call, in[WEIGHTS], attributes[UP_MATRIX].whole);
    const Matrix *down = matrix_at(call, in[WEIGHTS], attributes[DOWN_MATRIX].whole);
    REQUIRE(gate && up && down, "there is no whole matrix at that offset");
    int64_t experts = gate->count, width = gate->inputs, size = gate->outputs;
    REQUIRE(is_shaped(up, experts, width, size) && is_shaped(down, experts, size, width),
            "the three matrices do not fit each other");
    int64_t tokens = in[X].rows, active = attributes[ACTIVE].whole;
    REQUIRE(within(active, 1, experts), "the count of active experts is out of range");
    REQUIRE(in[X].width == width && tokens <= LARGEST_SIZE / active, "x does not fit the matrix");
    REQUIRE(has_shape(in[LOGITS], tokens, experts) && absent_or(in[SCALES], 1, experts),
            "the logits or the scales are not one for each expert");
    for (int i = GAIN; i <= DOWN_BALANCE; i++)
        REQUIRE(absent_or(in[i], 1, i == DOWN_BALANCE ? size : width),
                "a norm or a balance is not as wide as its rows");
    REQUIRE(absent_or(in[RESIDUAL], tokens, width), "the residual is not of the result's shape");
    REQUIRE(within(attributes[ACTIVATION].whole, 0, ACTIVATIONS - 1), "the activation is unknown");

    float *y = call->output(call, tokens, width);
    if (!tokens) return NULL;
    REQUIRE(y, NO_MEMORY);
    Norm norm = {in[GAIN].data, in[BIAS].data, attributes[EPSILON].real};
    Job job = {
        .target = target,
        .tokens = tokens,
        .routing = {experts, active, attributes[SOFTMAX_OVER_ALL].whole, in[LOGITS].data,
                    in[SCALES].data},
        .residual = in[RESIDUAL].data,
        .gate_tokens = {in[X].data, norm, in[BALANCE].data, gate},
        .up_tokens = {in[X].data, norm, in[UP_BALANCE].data, up},
        .inner = {{.matrix = gate},
                  {.matrix = up},
                  (Activation)attributes[ACTIVATION].whole,
                  .scale = 1,
                  .limit = attributes[LIMIT].real},
        .outer = {{.balance = in[DOWN_BALANCE].data, .matrix = down}, .y = y},
    };
    job.rounds_twice = !round_alike(&job.gate_tokens, &job.up_tokens);
    return compute(call, &job);
}

const Operator EXPERTS = {
    "Experts",
    .inputs =
        {
            [X] = {"x", FLOAT},
            [WEIGHTS] = {"weights", UINT8},
            [LOGITS] = {"logits", FLOAT},
            [SCALES] = {"scales", FLOAT, .optional = true},
            [GAIN] = {"gain", FLOAT, .optional = true},
            [BIAS] = {"bias", FLOAT, .optional = true},
            [BALANCE] = {"balance", FLOAT, .optional = true},
            [UP_BALANCE] = {"up_balance", FLOAT, .optional = true},
            [DOWN_BALANCE] = {"down_balance", FLOAT, .optional = true},
            [RESIDUAL] = {"residual", FLOAT, .optional = true},
        },
    .attributes =
        {
            [MATRIX] = {"matrix", INT64},
            [UP_MATRIX] = {"up_matrix", INT64},
            [DOWN_MATRIX] = {"down_matrix", INT64},
            [ACTIVE] = {"active", INT64},
            [SOFTMAX_OVER_ALL] = {"softmax_over_all", INT64},
            [EPSILON] = {"epsilon", FLOAT},
            [ACTIVATION] = {"activation", INT64},
            [LIMIT] = {"limit", FLOAT},
        },
    .run = run,
};
