// LookUp: the tokens' rows of a packed table, times a scale. A tied head multiplies by the same
// bytes.
#include "matrix.h"

enum { TOKENS, WEIGHTS };
enum { MATRIX, SCALE };

typedef struct {
    const Target *target;
    const Matrix *table;
    const int32_t *tokens;
    float scale, *y;
} Job;

static void look_up_row(const void *data, int64_t row) {
    const Job *job = data;
    job->target->look_up(job->table, job->tokens[row], job->scale,
                         job->y + row * job->table->inputs);
}

static Error run(Call *call, const Target *target) {
    const Matrix *table = matrix_at(call, call->inputs[WEIGHTS], call->attributes[MATRIX].whole);
    REQUIRE(table && table->encoding != BLOCKS4,
            "there is no table of 8 bits or more at that offset");
    const int32_t *tokens = call->inputs[TOKENS].data;
    int64_t rows = call->inputs[TOKENS].rows * call->inputs[TOKENS].width;
    for (int64_t row = 0; row < rows; row++)
        REQUIRE(within(tokens[row], 0, table->outputs - 1), "a token is not in the table");

    Job job = {target, table, tokens, call->attributes[SCALE].real,
               call->output(call, rows, table->inputs)};
    REQUIRE(job.y || !rows, NO_MEMORY);
    spread(call, rows, rows * table->inputs * 4, look_up_row, &job);
    return NULL;
}

const Operator LOOK_UP = {
    "LookUp",
    .inputs = {[TOKENS] = {"tokens", INT32}, [WEIGHTS] = {"weights", UINT8}},
    .attributes = {[MATRIX] = {"matrix", INT64}, [SCALE] = {"scale", FLOAT}},
    .run = run,
};
