// A stand-in for libcuda that prints each call with the arguments that arrive. It is compiled against NVIDIA's cuda.h,
// so the signatures and the structures are the real ones. Handles are small numbers that a test can recognise.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#ifdef QUIET
#define SAY(...) return CUDA_SUCCESS
#else
#define SAY(format, ...) return printf("%s " format "\n", __func__, __VA_ARGS__), fflush(stdout), CUDA_SUCCESS
#endif
#define N(handle) ((unsigned long)(handle))

static CUcontext current;
static int retained;

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char second[128];
    snprintf(second, sizeof second, "%s_v2", name);
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    *function = dlsym(self, second) ?: dlsym(self, name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index) { *device = index + 3; SAY("%d", index); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)10;
    retained = 1;
    SAY("%d", device);
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    *active = retained;
    return CUDA_SUCCESS;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = N(stream) == 5;
    return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext *context) { *context = current; SAY("%lu", N(current)); }
CUresult cuCtxSetCurrent(CUcontext context) { current = context; SAY("%lu", N(context)); }
CUresult cuCtxGetDevice(CUdevice *device) { *device = 3; return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = 1000 * device + attribute;
    return CUDA_SUCCESS;
}

// An image that is a number stands for one that the driver refuses with that status.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    int status;
    if (sscanf(image, "%d", &status) == 1) return status;
    *module = (CUmodule)20;
    SAY("%s", (const char *)image);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    if (!strcmp(name, "absent")) return CUDA_ERROR_NOT_FOUND;
    *function = (CUfunction)30;
    SAY("%lu %s", N(module), name);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    SAY("%lu %d %d", N(function), attribute, value);
}

static const char *described(const CUlaunchConfig *c) {
    static char text[256];
    int end = sprintf(text, "grid=%u,%u,%u block=%u,%u,%u shared=%u stream=%lu", c->gridDimX, c->gridDimY, c->gridDimZ,
                      c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes, N(c->hStream));
    for (const CUlaunchAttribute *a = c->attrs; a < c->attrs + c->numAttrs; a++) {
        const CUlaunchAttributeValue *v = &a->value;
        if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
            end += sprintf(text + end, " cluster=%u,%u,%u", v->clusterDim.x, v->clusterDim.y, v->clusterDim.z);
        else
            end += sprintf(text + end, " %s=%d", a->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE ? "cooperative" : "unknown",
                           v->cooperative);
    }
    return text;
}

CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *config) {
    if (config->gridDimX > 16) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
    *count = 7;
    SAY("%lu %s", N(function), described(config));
}

// Every kernel takes (int, double, pointer, a struct of two 64-bit members).
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
    if (config->blockDimX > 1024) return CUDA_ERROR_INVALID_VALUE;
    SAY("%lu %s (%d %g %lu {%ld %ld}) %lu", N(function), described(config), *(int *)arguments[0],
        *(double *)arguments[1], *(unsigned long *)arguments[2], ((long *)arguments[3])[0], ((long *)arguments[3])[1],
        N(extra));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
    SAY("%lu %d %zu %lu", N(to), byte, size, N(stream));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    SAY("%lu %lu %zu %lu", N(to), N(from), size, N(stream));
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    SAY("%lu %lu %zu %lu", N(to), N(from), size, N(stream));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    SAY("%lu %lu %zu %lu", N(to), N(from), size, N(stream));
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) { SAY("%lu %d", N(stream), mode); }

// The capture on stream 13 is spoilt.
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    if (N(stream) == 13) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    *graph = (CUgraph)40;
    SAY("%lu", N(stream));
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    *count = 6;
    SAY("%lu %lu", N(graph), N(nodes));
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
    *executable = (CUgraphExec)50;
    SAY("%lu %llu", N(graph), flags);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) { SAY("%lu %lu", N(executable), N(stream)); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { SAY("%lu", N(executable)); }
CUresult cuGraphDestroy(CUgraph graph) { SAY("%lu", N(graph)); }
