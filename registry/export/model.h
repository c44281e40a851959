#ifndef PTXGEN_MODEL_1
#define PTXGEN_MODEL_1

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* A whole model, for one sequence. Only the names that start with ptxgen_model or PTXGEN_MODEL are for
 * programs to use. Each function that fails says why in the model's `error`. */

/* ---- The plan: tables and steps that follow the kernels in this header. ---- */

/* A tensor or a constant. It lies in the GGUF file, unless the header has its `values`. */
typedef struct {
    const char *name;
    int64_t offset, bytes;
    uint32_t crc; /* of its first PTXGEN_PLAN_SAMPLE_BYTES in the file */
    const uint32_t *values;
} ptxgen_plan_weight;

/* Activations, a cache or a workspace. */
typedef struct {
    const char *name;
    int zeroed;
    size_t state_bytes; /* its size, if each sequence needs it to start as zeros */
} ptxgen_plan_buffer;

/* One kernel. The offsets are into its target's struct of kernels, and `cubin` is NULL without --cubin. */
typedef struct {
    const char *id;
    CUresult (*load)(void *kernels, const void *image);
    size_t module_offset, entries_offset;
    int entry_count;
    const char *cubin;
    size_t cubin_bytes;
    uint32_t cubin_crc;
} ptxgen_plan_kernel;

typedef CUresult ptxgen_plan_steps(
    const void *kernels, const CUdeviceptr *weights, const CUdeviceptr *buffers, int64_t rows, int64_t context,
    CUstream stream);

/* The plan for the GPUs of compute capability `sm`, and for later ones if it is `portable`. */
typedef struct {
    const char *name;
    int sm, portable;
    const ptxgen_plan_kernel *kernels;
    size_t kernel_count, kernels_bytes;
    const ptxgen_plan_buffer *buffers;
    size_t buffer_count;
    void (*sizes)(const void *kernels, int64_t rows, int64_t context, int64_t *bytes); /* only raises them */
    ptxgen_plan_steps *prefill, *decode;
} ptxgen_plan_target;

typedef struct {
    const char *name, *target_names;
    int64_t vocabulary, max_context, chunk;
    int64_t file_bytes, metadata_bytes;
    uint32_t metadata_crc;
    const ptxgen_plan_weight *weights;
    size_t weight_count;
    const ptxgen_plan_target *targets; /* the best first */
    size_t target_count;
    const int32_t *stop_tokens; /* up to a -1 */
} ptxgen_plan;

/* The buffers that the host writes or reads come first in every plan. */
enum {
    PTXGEN_PLAN_TOKENS, PTXGEN_PLAN_POSITIONS, PTXGEN_PLAN_OFFSETS, PTXGEN_PLAN_LENGTH, PTXGEN_PLAN_TEMPERATURE,
    PTXGEN_PLAN_TOP_K, PTXGEN_PLAN_TOP_P, PTXGEN_PLAN_SEED, PTXGEN_PLAN_LOGITS
};

enum { PTXGEN_PLAN_SAMPLE_BYTES = 4096, PTXGEN_PLAN_STAGING_BYTES = 8 << 20, PTXGEN_PLAN_ALIGNMENT = 256 };

static inline const ptxgen_plan *ptxgen_plan_get(void);

/* A program may read the first three members. */
typedef struct {
    char error[512];  /* why the last call that failed did so */
    int64_t context;  /* how many tokens the KV cache has room for */
    int64_t position; /* how many it holds */

    const ptxgen_plan_target *target;
    void *kernels;
    size_t kernels_loaded;
    CUdeviceptr weight_pool, *weights, *buffers;
    int32_t *positions; /* a chunk's, on the host */
    CUstream stream;
    CUgraphExec decode;
    int decoded;     /* whether the last step was a decode, so that there are logits and a token to read */
    int32_t sampled; /* that token once it has been read, and else -1 */
} ptxgen_model;

/* ---- Errors. ---- */

#ifdef __GNUC__
__attribute__((format(printf, 3, 4)))
#endif
static inline CUresult ptxgen_plan_fail(ptxgen_model *model, CUresult result, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(model->error, sizeof model->error, format, arguments);
    va_end(arguments);
    return result;
}

static inline const char *ptxgen_plan_reason(CUresult result)
{
    const char *reason;
    return cuGetErrorString(result, &reason) == CUDA_SUCCESS ? reason : "unknown error";
}

static inline CUresult ptxgen_plan_check(ptxgen_model *model, const char *action, CUresult result)
{
    if (result == CUDA_SUCCESS) return result;
    return ptxgen_plan_fail(model, result, "cannot %s: %s.", action, ptxgen_plan_reason(result));
}

static inline CUresult ptxgen_plan_no_host_memory(ptxgen_model *model)
{
    ptxgen_plan_fail(model, CUDA_ERROR_OUT_OF_MEMORY, "cannot load the model: the host is out of memory.");
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static inline CUresult ptxgen_plan_check_loaded(ptxgen_model *model)
{
    if (model->decode) return CUDA_SUCCESS;
    return ptxgen_plan_fail(model, CUDA_ERROR_INVALID_HANDLE, "the model is not loaded.");
}

/* ---- Copies. Each waits for the stream, so that the caller may reuse or read the host's memory. ---- */

static inline CUresult ptxgen_plan_write(ptxgen_model *model, CUdeviceptr to, const void *from, size_t bytes)
{
    PTXGEN_TRY(ptxgen_plan_check(model, "copy to the GPU", cuMemcpyHtoDAsync(to, from, bytes, model->stream)));
    return ptxgen_plan_check(model, "finish the GPU's work", cuStreamSynchronize(model->stream));
}

static inline CUresult ptxgen_plan_read(ptxgen_model *model, void *to, CUdeviceptr from, size_t bytes)
{
    PTXGEN_TRY(ptxgen_plan_check(model, "copy from the GPU", cuMemcpyDtoHAsync(to, from, bytes, model->stream)));
    return ptxgen_plan_check(model, "finish the GPU's work", cuStreamSynchronize(model->stream));
}

/* ---- Files. The plan has each tensor's offset, so the GGUF file is recognised and never parsed. ---- */

typedef struct {
    const char *path;
    FILE *handle;
    unsigned char *staging; /* PTXGEN_PLAN_STAGING_BYTES */
} ptxgen_plan_file;

/* The CRC-32 of zlib, carried on from `crc`. */
static inline uint32_t ptxgen_plan_crc(uint32_t crc, const unsigned char *data, size_t bytes)
{
    uint32_t table[256];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int bit = 0; bit < 8; bit++) remainder = (remainder >> 1) ^ (remainder & 1 ? 0xEDB88320u : 0);
        table[byte] = remainder;
    }
    crc = ~crc;
    for (size_t i = 0; i < bytes; i++) crc = (crc >> 8) ^ table[(crc ^ data[i]) & 255];
    return ~crc;
}

static inline CUresult ptxgen_plan_unreadable(ptxgen_model *model, const char *path)
{
    CUresult result = errno == ENOENT ? CUDA_ERROR_FILE_NOT_FOUND : CUDA_ERROR_OPERATING_SYSTEM;
    return ptxgen_plan_fail(model, result, "cannot read %.200s: %s.", path, strerror(errno));
}

/* Fill the staging buffer from `offset`. If the file ends first, it gets the `complaint`. */
static inline CUresult ptxgen_plan_stage(
    ptxgen_model *model, const ptxgen_plan_file *file, int64_t offset, size_t bytes, const char *complaint)
{
#ifdef _WIN32 /* where a long has 32 bits */
    if (_fseeki64(file->handle, offset, SEEK_SET)) return ptxgen_plan_unreadable(model, file->path);
#else
    if (fseek(file->handle, offset, SEEK_SET)) return ptxgen_plan_unreadable(model, file->path);
#endif
    if (fread(file->staging, 1, bytes, file->handle) == bytes) return CUDA_SUCCESS;
    if (ferror(file->handle)) return ptxgen_plan_unreadable(model, file->path);
    return ptxgen_plan_fail(model, CUDA_ERROR_INVALID_IMAGE, "%.200s %s.", file->path, complaint);
}

static inline CUresult ptxgen_plan_other_file(
    ptxgen_model *model, const ptxgen_plan_file *file, const char *difference)
{
    return ptxgen_plan_fail(
        model, CUDA_ERROR_INVALID_IMAGE,
        "%.200s is not the file of %.80s that this header was made for: its %.80s differs. Emit the header again.",
        file->path, ptxgen_plan_get()->name, difference);
}

static inline CUresult ptxgen_plan_check_file(ptxgen_model *model, const ptxgen_plan_file *file)
{
    const ptxgen_plan *plan = ptxgen_plan_get();
    const char *truncated = "is truncated. Download it again";
    const char *too_short = "is truncated, or is not the file that this header was made for";
    uint32_t crc = 0;
    PTXGEN_TRY(ptxgen_plan_stage(model, file, 0, 4, "is not a GGUF file"));
    if (memcmp(file->staging, "GGUF", 4) != 0) {
        return ptxgen_plan_fail(model, CUDA_ERROR_INVALID_IMAGE, "%.200s is not a GGUF file.", file->path);
    }
    for (int64_t done = 0; done < plan->metadata_bytes; done += PTXGEN_PLAN_STAGING_BYTES) {
        size_t bytes = (size_t)ptxgen_min(plan->metadata_bytes - done, PTXGEN_PLAN_STAGING_BYTES);
        PTXGEN_TRY(ptxgen_plan_stage(model, file, done, bytes, too_short));
        crc = ptxgen_plan_crc(crc, file->staging, bytes);
    }
    if (crc != plan->metadata_crc) return ptxgen_plan_other_file(model, file, "metadata");
    PTXGEN_TRY(ptxgen_plan_stage(model, file, plan->file_bytes - 1, 1, truncated));
    for (size_t i = 0; i < plan->weight_count; i++) {
        const ptxgen_plan_weight *weight = &plan->weights[i];
        size_t bytes = (size_t)ptxgen_min(weight->bytes, PTXGEN_PLAN_SAMPLE_BYTES);
        if (weight->values) continue;
        PTXGEN_TRY(ptxgen_plan_stage(model, file, weight->offset, bytes, truncated));
        crc = ptxgen_plan_crc(0, file->staging, bytes);
        if (crc != weight->crc) return ptxgen_plan_other_file(model, file, weight->name);
    }
    return CUDA_SUCCESS;
}

/* The driver trusts a cubin's length and arguments, so only the one emitted with this header may reach it. */
static inline CUresult ptxgen_plan_read_cubin(
    ptxgen_model *model, const ptxgen_plan_kernel *kernel, const char *folder, unsigned char *image)
{
    const char *other = "is not the cubin that was emitted with this header";
    char path[FILENAME_MAX];
    ptxgen_plan_file file = {path, NULL, image};
    if ((size_t)snprintf(path, sizeof path, "%s/%s", folder, kernel->cubin) >= sizeof path) {
        return ptxgen_plan_fail(model, CUDA_ERROR_INVALID_VALUE, "the path of the cubins is too long.");
    }
    if (!(file.handle = fopen(path, "rb"))) return ptxgen_plan_unreadable(model, path);
    CUresult result = ptxgen_plan_stage(model, &file, 0, kernel->cubin_bytes, other);
    fclose(file.handle);
    if (result != CUDA_SUCCESS || ptxgen_plan_crc(0, image, kernel->cubin_bytes) == kernel->cubin_crc) return result;
    return ptxgen_plan_fail(model, CUDA_ERROR_INVALID_IMAGE, "%.200s %s.", path, other);
}

/* ---- Loading. Whatever a step acquires goes into the model at once, where `unload` finds it. ---- */

static inline CUresult ptxgen_plan_get_capability(int *major, int *minor)
{
    CUdevice device;
    PTXGEN_TRY(cuCtxGetDevice(&device));
    PTXGEN_TRY(cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
    return cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
}

static inline CUresult ptxgen_plan_choose_target(ptxgen_model *model)
{
    const ptxgen_plan *plan = ptxgen_plan_get();
    int major = 0, minor = 0;
    PTXGEN_TRY(ptxgen_plan_check(model, "use the current CUDA context", ptxgen_plan_get_capability(&major, &minor)));
    for (size_t i = 0; i < plan->target_count; i++) {
        const ptxgen_plan_target *target = &plan->targets[i];
        if (target->portable ? 10 * major + minor >= target->sm : 10 * major + minor == target->sm) {
            model->target = target;
            return CUDA_SUCCESS;
        }
    }
    return ptxgen_plan_fail(
        model, CUDA_ERROR_NO_BINARY_FOR_GPU,
        "this GPU, of compute capability %d.%d, cannot run %s. Emit the header with its --target.", major, minor,
        plan->target_names);
}

static inline CUresult ptxgen_plan_load_kernel(
    ptxgen_model *model, const ptxgen_plan_kernel *kernel, const void *image)
{
    const ptxgen_entry *entries = (const ptxgen_entry *)(void *)((char *)model->kernels + kernel->entries_offset);
    CUresult result = kernel->load(model->kernels, image);
    model->kernels_loaded += result == CUDA_SUCCESS;
    /* A persistent kernel that gets no CTA would have an empty grid, and be skipped without a word. */
    for (int i = 0; i < kernel->entry_count && result == CUDA_SUCCESS; i++) {
        if (entries[i].resident_clusters == 0) result = CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
    }
    if (result == CUDA_SUCCESS) return result;
    return ptxgen_plan_fail(
        model, result, "cannot load the %s of %.200s for %s: %s.", image ? "cubin" : "PTX", kernel->id,
        model->target->name, ptxgen_plan_reason(result));
}

static inline CUresult ptxgen_plan_load_cubin(
    ptxgen_model *model, const ptxgen_plan_kernel *kernel, const char *folder)
{
    if (!kernel->cubin) {
        return ptxgen_plan_fail(model, CUDA_ERROR_INVALID_VALUE, "this header was emitted without --cubin.");
    }
    unsigned char *image = (unsigned char *)malloc(kernel->cubin_bytes);
    if (!image) return ptxgen_plan_no_host_memory(model);
    CUresult result = ptxgen_plan_read_cubin(model, kernel, folder, image);
    if (result == CUDA_SUCCESS) result = ptxgen_plan_load_kernel(model, kernel, image);
    free(image);
    return result;
}

static inline CUresult ptxgen_plan_load_kernels(ptxgen_model *model, const char *cubins)
{
    if (!(model->kernels = calloc(1, model->target->kernels_bytes))) return ptxgen_plan_no_host_memory(model);
    for (size_t i = 0; i < model->target->kernel_count; i++) {
        const ptxgen_plan_kernel *kernel = &model->target->kernels[i];
        PTXGEN_TRY(
            cubins ? ptxgen_plan_load_cubin(model, kernel, cubins) : ptxgen_plan_load_kernel(model, kernel, NULL));
    }
    return CUDA_SUCCESS;
}

static inline CUresult ptxgen_plan_allocate_one(CUdeviceptr *address, int64_t bytes)
{
    CUdeviceptr allocated;
    PTXGEN_TRY(cuMemAlloc(&allocated, (size_t)ptxgen_max(bytes, 1))); /* The driver refuses 0 bytes. */
    *address = allocated;
    return CUDA_SUCCESS;
}

/* The weights share one allocation, because the driver pads large ones to 2 MiB. `bytes` is for each buffer. */
static inline CUresult ptxgen_plan_allocate_arrays(ptxgen_model *model, const int64_t *bytes)
{
    const ptxgen_plan *plan = ptxgen_plan_get();
    const ptxgen_plan_target *target = model->target;
    const char *name = "the weights";
    int64_t weight_bytes = 0, buffer_bytes = 0;
    for (size_t i = 0; i < plan->weight_count; i++) {
        model->weights[i] = (CUdeviceptr)weight_bytes;
        weight_bytes += ptxgen_ceil_div(plan->weights[i].bytes, PTXGEN_PLAN_ALIGNMENT) * PTXGEN_PLAN_ALIGNMENT;
    }
    CUresult result = ptxgen_plan_allocate_one(&model->weight_pool, weight_bytes);
    for (size_t i = 0; i < plan->weight_count; i++) model->weights[i] += model->weight_pool;
    for (size_t i = 0; i < target->buffer_count; i++) {
        buffer_bytes += bytes[i];
        if (result != CUDA_SUCCESS) continue; /* The message gives the total. */
        name = target->buffers[i].name;
        result = ptxgen_plan_allocate_one(&model->buffers[i], bytes[i]);
        if (result == CUDA_SUCCESS && target->buffers[i].zeroed && bytes[i] > 0) {
            result = cuMemsetD8Async(model->buffers[i], 0, (size_t)bytes[i], model->stream);
        }
    }
    if (result == CUDA_SUCCESS) return result;
    return ptxgen_plan_fail(
        model, result,
        "cannot allocate %.200s on the GPU: %s. The weights take %.2f GB, and the KV cache and other buffers "
        "%.2f GB for a context of %" PRId64 " tokens.",
        name, ptxgen_plan_reason(result), (double)weight_bytes / 1e9, (double)buffer_bytes / 1e9, model->context);
}

static inline CUresult ptxgen_plan_allocate(ptxgen_model *model)
{
    const ptxgen_plan *plan = ptxgen_plan_get();
    model->weights = (CUdeviceptr *)calloc(plan->weight_count, sizeof *model->weights);
    model->buffers = (CUdeviceptr *)calloc(model->target->buffer_count, sizeof *model->buffers);
    model->positions = (int32_t *)calloc((size_t)plan->chunk, sizeof *model->positions);
    if (!model->weights || !model->buffers || !model->positions) return ptxgen_plan_no_host_memory(model);
    int64_t *bytes = (int64_t *)calloc(model->target->buffer_count, sizeof *bytes);
    if (!bytes) return ptxgen_plan_no_host_memory(model);
    /* Split-K can make a workspace larger for few rows than for a whole chunk. */
    for (int64_t rows = 1; rows <= plan->chunk; rows++) {
        model->target->sizes(model->kernels, rows, model->context, bytes);
    }
    CUresult result = ptxgen_plan_allocate_arrays(model, bytes);
    free(bytes);
    return result;
}

static inline CUresult ptxgen_plan_upload(ptxgen_model *model, const ptxgen_plan_file *file)
{
    const ptxgen_plan *plan = ptxgen_plan_get();
    for (size_t i = 0; i < plan->weight_count; i++) {
        const ptxgen_plan_weight *weight = &plan->weights[i];
        if (weight->values) {
            PTXGEN_TRY(ptxgen_plan_write(model, model->weights[i], weight->values, (size_t)weight->bytes));
            continue;
        }
        for (int64_t done = 0; done < weight->bytes; done += PTXGEN_PLAN_STAGING_BYTES) {
            size_t bytes = (size_t)ptxgen_min(weight->bytes - done, PTXGEN_PLAN_STAGING_BYTES);
            PTXGEN_TRY(ptxgen_plan_stage(model, file, weight->offset + done, bytes, "changed while it was read"));
            PTXGEN_TRY(ptxgen_plan_write(model, model->weights[i] + (CUdeviceptr)done, file->staging, bytes));
        }
    }
    return CUDA_SUCCESS;
}

/* A decode step is one CUDA graph, whose launches keep their PDL edges. */
static inline CUresult ptxgen_plan_capture(ptxgen_model *model)
{
    CUgraph graph;
    CUgraphExec executable;
    PTXGEN_TRY(cuStreamBeginCapture(model->stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    CUresult result =
        model->target->decode(model->kernels, model->weights, model->buffers, 1, model->context, model->stream);
    CUresult ended = cuStreamEndCapture(model->stream, &graph); /* also after a failure, to free the stream */
    if (ended != CUDA_SUCCESS) return result == CUDA_SUCCESS ? ended : result;
    if (result == CUDA_SUCCESS) result = cuGraphInstantiateWithFlags(&executable, graph, 0);
    if (result == CUDA_SUCCESS) model->decode = executable;
    cuGraphDestroy(graph);
    return result;
}

static inline CUresult ptxgen_plan_load(ptxgen_model *model, const ptxgen_plan_file *file, const char *cubins)
{
    CUstream stream;
    PTXGEN_TRY(ptxgen_plan_check_file(model, file));
    PTXGEN_TRY(ptxgen_plan_choose_target(model));
    PTXGEN_TRY(ptxgen_plan_check(model, "create a stream", cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING)));
    model->stream = stream;
    PTXGEN_TRY(ptxgen_plan_load_kernels(model, cubins));
    PTXGEN_TRY(ptxgen_plan_allocate(model));
    PTXGEN_TRY(ptxgen_plan_upload(model, file));
    return ptxgen_plan_check(model, "capture the decode step in a CUDA graph", ptxgen_plan_capture(model));
}

/* ---- Running. ---- */

static inline CUresult ptxgen_plan_check_tokens(ptxgen_model *model, const int32_t *tokens, size_t count)
{
    int64_t vocabulary = ptxgen_plan_get()->vocabulary;
    PTXGEN_TRY(ptxgen_plan_check_loaded(model));
    if (count > (size_t)(model->context - model->position)) {
        return ptxgen_plan_fail(
            model, CUDA_ERROR_INVALID_VALUE, "the context of %" PRId64 " tokens holds %" PRId64
            ", and has no room for %zu more.", model->context, model->position, count);
    }
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] >= 0 && tokens[i] < vocabulary) continue;
        return ptxgen_plan_fail(
            model, CUDA_ERROR_INVALID_VALUE, "token %" PRId32 " is not one of the model's %" PRId64 ".", tokens[i],
            vocabulary);
    }
    return CUDA_SUCCESS;
}

/* Put the next step's tokens on the GPU, and the length that the sequence has with them. */
static inline CUresult ptxgen_plan_write_tokens(ptxgen_model *model, const int32_t *tokens, int64_t rows)
{
    int64_t length = model->position + rows;
    model->decoded = 0;
    model->sampled = -1;
    for (size_t i = 0; model->position == 0 && i < model->target->buffer_count; i++) {
        size_t bytes = model->target->buffers[i].state_bytes;
        if (bytes == 0) continue;
        PTXGEN_TRY(ptxgen_plan_check(model, "clear a state", cuMemsetD8Async(model->buffers[i], 0, bytes, model->stream)));
    }
    PTXGEN_TRY(ptxgen_plan_write(model, model->buffers[PTXGEN_PLAN_TOKENS], tokens, (size_t)rows * sizeof *tokens));
    return ptxgen_plan_write(model, model->buffers[PTXGEN_PLAN_LENGTH], &length, sizeof length);
}

static inline CUresult ptxgen_plan_prefill_chunk(ptxgen_model *model, const int32_t *tokens, int64_t rows)
{
    const CUdeviceptr *buffers = model->buffers;
    const int32_t offsets[2] = {0, (int32_t)rows};
    size_t bytes = (size_t)rows * sizeof *model->positions;
    for (int64_t row = 0; row < rows; row++) model->positions[row] = (int32_t)(model->position + row);
    PTXGEN_TRY(ptxgen_plan_write_tokens(model, tokens, rows));
    PTXGEN_TRY(ptxgen_plan_write(model, buffers[PTXGEN_PLAN_POSITIONS], model->positions, bytes));
    PTXGEN_TRY(ptxgen_plan_write(model, buffers[PTXGEN_PLAN_OFFSETS], offsets, sizeof offsets));
    PTXGEN_TRY(ptxgen_plan_check(
        model, "launch the prefill steps",
        model->target->prefill(model->kernels, model->weights, buffers, rows, model->context, model->stream)));
    model->position += rows;
    return CUDA_SUCCESS;
}

static inline CUresult ptxgen_plan_read_result(ptxgen_model *model, int buffer, void *to, size_t bytes)
{
    PTXGEN_TRY(ptxgen_plan_check_loaded(model));
    if (model->decoded) return ptxgen_plan_read(model, to, model->buffers[buffer], bytes);
    return ptxgen_plan_fail(
        model, CUDA_ERROR_ILLEGAL_STATE, "there is nothing to read until ptxgen_model_decode has added a token.");
}

/* ---- The functions for programs. ---- */

/* Wait for the model's work, and free all that it holds. It keeps its `error`, and may be unloaded again. */
static inline void ptxgen_model_unload(ptxgen_model *model)
{
    const size_t state = offsetof(ptxgen_model, context);
    if (model->stream) cuStreamSynchronize(model->stream);
    if (model->decode) cuGraphExecDestroy(model->decode);
    if (model->weight_pool) cuMemFree(model->weight_pool);
    for (size_t i = 0; model->buffers && i < model->target->buffer_count; i++) {
        if (model->buffers[i]) cuMemFree(model->buffers[i]);
    }
    for (size_t i = 0; i < model->kernels_loaded; i++) {
        cuModuleUnload(*(CUmodule *)(void *)((char *)model->kernels + model->target->kernels[i].module_offset));
    }
    if (model->stream) cuStreamDestroy(model->stream);
    free(model->kernels);
    free(model->weights);
    free(model->buffers);
    free(model->positions);
    memset((char *)model + state, 0, sizeof *model - state);
}

/* How later decode steps sample. A temperature of 0 is greedy; a `top_k` of 0 and a `top_p` of 1 are off. */
static inline CUresult ptxgen_model_set_sampling(
    ptxgen_model *model, float temperature, int32_t top_k, float top_p, int64_t seed)
{
    const CUresult invalid = CUDA_ERROR_INVALID_VALUE;
    PTXGEN_TRY(ptxgen_plan_check_loaded(model));
    if (!(temperature >= 0 && temperature <= 1000)) {
        return ptxgen_plan_fail(model, invalid, "temperature must be from 0 to 1000, not %g.", (double)temperature);
    }
    if (!(top_p >= 0 && top_p <= 1)) {
        return ptxgen_plan_fail(model, invalid, "top_p must be from 0 to 1, not %g.", (double)top_p);
    }
    if (top_k < 0) return ptxgen_plan_fail(model, invalid, "top_k must not be negative.");
    if (seed < 0) return ptxgen_plan_fail(model, invalid, "seed must not be negative.");
    PTXGEN_TRY(ptxgen_plan_write(model, model->buffers[PTXGEN_PLAN_TEMPERATURE], &temperature, sizeof temperature));
    PTXGEN_TRY(ptxgen_plan_write(model, model->buffers[PTXGEN_PLAN_TOP_K], &top_k, sizeof top_k));
    PTXGEN_TRY(ptxgen_plan_write(model, model->buffers[PTXGEN_PLAN_TOP_P], &top_p, sizeof top_p));
    return ptxgen_plan_write(model, model->buffers[PTXGEN_PLAN_SEED], &seed, sizeof seed);
}

/* Start a new sequence. */
static inline CUresult ptxgen_model_reset(ptxgen_model *model)
{
    PTXGEN_TRY(ptxgen_plan_check_loaded(model));
    model->position = 0;
    model->decoded = 0;
    model->sampled = -1;
    return CUDA_SUCCESS;
}

/* Load the GGUF file at `path` into the current CUDA context, with a KV cache for `context` tokens. `cubins`
 * is the folder that --cubin wrote, or NULL for this header's PTX. After a failure the model holds nothing. */
static inline CUresult ptxgen_model_load(ptxgen_model *model, const char *path, int64_t context, const char *cubins)
{
    int64_t max_context = ptxgen_plan_get()->max_context;
    ptxgen_plan_file file = {path, NULL, NULL};
    memset(model, 0, sizeof *model);
    if (!path) return ptxgen_plan_fail(model, CUDA_ERROR_INVALID_VALUE, "the path of the model is NULL.");
    if (context < 1 || context > max_context) {
        return ptxgen_plan_fail(
            model, CUDA_ERROR_INVALID_VALUE, "this model's context holds 1 to %" PRId64 " tokens, not %" PRId64 ".",
            max_context, context);
    }
    if (!(file.handle = fopen(path, "rb"))) return ptxgen_plan_unreadable(model, path);
    model->context = context;
    file.staging = (unsigned char *)malloc(PTXGEN_PLAN_STAGING_BYTES);
    CUresult result = file.staging ? ptxgen_plan_load(model, &file, cubins) : ptxgen_plan_no_host_memory(model);
    free(file.staging);
    fclose(file.handle);
    if (result == CUDA_SUCCESS) result = ptxgen_model_reset(model);
    if (result == CUDA_SUCCESS) result = ptxgen_model_set_sampling(model, 0, 0, 1, 0);
    if (result != CUDA_SUCCESS) ptxgen_model_unload(model);
    return result;
}

/* Add tokens to the KV cache. This gives no logits, so pass a prompt's last token to `ptxgen_model_decode`. */
static inline CUresult ptxgen_model_prefill(ptxgen_model *model, const int32_t *tokens, size_t count)
{
    int64_t chunk = ptxgen_plan_get()->chunk;
    PTXGEN_TRY(ptxgen_plan_check_tokens(model, tokens, count));
    for (int64_t done = 0; done < (int64_t)count; done += chunk) {
        PTXGEN_TRY(ptxgen_plan_prefill_chunk(model, tokens + done, ptxgen_min((int64_t)count - done, chunk)));
    }
    return CUDA_SUCCESS;
}

/* Add one token to the KV cache, and sample the next. This does not wait for the step. */
static inline CUresult ptxgen_model_decode(ptxgen_model *model, int32_t token)
{
    PTXGEN_TRY(ptxgen_plan_check_tokens(model, &token, 1));
    /* Each step leaves its token and the length on the GPU, so to go on with that token takes no copy. */
    if (token != model->sampled) PTXGEN_TRY(ptxgen_plan_write_tokens(model, &token, 1));
    PTXGEN_TRY(ptxgen_plan_check(model, "launch the decode step", cuGraphLaunch(model->decode, model->stream)));
    model->position++;
    model->decoded = 1;
    model->sampled = -1;
    return CUDA_SUCCESS;
}

/* Wait for the last decode step, and give the token that it sampled. */
static inline CUresult ptxgen_model_read_token(ptxgen_model *model, int32_t *token)
{
    PTXGEN_TRY(ptxgen_plan_read_result(model, PTXGEN_PLAN_TOKENS, token, sizeof *token));
    model->sampled = *token;
    return CUDA_SUCCESS;
}

/* Wait for the last decode step, and give its PTXGEN_MODEL_VOCABULARY logits. */
static inline CUresult ptxgen_model_read_logits(ptxgen_model *model, float *logits)
{
    size_t bytes = (size_t)ptxgen_plan_get()->vocabulary * sizeof *logits;
    return ptxgen_plan_read_result(model, PTXGEN_PLAN_LOGITS, logits, bytes);
}

/* Whether the token ends an answer, as EOS does. */
static inline int ptxgen_model_is_stop(int32_t token)
{
    for (const int32_t *stop = ptxgen_plan_get()->stop_tokens; *stop >= 0; stop++) {
        if (*stop == token) return 1;
    }
    return 0;
}

#endif
