#ifndef PTXGEN_LAUNCHER_1
#define PTXGEN_LAUNCHER_1

#include <cuda.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if CUDA_VERSION < 12000
#error "These kernels need the cuda.h of CUDA 12.0 or later."
#endif

/* PDL (programmatic dependent launch): a buffer marked "read early" is read before griddepcontrol.wait, when
 * the writes of any earlier kernel in the stream may still be in flight, however many launches ago it was.
 * After a kernel writes such a buffer, synchronize the stream before the launch that reads it. */

#define PTXGEN_TRY(call)                             \
    do {                                             \
        CUresult status = (call);                    \
        if (status != CUDA_SUCCESS) return status;   \
    } while (0)

/* What the manifest says of one launch, apart from its grid. `cluster` is all zeros without clusters. */
typedef struct {
    const char *entry;
    unsigned block[3], cluster[3], shared_bytes;
    int dependent, cooperative;
} ptxgen_launch;

/* One launch's function, loaded on one GPU, with that GPU's SM count and how many clusters (or CTAs) fit on it. */
typedef struct {
    const ptxgen_launch *launch;
    CUfunction function;
    int multiprocessors, resident_clusters;
} ptxgen_entry;

/* Division rounds down. Dividing by 0 gives 0, which makes an empty grid that is not launched. */
static inline int64_t ptxgen_div(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }
static inline int64_t ptxgen_ceil_div(int64_t a, int64_t b) { return -ptxgen_div(-a, b); }
static inline int64_t ptxgen_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t ptxgen_max(int64_t a, int64_t b) { return a > b ? a : b; }

/* `attributes` needs room for two. The cluster attribute, if there is one, comes first. */
static inline CUlaunchConfig ptxgen_configure(
    const ptxgen_launch *launch, const unsigned grid[3], CUstream stream, CUlaunchAttribute *attributes)
{
    CUlaunchConfig config;
    CUlaunchAttribute *next = attributes;
    memset(&config, 0, sizeof config);
    memset(attributes, 0, 2 * sizeof *attributes);
    if (launch->cluster[0]) {
        next->id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        next->value.clusterDim.x = launch->cluster[0];
        next->value.clusterDim.y = launch->cluster[1];
        next++->value.clusterDim.z = launch->cluster[2];
    }
    if (launch->cooperative) {
        next->id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
        next++->value.cooperative = 1;
    } else if (launch->dependent) {
        next->id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        next++->value.programmaticStreamSerializationAllowed = 1;
    }
    config.gridDimX = grid[0];
    config.gridDimY = grid[1];
    config.gridDimZ = grid[2];
    config.blockDimX = launch->block[0];
    config.blockDimY = launch->block[1];
    config.blockDimZ = launch->block[2];
    config.sharedMemBytes = launch->shared_bytes;
    config.hStream = stream;
    config.attrs = attributes;
    config.numAttrs = (unsigned)(next - attributes);
    return config;
}

static inline CUresult ptxgen_prepare(ptxgen_entry *entry, CUmodule module, const ptxgen_launch *launch)
{
    CUdevice device;
    CUfunction function;
    int threads = (int)(launch->block[0] * launch->block[1] * launch->block[2]), blocks;
    PTXGEN_TRY(cuCtxGetDevice(&device));
    PTXGEN_TRY(cuDeviceGetAttribute(&entry->multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    PTXGEN_TRY(cuModuleGetFunction(&function, module, launch->entry));
    entry->launch = launch;
    entry->function = function;
    if (launch->shared_bytes > 48 * 1024) {
        int bytes = (int)launch->shared_bytes;
        PTXGEN_TRY(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes));
        PTXGEN_TRY(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100));
    }
    if (launch->cluster[0]) {
        CUlaunchAttribute attributes[2];
        CUlaunchConfig config = ptxgen_configure(launch, launch->cluster, NULL, attributes);
        config.numAttrs = 1;
        return cuOccupancyMaxActiveClusters(&entry->resident_clusters, function, &config);
    }
    PTXGEN_TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, threads, launch->shared_bytes));
    entry->resident_clusters = blocks * entry->multiprocessors;
    return CUDA_SUCCESS;
}

static inline CUresult ptxgen_load(
    CUmodule *module, const void *image, ptxgen_entry *entries, const ptxgen_launch *launches, int count)
{
    CUresult result = CUDA_SUCCESS;
    PTXGEN_TRY(cuModuleLoadData(module, image));
    for (int i = 0; i < count && result == CUDA_SUCCESS; i++) {
        result = ptxgen_prepare(&entries[i], *module, &launches[i]);
    }
    if (result != CUDA_SUCCESS) cuModuleUnload(*module);
    return result;
}

static inline CUresult ptxgen_map(
    CUtensorMap *map, CUdeviceptr buffer, CUtensorMapDataType type, CUtensorMapSwizzle swizzle, unsigned rank,
    const int64_t *dims, const int64_t *strides, const cuuint32_t *box)
{
    const cuuint32_t ones[5] = {1, 1, 1, 1, 1};
    cuuint64_t extents[5], steps[5] = {0};
    memset(map, 0, sizeof *map);
    for (unsigned axis = 0; axis < rank; axis++) {
        if (dims[axis] == 0) return CUDA_SUCCESS; /* The driver cannot encode an empty tensor. */
        extents[axis] = (cuuint64_t)dims[axis];
        if (axis > 0) steps[axis - 1] = (cuuint64_t)strides[axis];
    }
    return cuTensorMapEncodeTiled(
        map, type, rank, (void *)(uintptr_t)buffer, extents, steps, box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static inline CUresult ptxgen_run(
    const ptxgen_entry *entry, int64_t x, int64_t y, int64_t z, CUstream stream, void **arguments)
{
    const unsigned grid[3] = {(unsigned)x, (unsigned)y, (unsigned)z};
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = ptxgen_configure(entry->launch, grid, stream, attributes);
    if (x == 0 || y == 0 || z == 0) return CUDA_SUCCESS;
    if (grid[0] != x || grid[1] != y || grid[2] != z) return CUDA_ERROR_INVALID_VALUE;
    return cuLaunchKernelEx(&config, entry->function, arguments, NULL);
}

#endif
