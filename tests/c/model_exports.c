/* A model's functions for ctypes, which cannot see static ones. The host's memory and files are counted. */

#include <stdio.h>
#include <stdlib.h>

int host_held, host_allocations, failing_allocation = -1;

static void *counted(void *thing)
{
    host_held += thing != NULL;
    return thing;
}

static int fails(void) { return host_allocations++ == failing_allocation; }

#define malloc(bytes) (fails() ? NULL : counted(malloc(bytes)))
#define calloc(count, bytes) (fails() ? NULL : counted(calloc(count, bytes)))
#define fopen(path, mode) counted(fopen(path, mode))
#define free(memory) (host_held -= (memory) != NULL, free(memory))
#define fclose(file) (host_held--, fclose(file))

#include "kernels.h"

ptxgen_model model;
const int64_t vocabulary = PTXGEN_MODEL_VOCABULARY, max_context = PTXGEN_MODEL_MAX_CONTEXT;

#define EXPORT(name) void (*c_##name)(void) = (void (*)(void))ptxgen_model_##name;
EXPORT(load)
EXPORT(unload)
EXPORT(reset)
EXPORT(set_sampling)
EXPORT(prefill)
EXPORT(decode)
EXPORT(read_token)
EXPORT(read_logits)
EXPORT(is_stop)
