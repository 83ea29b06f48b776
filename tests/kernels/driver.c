// Runs the operators without ONNX Runtime, for qemu and the sanitizers. `driver.py` is the other
// end.
//
// It first writes each target's name and whether it runs, and then answers requests. A number is 8
// bytes, and a blob is its length and its bytes. Each blob is allocated with exactly its size.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "operator.h"

const char *onnxmill_target_name(int64_t number);
int64_t onnxmill_packed_bytes(int64_t target, const StoredMatrix *);
void onnxmill_pack_one(int64_t target, const StoredMatrix *, int64_t expert, Matrix *);

static void *owned[256];
static size_t owned_count;

// Until the request has been answered. Null for no bytes.
static void *allocate(int64_t size, size_t alignment, int fill) {
    if (!size) return NULL;
    if (posix_memalign(owned + owned_count, alignment, (size_t)size)) abort();
    return memset(owned[owned_count++], fill, (size_t)size);
}

static int64_t read_number(void) {
    int64_t number;
    if (!fread(&number, sizeof number, 1, stdin)) exit(0);
    return number;
}

static void *read_blob(size_t alignment, int64_t *size) {
    void *data = allocate(*size = read_number(), alignment, 0);
    if (data && !fread(data, (size_t)*size, 1, stdin)) abort();
    return data;
}

static void *read_bytes(void) { return read_blob(sizeof(void *), &(int64_t){}); }

static void write_number(int64_t number) { fwrite(&number, sizeof number, 1, stdout); }

static void write_blob(const void *data, int64_t size) {
    write_number(size);
    if (size) fwrite(data, (size_t)size, 1, stdout);
}

static void write_text(const char *text) { write_blob(text, text ? (int64_t)strlen(text) : 0); }

static void pack(void) {
    int64_t target = read_number();
    StoredMatrix m;
    m.encoding = read_number(), m.inputs = read_number();
    m.outputs = read_number(), m.block = read_number(), m.count = read_number();
    int64_t size = onnxmill_packed_bytes(target, &m);
    Matrix *packed = allocate(size, _Alignof(Matrix), 0);
    for (int64_t expert = 0; expert < m.count; expert++) {
        m.codes = read_bytes(), m.zeros = read_bytes(), m.scales = read_bytes();
        m.units = read_bytes(), m.bias = read_bytes();
        if (packed) onnxmill_pack_one(target, &m, expert, packed);
    }
    write_blob(packed, size);
}

typedef struct {
    Call call;
    Tensor y;
} Request;

// Full of NaN, so that a value which is never written shows.
static float *make_output(Call *call, int64_t rows, int64_t width) {
    Tensor y = {allocate(4 * rows * width, sizeof(void *), 0xff), rows, width};
    return (((Request *)call)->y = y).data;
}

typedef struct {
    pthread_t thread;
    void (*task)(void *, size_t), *data;
    size_t index;
} Worker;

static void *work(void *data) {
    Worker *worker = data;
    worker->task(worker->data, worker->index);
    return NULL;
}

static void run_parallel(Call *, void (*task)(void *, size_t), size_t count, void *data) {
    Worker workers[count];
    pthread_attr_t stack;
    pthread_attr_init(&stack);
    pthread_attr_setstacksize(&stack, 512 << 10); // what macOS gives a thread
    for (size_t i = 0; i < count; i++) {
        workers[i] = (Worker){.task = task, .data = data, .index = i};
        if (pthread_create(&workers[i].thread, &stack, work, workers + i)) abort();
    }
    for (size_t i = 0; i < count; i++) pthread_join(workers[i].thread, NULL);
}

static bool is_named(const char *name, const char *wanted) { return name && !strcmp(name, wanted); }

static void run(const Operator *operator) {
    Request request = {{.output = make_output, .parallel = run_parallel}};
    Call *call = &request.call;
    call->target = read_number(), call->threads = read_number();
    const void *cache = NULL;
    int64_t cache_size = 0;
    for (int64_t i = 0, count = read_number(), size; i < count; i++) {
        const char *name = operator->inputs[i].name;
        Tensor *tensor = call->inputs + i;
        tensor->rows = read_number(), tensor->width = read_number();
        tensor->data = read_blob(is_named(name, "weights") ? 64 : sizeof(void *), &size);
        if (is_named(name, "cache") || is_named(name, "states"))
            cache = tensor->data, cache_size = size;
    }
    for (int64_t count = read_number(); count > 0; count--) {
        const char *name = read_bytes();
        int64_t bits = read_number(); // A float is in the low half.
        for (int i = 0; i < MOST_ATTRIBUTES; i++)
            if (is_named(operator->attributes[i].name, name)) call->attributes[i].whole = bits;
    }
    write_text(operator->run(call, runnable_target(call->target)));
    write_number(request.y.rows), write_number(request.y.width);
    write_blob(request.y.data, 4 * request.y.rows * request.y.width);
    write_blob(cache, cache_size);
}

int main(void) {
    for (int64_t i = 0; onnxmill_target_name(i); i++)
        write_text(onnxmill_target_name(i)), write_number(runnable_target(i) != NULL);
    write_text(NULL);
#define ADDRESS(name) &name,
    const Operator *operators[] = {OPERATORS(ADDRESS)};
    while (!fflush(stdout)) {
        const char *name = read_bytes();
        if (is_named(name, "pack")) pack();
        for (size_t i = 0; i < sizeof operators / sizeof *operators; i++)
            if (is_named(name, operators[i]->name)) run(operators[i]);
        while (owned_count) free(owned[--owned_count]);
    }
}
