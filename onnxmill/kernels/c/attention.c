// PagedAttention: writes the new keys and values into `cache`, in place, and then attends.
//
// A chunk may read what another one writes. With `only_reads`, qkv has only the queries, and an
// earlier call has written the rest.
#include <stdlib.h>

#include "chunks.h"

enum {
    QKV,
    CACHE,
    CHUNKS,
    PAGES,
    COS,
    SIN,
    GAINS,
    STEPS,
    QUERY_NORM,
    KEY_NORM,
    VALUE_NORM,
    SINKS,
    GROWTH
};
enum {
    HEADS,
    KV_HEADS,
    OFFSET,
    SCALE,
    SOFT_CAP,
    EPSILON,
    WINDOW,
    BLOCK_SIZE,
    LOCAL_BLOCKS,
    STRIDE,
    HEAD_STEP,
    PERIOD,
    ONLY_READS
};

typedef struct {
    const Target *target;
    Attention attention;
    Segment *segments;
    int64_t count;
} Job;

static void remember_segment(const void *data, int64_t item) {
    const Job *job = data;
    job->target->remember(&job->attention, job->segments + item);
}

static void attend_segment(const void *data, int64_t item) {
    const Job *job = data;
    job->target->attend(&job->attention, job->segments + item);
}

static Error describe(const Call *call, Attention *a) {
    const Tensor *in = call->inputs;
    const Attribute *attributes = call->attributes;
    int64_t heads = attributes[HEADS].whole, kv_heads = attributes[KV_HEADS].whole;
    REQUIRE(within(heads, 1, LARGEST_SIZE) && within(kv_heads, 1, heads) && heads % kv_heads == 0,
            "the KV heads do not divide the heads");
    int64_t all_heads = heads + (attributes[ONLY_READS].whole ? 0 : 2 * kv_heads);
    int64_t size = in[QKV].width / all_heads, pairs = in[COS].width;
    REQUIRE(within(size, 1, LARGEST_HEAD) && size * all_heads == in[QKV].width,
            "qkv is not made of whole heads of at most 512");
    REQUIRE(pairs <= size / 2 && has_shape(in[SIN], in[COS].rows, pairs),
            "the rotary tables do not fit a head");
    for (int i = QUERY_NORM; i <= VALUE_NORM; i++)
        REQUIRE(absent_or(in[i], 1, size), "a norm is not as wide as a head");
    REQUIRE(absent_or(in[SINKS], 1, heads), "the sinks are not one for each head");
    REQUIRE(!in[GROWTH].data || attributes[PERIOD].whole > 0, "the queries' growth has no period");
    REQUIRE(!in[GAINS].data == !in[STEPS].data && absent_or(in[GAINS], 1, in[QKV].width) &&
                absent_or(in[STEPS], 1, heads * size),
            "the cache's scales do not fit the heads");
    for (int i = WINDOW; i <= HEAD_STEP; i++)
        REQUIRE(within(attributes[i].whole, 0, INT32_MAX),
                "a window or a sparse pattern is out of range");
    REQUIRE(!attributes[BLOCK_SIZE].whole || attributes[STRIDE].whole,
            "the sparse pattern has no stride");

    *a = (Attention){
        .heads = heads,
        .kv_heads = kv_heads,
        .head_size = size,
        .pairs = pairs,
        .width = in[QKV].width,
        .qkv = in[QKV].data,
        .cos = in[COS].data,
        .sin = in[SIN].data,
        .query_norm = {in[QUERY_NORM].data, NULL, attributes[EPSILON].real},
        .key_norm = {in[KEY_NORM].data, NULL, attributes[EPSILON].real},
        .value_norm = {in[VALUE_NORM].data, NULL, attributes[EPSILON].real},
        .sinks = in[SINKS].data,
        .growth = in[GROWTH].data,
        .period = attributes[PERIOD].whole,
        .gains = in[GAINS].data,
        .steps = in[STEPS].data,
        .page_bytes = in[CACHE].width,
        .scale = attributes[SCALE].real,
        .softcap = attributes[SOFT_CAP].real,
        .window = attributes[WINDOW].whole,
        .sparsity = {attributes[BLOCK_SIZE].whole, attributes[LOCAL_BLOCKS].whole,
                     attributes[STRIDE].whole, attributes[HEAD_STEP].whole},
    };
    int64_t offset = attributes[OFFSET].whole;
    REQUIRE(in[CACHE].data && within(offset, 0, a->page_bytes - kv_heads * head_bytes(a)),
            "the layer does not fit in a page");
    a->cache = (uint8_t *)in[CACHE].data + offset;
    return NULL;
}

static Error check_rows(const Tensor *in, const Attention *a) {
    TRY_TO(check_chunks(in[CHUNKS], in[QKV].rows));
    const Chunk *chunks = in[CHUNKS].data;
    const int32_t *pages = in[PAGES].data;
    int64_t listed = in[PAGES].rows * in[PAGES].width;
    for (int64_t i = 0; i < listed; i++)
        REQUIRE(within(pages[i], 0, in[CACHE].rows - 1), "a page is not in the cache");
    for (int64_t i = 0; i < in[CHUNKS].rows; i++) {
        Chunk chunk = chunks[i];
        int64_t length = (int64_t)chunk.past + chunk.tokens;
        REQUIRE(within(chunk.first_page, 0, listed - parts(length, PAGE_TOKENS)),
                "a row has too few pages");
        REQUIRE(!a->pairs || within(chunk.rope_offset, 0, in[COS].rows - length),
                "a row is longer than the rotary tables");
        REQUIRE(!a->growth || (length - 1) / a->period < in[GROWTH].width,
                "a row is longer than the queries' growth");
    }
    return NULL;
}

// Cuts the chunks where pages end. Returns how many keys the segments have behind them.
static int64_t cut(const Tensor *in, Job *job) {
    const Chunk *chunks = in[CHUNKS].data;
    int64_t token = 0, keys = 0;
    for (const Chunk *chunk = chunks; chunk < chunks + in[CHUNKS].rows; chunk++) {
        const int32_t *pages = (const int32_t *)in[PAGES].data + chunk->first_page;
        for (int64_t at = chunk->past, end = at + chunk->tokens; at < end;) {
            int64_t count = least(padded(at + 1, PAGE_TOKENS), end) - at;
            for (int64_t head = 0; head < job->attention.kv_heads; head++)
                job->segments[job->count++] =
                    (Segment){pages, head, token, count, at, chunk->rope_offset};
            token += count, at += count, keys += at + count * PAGE_TOKENS;
        }
    }
    job->segments[job->count] = job->segments[job->count - 1];
    return keys;
}

static Error run(Call *call, const Target *target) {
    Job job = {.target = target};
    Attention *a = &job.attention;
    TRY_TO(describe(call, a));
    TRY_TO(check_rows(call->inputs, a));
    int64_t tokens = call->inputs[QKV].rows;
    a->y = call->output(call, tokens, a->heads * a->head_size);
    if (!tokens) return NULL;
    REQUIRE(a->y && (job.segments = malloc((size_t)(tokens * a->kv_heads + 1) * sizeof(Segment))),
            NO_MEMORY);

    int64_t keys = cut(call->inputs, &job);
    if (!call->attributes[ONLY_READS].whole)
        spread(call, job.count, tokens * a->kv_heads * a->head_size * 2, remember_segment, &job);
    spread(call, job.count, keys * a->kv_heads * a->head_size / 8, attend_segment, &job);
    free(job.segments);
    return NULL;
}

const Operator ATTENTION = {
    "PagedAttention",
    .inputs =
        {
            [QKV] = {"qkv", FLOAT},
            [CACHE] = {"cache", UINT8},
            [CHUNKS] = {"chunks", INT32},
            [PAGES] = {"pages", INT32},
            [COS] = {"cos", FLOAT, .optional = true},
            [SIN] = {"sin", FLOAT, .optional = true},
            [GAINS] = {"gains", FLOAT, .optional = true},
            [STEPS] = {"steps", FLOAT, .optional = true},
            [QUERY_NORM] = {"query_norm", FLOAT, .optional = true},
            [KEY_NORM] = {"key_norm", FLOAT, .optional = true},
            [VALUE_NORM] = {"value_norm", FLOAT, .optional = true},
            [SINKS] = {"sinks", FLOAT, .optional = true},
            [GROWTH] = {"growth", FLOAT, .optional = true},
        },
    .attributes =
        {
            [HEADS] = {"heads", INT64},
            [KV_HEADS] = {"kv_heads", INT64},
            [OFFSET] = {"offset", INT64},
            [SCALE] = {"scale", FLOAT},
            [SOFT_CAP] = {"softcap", FLOAT},
            [EPSILON] = {"epsilon", FLOAT},
            [WINDOW] = {"window", INT64},
            [BLOCK_SIZE] = {"block_size", INT64},
            [LOCAL_BLOCKS] = {"local_blocks", INT64},
            [STRIDE] = {"stride", INT64},
            [HEAD_STEP] = {"head_step", INT64},
            [PERIOD] = {"period", INT64},
            [ONLY_READS] = {"only_reads", INT64},
        },
    .run = run,
};
