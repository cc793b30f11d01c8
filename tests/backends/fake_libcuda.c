// Stands in for NVIDIA's driver, under the real cuda-bindings. Its one GPU is of compute capability 9.0,
// has its memory on the host, and knows two kernels by name: the probe's `twice`, and `add`.
// FAKE_CUDA_VERSION sets the driver's version, and FAKE_CUDA_FAIL="function:status" makes one call fail.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int version(void) { return atoi(getenv("FAKE_CUDA_VERSION") ?: "13000"); }

static CUresult status_of(const char *function) {
    const char *failure = getenv("FAKE_CUDA_FAIL") ?: "";
    return strncmp(failure, function, strlen(function)) ? CUDA_SUCCESS : atoi(strchr(failure, ':') + 1);
}

CUresult cuInit(unsigned flags) {
    // The real one has nvidia-modprobe make the device's nodes.
    FILE *node = getenv("FAKE_CUDA_NODE") ? fopen(getenv("FAKE_CUDA_NODE"), "w") : NULL;
    if (node) fclose(node);
    return status_of("cuInit");
}

// NVRTC asks for this, to use the driver's cache.
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDriverGetVersion(int *found) { *found = version(); return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { *count = 1; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { *device = 0; return number ? CUDA_ERROR_INVALID_DEVICE : 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { strncpy(name, "Fake H100", size); return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { *context = (CUcontext)1; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxSynchronize(void) { return status_of("cuCtxSynchronize"); }
CUresult cuGetErrorString(CUresult status, const char **text) { *text = "the driver's words"; return 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (memcmp(image, "\177ELF", 4) && !strstr(image, ".version")) return CUDA_ERROR_INVALID_IMAGE;
    return status_of("cuModuleLoadData");
}

// A function's handle is the number of its parameters, which are all pointers.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)(size_t)(strstr(name, "twice") ? 2 : 3);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
    *offset = 8 * index, *size = 8;
    return index < (size_t)function ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return value > 227 * 1024 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    *address = (CUdeviceptr)malloc(size);
    return status_of("cuMemAlloc");
}

CUresult cuMemFree(CUdeviceptr address) { free((void *)address); return CUDA_SUCCESS; }
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) { memcpy((void *)to, from, size); return 0; }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) { memcpy(to, (void *)from, size); return 0; }

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **parameters, void **extra) {
    if (bx * by * bz > 1024) return CUDA_ERROR_INVALID_VALUE;
    float *a = *(float **)parameters[0], *b = *(float **)parameters[1];
    if ((size_t)function == 2)
        for (int i = 0; i < 4; i++) b[i] = 2 * a[i];
    else
        for (unsigned i = 0; i < gx * gy * gz * bx * by * bz; i++) (*(float **)parameters[2])[i] = a[i] + b[i];
    return CUDA_SUCCESS;
}

#define OFFER(function, since) if (!strcmp(name, #function) && version() >= since) *found = function

CUresult cuGetProcAddress(const char *name, void **found, int wanted, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *result) {
    *found = NULL;
    OFFER(cuInit, 0); OFFER(cuDriverGetVersion, 0); OFFER(cuGetErrorString, 0);
    OFFER(cuDeviceGet, 0); OFFER(cuDeviceGetCount, 0); OFFER(cuDeviceGetName, 0); OFFER(cuDeviceGetAttribute, 0);
    OFFER(cuDevicePrimaryCtxRetain, 0); OFFER(cuCtxSetCurrent, 0); OFFER(cuCtxSynchronize, 0);
    OFFER(cuModuleLoadData, 0); OFFER(cuModuleGetFunction, 0); OFFER(cuFuncSetAttribute, 0);
    OFFER(cuMemAlloc, 0); OFFER(cuMemFree, 0); OFFER(cuMemcpyHtoD, 0); OFFER(cuMemcpyDtoH, 0);
    OFFER(cuLaunchKernel, 0); OFFER(cuFuncGetParamInfo, 12040);
    return CUDA_SUCCESS;
}
