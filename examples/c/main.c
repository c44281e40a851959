/* A Q4_K GEMV and a Hopper GEMM, with no Python and no library but the driver.
 * docs/guides/c.md says how to build it. */

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

#define CHECK(call) check((call), #call)

/* The sizes of kernels.yaml. The GEMM takes any number of rows up to the `m` there. */
enum { GEMV_K = 1024, GEMV_N = 96, GEMM_M = 200, GEMM_N = 256, GEMM_K = 128 };

/* 256 weights, as GGUF stores them. */
typedef struct {
    uint16_t d, dmin;
    uint8_t scales[12], codes[128];
} Q4KBlock;

static void check(CUresult result, const char *call)
{
    if (result == CUDA_SUCCESS) return;
    fprintf(stderr, "%s failed with CUDA error %d\n", call, (int)result);
    exit(1);
}

static CUdeviceptr upload(const void *data, size_t bytes)
{
    CUdeviceptr address;
    CHECK(cuMemAlloc(&address, bytes));
    CHECK(cuMemcpyHtoD(address, data, bytes));
    return address;
}

static float random_float(void) { return (float)(2.0 * rand() / RAND_MAX - 1); }

/* Of a positive, normal f16. */
static double from_f16(uint16_t bits) { return ldexp(1024 + (bits & 1023), (bits >> 10) - 25); }

static float from_bf16(uint16_t bits)
{
    uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
}

static uint16_t random_bf16(void)
{
    float value = random_float();
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    return (uint16_t)(wide >> 16);
}

/* Each group of 32 weights has a 6-bit scale and a 6-bit minimum. Two groups share 32 bytes of codes. */
static double q4k_weight(const Q4KBlock *block, int index)
{
    const uint8_t *packed = block->scales;
    int group = index / 32;
    int scale = group < 4 ? packed[group] & 63 : (packed[group + 4] & 15) | (packed[group - 4] >> 6 << 4);
    int minimum = group < 4 ? packed[group + 4] & 63 : (packed[group + 4] >> 4) | (packed[group] >> 6 << 4);
    int code = (block->codes[group / 2 * 32 + index % 32] >> (group % 2 * 4)) & 15;
    return from_f16(block->d) * scale * code - from_f16(block->dmin) * minimum;
}

static int is_right(const char *name, const float *result, const double *expected, int count, double limit)
{
    double difference = 0, size = 0;
    for (int i = 0; i < count; i++) {
        difference += (result[i] - expected[i]) * (result[i] - expected[i]);
        size += expected[i] * expected[i];
    }
    double error = sqrt(difference / size);
    printf("%s: error %.1e, %s\n", name, error, error <= limit ? "ok" : "WRONG");
    return error <= limit;
}

static int run_gemv(void)
{
    static Q4KBlock w[GEMV_N][GEMV_K / 256];
    static float x[GEMV_K], y[GEMV_N];
    static double expected[GEMV_N];
    for (size_t i = 0; i < sizeof w; i++) ((uint8_t *)w)[i] = (uint8_t)rand();
    for (int i = 0; i < GEMV_K; i++) x[i] = random_float();
    for (int row = 0; row < GEMV_N; row++) {
        for (int i = 0; i < GEMV_K / 256; i++) {
            w[row][i].d = (uint16_t)(0x1400 + rand() % 1024); /* from 0.001 to 0.002 */
            w[row][i].dmin = (uint16_t)(0x1400 + rand() % 1024);
        }
        for (int i = 0; i < GEMV_K; i++) expected[row] += q4k_weight(&w[row][i / 256], i % 256) * x[i];
    }

    ptxgen_gemv_sm_80 gemv;
    CUdeviceptr x_there = upload(x, sizeof x), w_there = upload(w, sizeof w), y_there = upload(y, sizeof y);
    CHECK(ptxgen_gemv_sm_80_load(&gemv, NULL));
    CHECK(ptxgen_gemv_sm_80_launch(&gemv, x_there, w_there, y_there, NULL));
    CHECK(cuMemcpyDtoH(y, y_there, sizeof y));
    CHECK(ptxgen_gemv_sm_80_unload(&gemv));
    return is_right("Q4_K GEMV", y, expected, GEMV_N, 2e-3);
}

static int run_gemm(void)
{
    static uint16_t a[GEMM_M * GEMM_K], b[GEMM_K * GEMM_N];
    static float c[GEMM_M * GEMM_N];
    static double expected[GEMM_M * GEMM_N];
    for (int i = 0; i < GEMM_M * GEMM_K; i++) a[i] = random_bf16();
    for (int i = 0; i < GEMM_K * GEMM_N; i++) b[i] = random_bf16();
    for (int i = 0; i < GEMM_M * GEMM_N; i++) {
        for (int k = 0; k < GEMM_K; k++) {
            expected[i] += (double)from_bf16(a[i / GEMM_N * GEMM_K + k]) * from_bf16(b[k * GEMM_N + i % GEMM_N]);
        }
    }

    ptxgen_gemm_sm_90a gemm;
    CUdeviceptr a_there = upload(a, sizeof a), b_there = upload(b, sizeof b), c_there = upload(c, sizeof c);
    CHECK(ptxgen_gemm_sm_90a_load(&gemm, NULL));
    CHECK(ptxgen_gemm_sm_90a_launch(&gemm, GEMM_M, a_there, b_there, c_there, NULL));
    CHECK(cuMemcpyDtoH(c, c_there, sizeof c));
    CHECK(ptxgen_gemm_sm_90a_unload(&gemm));
    return is_right("Hopper GEMM", c, expected, GEMM_M * GEMM_N, 1e-5);
}

int main(void)
{
    CUdevice device;
    CUcontext context;
    int major;
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));

    int ok = run_gemv();
    if (major == 9) {
        ok &= run_gemm();
    } else {
        printf("Hopper GEMM: skipped on this GPU\n");
    }
    return !ok;
}
