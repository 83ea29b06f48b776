// What the micro-kernels of one instruction set offer. They check nothing, allocate nothing and
// know no threads: each does one item of work that an operator has checked and handed out.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PAGE_TOKENS = 16,
    LARGEST_HEAD = 512,
    GROUP = 64, // Inputs are rotated and rounded this many at a time, and padded to a multiple.
};

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }
static inline int64_t padded(int64_t count, int64_t size) { return parts(count, size) * size; }

typedef enum { FLOAT32, INT8, BLOCKS4, BLOCKS8, ENCODINGS } Encoding;
typedef enum { IDENTITY, SILU, GELU, GELU_TANH, GEGELU, SOFTCAP, SIGMOID, ACTIVATIONS } Activation;

// A matrix as `weights.data` holds it. `graph/index.py` has the shapes.
typedef struct {
    int64_t encoding, inputs, outputs, block;
    int64_t count; // of the matrices that are packed together: the experts, or else 1
    const uint8_t *codes, *zeros, *scales;
    const float *units; // [outputs]; an int8 matrix calls them its scales
    const float *bias;  // [outputs], or null
} StoredMatrix;

// The header of a packed matrix. Its strips follow, as `micro/layout.h` describes.
typedef struct {
    _Alignas(64) int64_t target;
    int64_t encoding, inputs, outputs;
    int64_t block; // inputs that share a scale
    int64_t count; // Each expert's strips follow those of the one before.
} Matrix;

// With a bias this is a layer norm, without one an RMS norm, and without a gain nothing.
typedef struct {
    const float *gain, *bias;
    float epsilon;
} Norm;

// The rows of x, to be brought into the form that `matrix` multiplies.
typedef struct {
    const float *x; // [rows, inputs]
    Norm norm;
    const float *balance; // [inputs], or null
    const Matrix *matrix;
    uint8_t *tiles;
} Factor;

// y = activation(first) * second + residual, where the last two are optional.
typedef struct {
    Factor first, second;
    Activation activation;
    float scale; // before the activation
    float limit; // gegelu's clip or the soft cap
    const float *residual;
    float *y; // [rows, outputs]
} Product;

// y[tokens[row]] += shares[row] * that row of the product.
typedef struct {
    Factor factor;
    int32_t *tokens;
    float *shares, *y;
} Scatter;

// Some rows, the first of which starts a tile.
typedef struct {
    int64_t first, end;
} Band;

typedef struct {
    int64_t experts, active;
    bool softmax_over_all;
    const float *logits; // [tokens, experts]
    const float *scales; // [experts], or null
    int32_t *chosen;     // [tokens, active], the best first
    float *shares;       // [tokens, active]
} Routing;

typedef struct {
    int64_t block_size, local_blocks, stride, head_step; // as `families.BlockSparsity`
} Sparsity;

typedef struct {
    int64_t heads, kv_heads, head_size, pairs;
    int64_t width;          // of qkv, which has only the queries if another layer fills the cache
    const float *qkv;       // [tokens, width]
    const float *cos, *sin; // [table rows, pairs]
    Norm query_norm, key_norm, value_norm;
    const float *sinks;  // [heads], or null
    const float *growth; // what multiplies a query, by position / period; or null
    int64_t period;
    const float *gains, *steps; // as `quantize.cache.CacheScales`; null for a float cache
    uint8_t *cache;             // this layer's part of page 0
    int64_t page_bytes;
    float scale, softcap;
    int64_t window;
    Sparsity sparsity;
    float *y; // [tokens, heads * head_size]
} Attention;

// One KV head of some new tokens of one row, which all fall in one page. Another segment always
// follows it in memory: the one whose data is worth fetching meanwhile.
typedef struct {
    const int32_t *pages; // the row's
    int64_t kv_head;
    int64_t token, count; // in the call
    int64_t position, rope_offset;
} Segment;

// One head's keys in one page. Its values take as much. `micro/cache.h` has the layout.
static inline int64_t key_bytes(const Attention *a) {
    return PAGE_TOKENS * padded(a->head_size, 16) * (a->gains ? 1 : 4);
}
static inline int64_t head_bytes(const Attention *a) {
    return 2 * (key_bytes(a) + (a->gains ? 4 * PAGE_TOKENS : 0));
}

typedef struct {
    int64_t channels, taps;
    bool gated;          // x is then B, C and the input, and y is C * convolution(B * input).
    const float *x;      // [tokens, channels], or thrice as wide
    const float *kernel; // [taps, channels]
    const float *bias;   // [channels], or null
    Activation activation;
    float *y; // [tokens, channels]
} Convolution;

// As `families.DeltaRule`, between its convolution and its gate.
typedef struct {
    int64_t key_heads, value_heads, key_size, value_size;
    const float *qkv;              // [tokens, 2 * key_heads * key_size + value_heads * value_size]
    const float *strength, *decay; // [tokens, value_heads]
    const float *decay_log;        // [value_heads]
    Norm norm;
    float *y; // [tokens, value_heads * value_size]
} DeltaRule;

// The new tokens of one row, and what they change. `micro/states.h` has the layouts.
typedef struct {
    int64_t token, count; // in the call
    bool is_first;        // of the row, so that the state starts from zeros
    float *state;
} Stretch;

static inline int64_t head_state_floats(const DeltaRule *d) {
    return padded(d->value_size, 16) * d->key_size;
}

typedef struct {
    int64_t tile_rows, strip_outputs;
    int64_t (*packed_bytes)(const Matrix *);
    void (*pack)(const StoredMatrix *, const Matrix *, int64_t expert, uint8_t *packed);
    void (*look_up)(const Matrix *, int64_t output, float scale, float *y);

    int64_t (*tile_bytes)(const Matrix *);
    void (*prepare)(const Factor *, int64_t row);
    void (*copy_row)(const Factor *from, int64_t from_row, const Factor *to, int64_t to_row);
    // Strips count on through the experts. `next_strip` is fetched from memory meanwhile.
    void (*multiply)(const Product *, int64_t strip, int64_t next_strip, Band);
    void (*scatter)(const Scatter *, int64_t strip, int64_t next_strip, Band);
    void (*route)(const Routing *, int64_t token);
    void (*add_norm)(const Norm *, const float *x, const float *residual, int64_t width, float *y);

    void (*remember)(const Attention *, const Segment *);
    void (*attend)(const Attention *, const Segment *);

    void (*convolve)(const Convolution *, Stretch, int64_t first_channel, int64_t end_channel);
    void (*apply_delta_rule)(const DeltaRule *, Stretch, int64_t value_head);
} Target;

// Null unless this CPU can run the target with that number.
const Target *runnable_target(int64_t number);

#define EXPORT __attribute__((visibility("default")))
