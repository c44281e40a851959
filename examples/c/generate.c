/* Runs a GGUF model with no Python and no library but the driver. docs/guides/c.md says how to build it.
 * It takes the prompt's token ids, and prints the ids that `ptxgen generate` would turn into text. */

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "kernels.h"

static const char usage[] =
    "usage: generate MODEL.gguf [-n N] [--temperature T] [--top-k K] [--top-p P] [--seed N] [--cubins DIR] "
    "TOKEN...\n";

typedef struct {
    const char *path, *cubins;
    int64_t count, top_k, seed;
    float temperature, top_p;
    int32_t *prompt;
    int64_t prompt_length;
} Options;

static int parse_integer(const char *text, int64_t min, int64_t max, int64_t *value)
{
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    if (end != text && !*end && !errno && *value >= min && *value <= max) return 1;
    fprintf(stderr, "'%s' is not an integer from %lld to %lld.\n", text, (long long)min, (long long)max);
    return 0;
}

static int parse_float(const char *text, float *value)
{
    char *end;
    *value = strtof(text, &end);
    if (end != text && !*end) return 1;
    fprintf(stderr, "'%s' is not a number.\n", text);
    return 0;
}

static int parse_option(Options *options, const char *name, const char *value)
{
    if (!strcmp(name, "-n")) return parse_integer(value, 1, INT32_MAX, &options->count);
    if (!strcmp(name, "--temperature")) return parse_float(value, &options->temperature);
    if (!strcmp(name, "--top-k")) return parse_integer(value, 0, INT32_MAX, &options->top_k);
    if (!strcmp(name, "--top-p")) return parse_float(value, &options->top_p);
    if (!strcmp(name, "--seed")) return parse_integer(value, 0, INT64_MAX, &options->seed);
    if (!strcmp(name, "--cubins")) {
        options->cubins = value;
        return 1;
    }
    fprintf(stderr, "there is no option %s.\n", name);
    return 0;
}

static int parse(Options *options, int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        int64_t token;
        if (argv[i][0] == '-') {
            if (i + 1 == argc || !parse_option(options, argv[i], argv[i + 1])) return 0;
            i++;
        } else if (!options->path) {
            options->path = argv[i];
        } else if (parse_integer(argv[i], 0, PTXGEN_MODEL_VOCABULARY - 1, &token)) {
            options->prompt[options->prompt_length++] = (int32_t)token;
        } else {
            return 0;
        }
    }
    return options->prompt_length > 0;
}

static double seconds(void)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static CUresult generate(ptxgen_model *model, const Options *options)
{
    int64_t length = options->prompt_length, steps = 0;
    int32_t token;
    double start = seconds(), first = start, last = start;
    PTXGEN_TRY(ptxgen_model_set_sampling(
        model, options->temperature, (int32_t)options->top_k, options->top_p, options->seed));
    PTXGEN_TRY(ptxgen_model_prefill(model, options->prompt, (size_t)(length - 1)));
    PTXGEN_TRY(ptxgen_model_decode(model, options->prompt[length - 1]));
    for (int more = 1; more;) {
        PTXGEN_TRY(ptxgen_model_read_token(model, &token));
        last = seconds();
        if (++steps == 1) first = last;
        if (ptxgen_model_is_stop(token)) break;
        /* The next step is enqueued first, so that the GPU works while the host deals with this token. */
        more = steps < options->count && model->position < model->context;
        if (more) PTXGEN_TRY(ptxgen_model_decode(model, token));
        printf("%d\n", (int)token);
        fflush(stdout);
    }
    fprintf(stderr, "prefill at %.1f tokens/s", (double)length / (first - start));
    if (steps > 1) fprintf(stderr, ", decode at %.1f tokens/s", (double)(steps - 1) / (last - first));
    fprintf(stderr, "\n");
    return CUDA_SUCCESS;
}

static int run_model(const Options *options)
{
    ptxgen_model model;
    int64_t context = options->prompt_length + options->count;
    if (options->prompt_length > PTXGEN_MODEL_MAX_CONTEXT) {
        fprintf(
            stderr, "the prompt has %lld tokens, but this model's context holds %lld.\n",
            (long long)options->prompt_length, (long long)PTXGEN_MODEL_MAX_CONTEXT);
        return 1;
    }
    if (context > PTXGEN_MODEL_MAX_CONTEXT) context = PTXGEN_MODEL_MAX_CONTEXT;
    CUresult result = ptxgen_model_load(&model, options->path, context, options->cubins);
    if (result == CUDA_SUCCESS) result = generate(&model, options);
    if (result != CUDA_SUCCESS) fprintf(stderr, "%s\n", model.error);
    ptxgen_model_unload(&model);
    return result != CUDA_SUCCESS;
}

static int run_on_first_gpu(const Options *options)
{
    CUdevice device = 0;
    CUcontext context;
    int status = 1;
    CUresult result = cuInit(0);
    if (result == CUDA_SUCCESS) result = cuDeviceGet(&device, 0);
    if (result == CUDA_SUCCESS) result = cuDevicePrimaryCtxRetain(&context, device);
    if (result == CUDA_SUCCESS) {
        result = cuCtxSetCurrent(context);
        if (result == CUDA_SUCCESS) status = run_model(options);
        cuDevicePrimaryCtxRelease(device);
    }
    if (result != CUDA_SUCCESS) fprintf(stderr, "no GPU can be used: CUDA error %d.\n", (int)result);
    return status;
}

int main(int argc, char **argv)
{
    Options options = {NULL, NULL, 256, 0, 0, 0, 1, (int32_t *)calloc((size_t)argc, sizeof(int32_t)), 0};
    int status = 2;
    if (!options.prompt) {
        perror("generate");
    } else if (parse(&options, argc, argv)) {
        status = run_on_first_gpu(&options);
    } else {
        fputs(usage, stderr);
    }
    free(options.prompt);
    return status;
}
