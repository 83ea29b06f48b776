// An operator, apart from the runtime that calls it. It trusts no shape, offset or page number.
#pragma once

#include "target.h"

enum { MOST_INPUTS = 13, MOST_ATTRIBUTES = 13 };

// Sizes stay below this, so that their products cannot overflow.
static const int64_t LARGEST_SIZE = 1 << 24;

typedef enum { FLOAT = 1, UINT8 = 2, INT32 = 6, INT64 = 7 } ElementType; // as ONNX numbers them

typedef struct {
    void *data;          // null if the input is absent or empty
    int64_t rows, width; // A vector is one row.
} Tensor;

typedef union {
    int64_t whole;
    float real;
} Attribute;

typedef struct Call Call;
struct Call {
    int64_t target, threads;
    Tensor inputs[MOST_INPUTS];
    Attribute attributes[MOST_ATTRIBUTES]; // 0 where absent
    // Makes the one output, [rows, width]. Null if that fails.
    float *(*output)(Call *, int64_t rows, int64_t width);
    // Runs `task(data, i)` for each i below `count`, on as many threads, and waits for all.
    void (*parallel)(Call *, void (*task)(void *, size_t), size_t count, void *data);
};

typedef const char *Error; // null for success

typedef struct {
    const char *name;
    struct {
        const char *name;
        ElementType type;
        bool optional;
    } inputs[MOST_INPUTS];
    struct {
        const char *name;
        ElementType type;
    } attributes[MOST_ATTRIBUTES];
    Error (*run)(Call *, const Target *);
} Operator;

#define OPERATORS(X) \
    X(LINEAR) X(EXPERTS) X(LOOK_UP) X(ADD_NORM) X(ATTENTION) X(CONVOLUTION) X(DELTA_RULE)
#define DECLARE_OPERATOR(name) extern const Operator name;
OPERATORS(DECLARE_OPERATOR)

#define REQUIRE(condition, error) \
    do { \
        if (!(condition)) return error; \
    } while (0)
#define TRY_TO(check) \
    do { \
        Error failed = check; \
        if (failed) return failed; \
    } while (0)
#define NO_MEMORY "Failed to allocate memory"

static inline bool within(int64_t value, int64_t low, int64_t high) {
    return low <= value && value <= high;
}

static inline bool has_shape(Tensor tensor, int64_t rows, int64_t width) {
    return tensor.rows == rows && tensor.width == width;
}

static inline bool absent_or(Tensor tensor, int64_t rows, int64_t width) {
    return !tensor.data || has_shape(tensor, rows, width);
}

// Does `work(job, item)` for each item. `cost` is the nanoseconds that one thread would take.
void spread(Call *, int64_t items, int64_t cost, void (*work)(const void *job, int64_t item),
            const void *job);
