/* Copies vectors to the device, and works out a fused matrix's shape for the driver to load it. */
#include "backend/gpu/loader.h"

#include <stdarg.h>
#include <stdio.h>

void gpu_refuse(gpu_loader *l, const char *what, ...) {
    if (l->arena->error.status != MACH_OK) return;
    char text[128];
    va_list args;
    va_start(args, what);
    vsnprintf(text, sizeof text, what, args);
    va_end(args);
    error_set(&l->arena->error, MACH_ERR_UNSUPPORTED, "the %s back end takes no %s; use the CPU",
              l->arena->gpu->caps.api, text);
}

gpu_ptr gpu_load_vector(gpu_loader *l, const void *words, size_t count) {
    size_t padded_bytes = ROUND_UP(count, PAD_VALUES) * sizeof(uint32_t);
    gpu_ptr at = words ? gpu_arena_alloc(l->arena, 1, padded_bytes) : 0;
    if (at && gpu_loader_writes(l)) {
        void *staged = memset(gpu_stage(l->arena->gpu, at, padded_bytes), 0, padded_bytes);
        memcpy(staged, words, count * sizeof(uint32_t));
    }
    return at;
}

gpu_ptr gpu_load_codebook(gpu_loader *l, const codebook *book, gpu_table_entry *spine_entry,
                          gpu_table_entry *expert_entry) {
    int i = 0;
    while (i < MAX_CODEBOOKS && l->codebooks[i].host && l->codebooks[i].host != book) i++;
    if (i == MAX_CODEBOOKS) {
        gpu_refuse(l, "model with so many codebooks");
        return 0;
    }
    if (!book->lattice) {
        gpu_refuse(l, "codebook that is not an integer lattice");
        return 0;
    }
    if (l->codebooks[i].host) return l->codebooks[i].table;

    bool spine = book->words == SPINE_WORDS;
    uint32_t count = spine ? 2 * SPINE_ENTRIES : EXPERT_ENTRIES / 2;
    gpu_ptr at = gpu_arena_alloc(l->arena, count, sizeof(uint32_t));
    l->codebooks[i].host = book;
    l->codebooks[i].table = at;
    if (!gpu_loader_writes(l)) return at;
    uint32_t *table = gpu_stage(l->arena->gpu, at, count * sizeof *table);
    for (uint32_t k = 0; k < count; k++) table[k] = spine ? spine_entry(book, k) : expert_entry(book, k);
    return at;
}

static uint format_of(const matrix *w) {
    static const uint plain[] = {
        [FLOAT_F32] = FORMAT_F32, [FLOAT_F16] = FORMAT_F16, [FLOAT_BF16] = FORMAT_BF16};
    if (w->format == MATRIX_TRELLIS)
        return w->trellis.book->words == SPINE_WORDS ? FORMAT_SPINE : FORMAT_EXPERT;
    if (matrix_is_quantized(w)) return w->format == MATRIX_W8 ? FORMAT_W8 : FORMAT_W4;
    return w->format == MATRIX_INT5 ? FORMAT_INT5 : plain[w->plain.type];
}

static uint padded_out_dim(const matrix *w) {
    return w->format == MATRIX_TRELLIS ? w->trellis.m : ROUND_UP(w->rows, PAD_VALUES);
}

static bool is_present(const matrix *w) {
    return w && w->format != MATRIX_ABSENT;
}

/* Plain parts keep their type, unless they differ in it or their rows need padding. Then they become FP32. */
static fused_matrix fused_shape(gpu_loader *l, const matrix *const *parts) {
    const matrix *first = parts[0];
    bool trellis = first->format == MATRIX_TRELLIS;
    uint format = format_of(first), count = 0;
    const int max_rotation = l->arena->gpu->caps.max_rotation_dim;
    fused_matrix fused = {.in_dim = trellis ? first->trellis.n : ROUND_UP(first->cols, PAD_VALUES),
                          .first_out_dim = padded_out_dim(first),
                          .other_out_dim = is_present(parts[1]) ? padded_out_dim(parts[1]) : 0};
    for (const matrix *w; is_present(w = parts[count]); count++) {
        if (w->format != first->format || padded_out_dim(w) != part_out_dim(fused, count) ||
            (trellis && (w->trellis.book != first->trellis.book || w->trellis.n != first->trellis.n)))
            gpu_refuse(l, "matrices that read one input in different formats");
        else if (format_of(w) != format || (!trellis && w->cols % PAD_VALUES))
            format = FORMAT_F32;
        if (trellis && MAX(hadamard_block(w->trellis.m), hadamard_block(w->trellis.n)) > max_rotation)
            gpu_refuse(l, "rotation of more than %d values", max_rotation);
    }
    if (format == FORMAT_EXPERT && first->trellis.n > max_rotation) /* gammas times sums must fit 32 bits */
        gpu_refuse(l, "experts of 1.5 bits that are wider than %d", max_rotation);
    fused.kind = format + 256 * count;
    return fused;
}

gpu_matrix gpu_load_experts(gpu_loader *l, const matrix *const *parts, int experts, size_t stride) {
    if (!is_present(parts[0])) return (gpu_matrix){0};
    gpu_matrix m = {.w = fused_shape(l, parts)};
    l->arena->gpu->driver->load_matrix(l, &m, parts, experts, stride);
    return m;
}
