/* A libcuda.so.1 for one H100 that runs nothing. It refuses what the driver's manual says that the driver refuses,
   and tells `on_launch` of each launch. Triton's own cuda.h checks the prototypes. */
#include <stdint.h>
#include <string.h>

#include "cuda.h"

#define SHARED_MEMORY 232448
#define REQUIRE(condition) if (!(condition)) return refusal = #condition, CUDA_ERROR_INVALID_VALUE
#define REQUIRE_CONTEXT if (!context) return refusal = "the thread has no context", CUDA_ERROR_INVALID_CONTEXT

/* `geometry` is the grid, the block and the bytes of shared memory. */
void (*on_launch)(const unsigned *geometry, CUstream, CUfunction, void **parameters);

static _Thread_local CUcontext context;
static _Thread_local const char *refusal;
static uintptr_t handles;

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = refusal, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int number) { return *device = number, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *primary, CUdevice device) { return *primary = (CUcontext)1, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *current) { return *current = context, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext current) { return context = current, CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache preference) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

/* Triton links to these, and a launch has no use for them. */
CUresult cuCtxGetDevice(CUdevice *device) { REQUIRE(!"cuCtxGetDevice"); }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { REQUIRE(!"cuCtxGetLimit"); }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { REQUIRE(!"cuCtxSetLimit"); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  *value = which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? SHARED_MEMORY : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  REQUIRE_CONTEXT;
  REQUIRE(memcmp(image, "\177ELF", 4) == 0);
  *module = (CUmodule)++handles;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)++handles;
  return CUDA_SUCCESS;
}

/* The host's memory passes for the card's. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
  REQUIRE(which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
  *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

/* The map holds the arguments, so that two maps are equal only if those were. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  REQUIRE_CONTEXT;
  REQUIRE((uintptr_t)map % 64 == 0 && address && (uintptr_t)address % 16 == 0 && rank >= 1 && rank <= 5);
  uint64_t words[16] = {(uintptr_t)address, rank | type << 4 | swizzle << 12 | fill << 16};
  for (cuuint32_t dim = 0; dim < rank; dim++) {
    uint64_t stride = dim ? strides[dim - 1] : 0;
    REQUIRE(shape[dim] >= 1 && shape[dim] <= 1ULL << 32 && box[dim] >= 1 && box[dim] <= 256);
    REQUIRE(stride % 16 == 0 && stride < 1ULL << 40);
    words[2 + 2 * dim] = shape[dim] << 16 | box[dim];
    words[3 + 2 * dim] = stride;
  }
  memcpy(map, words, sizeof words);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **parameters, void **extra) {
  REQUIRE_CONTEXT;
  REQUIRE(function && launch->gridDimX < 1U << 31 && launch->gridDimY <= 65535 && launch->gridDimZ <= 65535);
  REQUIRE(launch->blockDimX * launch->blockDimY * launch->blockDimZ <= 1024 && launch->sharedMemBytes <= SHARED_MEMORY);
  unsigned geometry[] = {launch->gridDimX,  launch->gridDimY,  launch->gridDimZ,      launch->blockDimX,
                         launch->blockDimY, launch->blockDimZ, launch->sharedMemBytes};
  on_launch(geometry, launch->hStream, function, parameters);
  return CUDA_SUCCESS;
}
