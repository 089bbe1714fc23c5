/* Choosing an instruction set, and the tables that all of them read. */
#include "backend/cpu/kernels/kernels.h"

#include <math.h>

#include "base/platform.h"

#ifdef MACH_X86
#include <cpuid.h>

static const cpu_kernels *avx2_if_present(void) {
    unsigned eax, ebx, ecx = 0, edx;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx); /* not every compiler has a name for F16C */
    bool present = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C);
    return present ? &avx2_kernels : NULL;
}

static const cpu_kernels *avx_vnni_if_present(void) {
    unsigned eax = 0, ebx, ecx, edx;
    __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx); /* not every compiler has a name for it */
    return avx2_if_present() && (eax & 1U << 4) ? &avx_vnni_kernels : NULL;
}

static const cpu_kernels *avx512_if_present(void) {
    bool present = avx2_if_present() && __builtin_cpu_supports("avx512bw") &&
                   __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                   __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi");
    return present ? &avx512_kernels : NULL;
}
#else
#define avx2_if_present() NULL
#define avx_vnni_if_present() NULL
#define avx512_if_present() NULL
#endif

#ifdef MACH_ARM
#define neon_if_present() (platform_arm_features().dot_product ? &neon_kernels : NULL)
#define i8mm_if_present() (platform_arm_features().i8mm ? &i8mm_kernels : NULL)
#else
#define neon_if_present() NULL
#define i8mm_if_present() NULL
#endif

mach_status cpu_kernels_find(const char *isa, const cpu_kernels **out, mach_err *err) {
    const struct {
        const char *name;
        const char *needs;
        const cpu_kernels *table;
    } best_first[] = {{"avx512", "AVX-512 with VNNI and VBMI", avx512_if_present()},
                      {"avxvnni", "AVX2 with AVX-VNNI", avx_vnni_if_present()},
                      {"avx2", "AVX2 with FMA and F16C", avx2_if_present()},
                      {"i8mm", "NEON with I8MM", i8mm_if_present()},
                      {"neon", "NEON with dot products", neon_if_present()},
                      {"portable", "C", &portable_kernels}};
    for (size_t i = 0; i < COUNT_OF(best_first); i++) {
        *out = best_first[i].table;
        if (isa ? strcmp(isa, best_first[i].name) != 0 : !*out) continue;
        if (*out) return MACH_OK;
        return FAIL(err, MACH_ERR_NOT_FOUND, "this processor lacks %s; leave the instruction set unnamed",
                    best_first[i].needs);
    }
    return FAIL(err, MACH_ERR_NOT_FOUND,
                "there is no instruction set \"%s\"; use avx512, avxvnni, avx2, i8mm, neon or portable", isa);
}

hadamard_kernel *fastest_hadamard(void) {
    const cpu_kernels *best;
    return cpu_kernels_find(NULL, &best, NULL) == MACH_OK ? best->hadamard : portable_kernels.hadamard;
}

static void spine_tables_fill(lattice_tables *t, const int8_t *lattice) {
    for (int entry = 0; entry < SPINE_ENTRIES; entry++, lattice += SPINE_WIDTH) {
        int first = SPINE_ZERO_POINT + lattice[0], second = SPINE_ZERO_POINT + lattice[1];
        int at = entry % 4 * (SPINE_ENTRIES / 4) + entry / 4;
        t->spine_planes[0][at] = (uint8_t)first;
        t->spine_planes[1][at] = (uint8_t)second;
        t->spine_pairs[entry] = (uint16_t)(first | second << 8);
        t->spine_pairs[SPINE_ENTRIES + entry] = (uint16_t)((2 * SPINE_ZERO_POINT - first) | second << 8);
    }
}

static void expert_table_fill(lattice_tables *t, const int8_t *lattice) {
    for (size_t entry = 0; entry < EXPERT_ENTRIES; entry += 2) {
        uint32_t nibbles = 0;
        for (int i = 0; i < EXPERT_WIDTH; i++)
            nibbles |= (uint32_t)(EXPERT_ZERO_POINT + lattice[entry * EXPERT_WIDTH + i])
                       << (i % 4 * 8 + i / 4 * 4);
        t->expert_nibbles[entry / 2] = nibbles;
    }
}

void lattice_tables_add(lattice_tables *t, const codebook *book) {
    if (!book->lattice) return;
    if (book->width == SPINE_WIDTH && !t->spine) {
        t->spine = book;
        spine_tables_fill(t, book->lattice);
    } else if (book->width == EXPERT_WIDTH && !t->expert) {
        t->expert = book;
        expert_table_fill(t, book->lattice);
    }
}

/* The scale is a power of two and the largest integer has 13 bits, so a gamma within a factor of 4 of the
 * largest is kept exactly. A block's sum is at most 256 * 7 * 127 * 8192, which is under 2^31. */
float quantize_gammas(const trellis_matrix *t, int32_t *gammas) {
    int tile_rows = t->m / TILE, tile_cols = t->n / TILE, exponent;
    f16 largest = 0;
    for (int i = 0; i < tile_rows + tile_cols; i++) largest = MAX(largest, t->gamma[i] & 0x7FFF);
    if (!isfinite(f16_to_float(largest))) {
        memset(gammas, 0, (size_t)(tile_rows + tile_cols) * sizeof *gammas);
        return NAN;
    }
    frexpf(f16_to_float(largest), &exponent);
    float inverse_scale = ldexpf(1, 13 - exponent);
    for (int i = 0; i < tile_rows + tile_cols - 1; i++) {
        float gamma = f16_to_float(t->gamma[trellis_wave(i, 0, tile_rows, tile_cols)]) * inverse_scale;
        gammas[i] = (uint16_t)(int16_t)(gamma + copysignf(0.5F, gamma));
    }
    return 1 / inverse_scale;
}
