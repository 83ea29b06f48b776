// Offers the operators to ONNX Runtime, in the domain `onnxmill`.
#include "ort.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "operator.h"

#define DECLARE(position, Result, name, ...) Result (*name)(__VA_ARGS__);
static struct {
    ORT_FUNCTIONS(DECLARE)
} ort;

typedef struct {
    OrtCustomOp base;
    const Operator *operator;
} CustomOp;

// A node. Its call has the attributes, and no inputs yet.
typedef struct {
    Call call;
    const Operator *operator;
    OrtKernelContext *context;
    OrtStatus *failure; // of a callback
} Kernel;

#define TRY(expression) \
    do { \
        OrtStatus *failure = expression; \
        if (failure) return failure; \
    } while (0)

static OrtStatus *refuse(const Operator *operator, Error error) {
    char text[160];
    snprintf(text, sizeof text, "%s: %s.", operator->name, error);
    return ort.CreateStatus(ORT_INVALID_ARGUMENT, text);
}

static float *make_output(Call *call, int64_t rows, int64_t width) {
    Kernel *kernel = (Kernel *)call;
    OrtValue *value;
    void *data = NULL;
    kernel->failure =
        ort.KernelContext_GetOutput(kernel->context, 0, (int64_t[]){rows, width}, 2, &value);
    if (!kernel->failure) kernel->failure = ort.GetTensorMutableData(value, &data);
    return data;
}

static void run_parallel(Call *call, void (*task)(void *, size_t), size_t count, void *data) {
    Kernel *kernel = (Kernel *)call;
    if (!kernel->failure)
        kernel->failure = ort.KernelContext_ParallelFor(kernel->context, task, count, 0, data);
}

static OrtStatus *read_input(const Kernel *kernel, size_t index, Tensor *tensor) {
    const OrtValue *value;
    TRY(ort.KernelContext_GetInput(kernel->context, index, &value));
    if (!value) return NULL;
    OrtTensorTypeAndShapeInfo *shape;
    TRY(ort.GetTensorTypeAndShape(value, &shape));
    size_t rank;
    int64_t sizes[2];
    OrtStatus *status = ort.GetDimensionsCount(shape, &rank);
    if (!status) status = ort.GetDimensions(shape, sizes, 2);
    ort.ReleaseTensorTypeAndShapeInfo(shape);
    TRY(status);
    if (rank != 1 && rank != 2) return refuse(kernel->operator, "an input is no vector or matrix");
    *tensor = (Tensor){NULL, rank == 2 ? sizes[0] : 1, sizes[rank - 1]};
    return tensor->rows && tensor->width
               ? ort.GetTensorMutableData((OrtValue *)value, &tensor->data)
               : NULL;
}

static OrtStatus *compute(void *node, OrtKernelContext *context) {
    Kernel kernel = *(Kernel *)node; // a copy, since several threads may run one session
    kernel.context = context;
    size_t count;
    TRY(ort.KernelContext_GetInputCount(context, &count));
    for (size_t i = 0; i < count && i < MOST_INPUTS; i++)
        TRY(read_input(&kernel, i, kernel.call.inputs + i));
    Error error = kernel.operator->run(&kernel.call, runnable_target(kernel.call.target));
    TRY(kernel.failure);
    return error ? refuse(kernel.operator, error) : NULL;
}

static const Operator *operator_of(const OrtCustomOp *op) {
    return ((const CustomOp *)op)->operator;
}

static OrtStatus *create(const OrtCustomOp *op, const void *, const OrtKernelInfo *info,
                         void **node) {
    const Operator *operator = operator_of(op);
    Call call = {.output = make_output, .parallel = run_parallel};
    TRY(ort.KernelInfoGetAttribute_int64(info, "target", &call.target));
    TRY(ort.KernelInfoGetAttribute_int64(info, "threads", &call.threads));
    if (!runnable_target(call.target)) return refuse(operator, "this CPU cannot run that target");
    if (!within(call.threads, 1, LARGEST_SIZE))
        return refuse(operator, "the thread count is out of range");
    for (int i = 0; i < MOST_ATTRIBUTES && operator->attributes[i].name; i++) {
        const char *name = operator->attributes[i].name;
        // It fails for an absent attribute, which then stays 0.
        ort.ReleaseStatus(
            operator->attributes[i].type == FLOAT
                ? ort.KernelInfoGetAttribute_float(info, name, &call.attributes[i].real)
                : ort.KernelInfoGetAttribute_int64(info, name, &call.attributes[i].whole));
    }
    Kernel *kernel = *node = malloc(sizeof *kernel);
    if (!kernel) return refuse(operator, NO_MEMORY);
    *kernel = (Kernel){.call = call, .operator = operator};
    return NULL;
}

static size_t input_count(const OrtCustomOp *op) {
    size_t count = 0;
    while (count < MOST_INPUTS && operator_of(op)->inputs[count].name) count++;
    return count;
}

static int input_need(const OrtCustomOp *op, size_t i) {
    return operator_of(op)->inputs[i].optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

static const char *name(const OrtCustomOp *op) { return operator_of(op)->name; }
static const char *provider(const OrtCustomOp *) { return "CPUExecutionProvider"; }
static int input_type(const OrtCustomOp *op, size_t i) {
    return (int)operator_of(op)->inputs[i].type;
}
static int input_memory(const OrtCustomOp *, size_t) { return 0; } // the provider's own
static size_t output_count(const OrtCustomOp *) { return 1; }
static int output_type(const OrtCustomOp *, size_t) { return FLOAT; }
static int output_need(const OrtCustomOp *, size_t) { return INPUT_OUTPUT_REQUIRED; }

static const OrtCustomOp CALLBACKS = {
    .version = ORT_VERSION,
    .GetName = name,
    .GetExecutionProviderType = provider,
    .GetInputType = input_type,
    .GetInputTypeCount = input_count,
    .GetOutputType = output_type,
    .GetOutputTypeCount = output_count,
    .KernelDestroy = free,
    .GetInputCharacteristic = input_need,
    .GetOutputCharacteristic = output_need,
    .GetInputMemoryType = input_memory,
    .CreateKernelV2 = create,
    .KernelComputeV2 = compute,
};

// Sessions keep pointers into the domain, so it lives as long as the process.
static OrtStatus *make_domain(const OrtApiBase *base, OrtCustomOpDomain **made) {
#define OFFER(name) {CALLBACKS, &name},
    static const CustomOp OPS[] = {OPERATORS(OFFER)};
    const OrtFunction *api = base->GetApi(ORT_VERSION);
#define FIND(position, Result, name, ...) ort.name = (Result (*)(__VA_ARGS__))api[position];
    ORT_FUNCTIONS(FIND)
    OrtCustomOpDomain *domain;
    TRY(ort.CreateCustomOpDomain("onnxmill", &domain));
    for (size_t i = 0; i < sizeof OPS / sizeof *OPS; i++)
        TRY(ort.CustomOpDomain_Add(domain, &OPS[i].base));
    *made = domain;
    return NULL;
}

EXPORT OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static OrtCustomOpDomain *domain;
    pthread_mutex_lock(&lock);
    OrtStatus *status = domain ? NULL : make_domain(base, &domain);
    pthread_mutex_unlock(&lock);
    return status ? status : ort.AddCustomOpDomain(options, domain);
}
