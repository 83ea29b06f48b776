// The little of ONNX Runtime's C API that we call. Its wheel has no headers, and an entry never
// moves once it is released. A test compares all of this with the real header.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { ORT_VERSION = 17 };

typedef struct OrtStatus OrtStatus;
typedef struct OrtValue OrtValue;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtCustomOp OrtCustomOp;

enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 };
enum { INPUT_OUTPUT_REQUIRED = 0, INPUT_OUTPUT_OPTIONAL = 1 };

// X(position in OrtApi, result, name, parameters)
#define ORT_FUNCTIONS(X) \
    X(0, OrtStatus *, CreateStatus, int, const char *) \
    X(26, OrtStatus *, CreateCustomOpDomain, const char *, OrtCustomOpDomain **) \
    X(27, OrtStatus *, CustomOpDomain_Add, OrtCustomOpDomain *, const OrtCustomOp *) \
    X(28, OrtStatus *, AddCustomOpDomain, OrtSessionOptions *, OrtCustomOpDomain *) \
    X(51, OrtStatus *, GetTensorMutableData, OrtValue *, void **) \
    X(61, OrtStatus *, GetDimensionsCount, const OrtTensorTypeAndShapeInfo *, size_t *) \
    X(62, OrtStatus *, GetDimensions, const OrtTensorTypeAndShapeInfo *, int64_t *, size_t) \
    X(65, OrtStatus *, GetTensorTypeAndShape, const OrtValue *, OrtTensorTypeAndShapeInfo **) \
    X(85, OrtStatus *, KernelInfoGetAttribute_float, const OrtKernelInfo *, const char *, float *) \
    X(86, OrtStatus *, KernelInfoGetAttribute_int64, const OrtKernelInfo *, const char *, \
      int64_t *) \
    X(88, OrtStatus *, KernelContext_GetInputCount, const OrtKernelContext *, size_t *) \
    X(90, OrtStatus *, KernelContext_GetInput, const OrtKernelContext *, size_t, \
      const OrtValue **) \
    X(91, OrtStatus *, KernelContext_GetOutput, OrtKernelContext *, size_t, const int64_t *, \
      size_t, OrtValue **) \
    X(93, void, ReleaseStatus, OrtStatus *) \
    X(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo *) \
    X(274, OrtStatus *, KernelContext_ParallelFor, const OrtKernelContext *, \
      void (*)(void *, size_t), size_t, size_t, void *)

typedef void (*OrtFunction)(void);

typedef struct {
    const OrtFunction *(*GetApi)(uint32_t version);
} OrtApiBase;

// The entries that we leave null are never called for operators like ours.
struct OrtCustomOp {
    uint32_t version;
    OrtFunction CreateKernel;
    const char *(*GetName)(const OrtCustomOp *);
    const char *(*GetExecutionProviderType)(const OrtCustomOp *);
    int (*GetInputType)(const OrtCustomOp *, size_t);
    size_t (*GetInputTypeCount)(const OrtCustomOp *);
    int (*GetOutputType)(const OrtCustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const OrtCustomOp *);
    OrtFunction KernelCompute;
    void (*KernelDestroy)(void *);
    int (*GetInputCharacteristic)(const OrtCustomOp *, size_t);
    int (*GetOutputCharacteristic)(const OrtCustomOp *, size_t);
    int (*GetInputMemoryType)(const OrtCustomOp *, size_t);
    OrtFunction GetVariadicInputMinArity, GetVariadicInputHomogeneity;
    OrtFunction GetVariadicOutputMinArity, GetVariadicOutputHomogeneity;
    OrtStatus *(*CreateKernelV2)(const OrtCustomOp *, const void *api, const OrtKernelInfo *,
                                 void **);
    OrtStatus *(*KernelComputeV2)(void *, OrtKernelContext *);
    OrtFunction InferOutputShapeFn, GetStartVersion, GetEndVersion;
};
