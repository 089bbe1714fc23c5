/* From a matrix to its trellis code: rotate it, factor its Hessian, choose the gammas, and run block LDLQ. */
#include "convert/encoder/encoder.h"

#include <math.h>
#include <stdlib.h>

#include "checkpoint/codebook.h"
#include "checkpoint/pack_format.h"
#include "convert/encoder/codebook.h"
#include "convert/encoder/gpu.h"
#include "convert/encoder/ldl.h"
#include "convert/encoder/ldlq.h"
#include "convert/encoder/ring.h"
#include "convert/encoder/rotation.h"
#include "convert/encoder/viterbi.h"

/* Shares of the Hessian's mean diagonal that are added to it. The experts need more: their squared errors are
 * thirty times the spine's, and so is the noise that error feedback adds to a tile. */
static const float SPINE_DAMPING = 0.03F, EXPERT_DAMPING = 0.6F;

static const float MIN_GAMMA = 0.01F, MAX_GAMMA = 100;

int form_padded(trellis_form form, int dimension) {
    return form == FORM_EXPERT ? pack_expert_padded(dimension, true)
                               : pack_padded(dimension, form == FORM_BLOCKS);
}

mach_status codebooks_open(codebooks *out, mach_err *err) {
    *out = (codebooks){0};
    float *spine = arena_alloc(&out->memory, SPINE_ENTRIES, SPINE_WIDTH * sizeof(float));
    float *expert = arena_alloc(&out->memory, EXPERT_ENTRIES, EXPERT_WIDTH * sizeof(float));
    out->shapes = arena_alloc(&out->memory, 1, sizeof *out->shapes);
    if (!spine || !expert || !out->shapes) return FAIL_MEMORY(err);
    codebook_values(spine);
    codebook_shapes(out->shapes);
    shapes_expand(out->shapes, expert);
    out->spine = codebook_of(&spine_code, spine);
    out->expert = codebook_of(&expert_code, expert);
    return viterbi_open(spine, VITERBI_FASTEST, &out->spine_search, err);
}

void codebooks_close(codebooks *c) {
    viterbi_close(c->spine_search);
    arena_free(&c->memory);
}

mach_status encoder_open(const codebooks *books, int threads, bool (*cancelled)(void), encoder *out,
                         mach_err *err) {
    *out = (encoder){.books = books, .cancelled = cancelled};
    return pool_open(threads, &out->threads, err);
}

void encoder_close(encoder *e) {
    free(e->scratch);
    encoder_gpu_close(e->gpu);
    pool_close(e->threads);
}

static bool scratch_reserve(encoder *e, size_t floats) {
    if (floats <= e->scratch_floats) return true;
    free(e->scratch);
    e->scratch = aligned_alloc(CACHE_LINE, floats * sizeof(float));
    e->scratch_floats = e->scratch ? floats : 0;
    return e->scratch != NULL;
}

static f16 *side_store(const rotation_side *s, bool signs, float times, arena *memory) {
    f16 *stored = arena_alloc(memory, (size_t)s->size, sizeof *stored);
    for (int i = 0; stored && i < s->size; i++)
        stored[i] = f16_from_float(signs ? s->scale[i] : side_at(s, i) * times);
    return stored;
}

/* The experts' form has no scalar scale. su and sv each take the square root of the matrix's RMS, since FP16
 * may not hold all of it.
 */
static bool scales_store(const rotation *r, trellis_form form, arena *memory, trellis_matrix *out) {
    float share = form == FORM_EXPERT ? sqrtf(r->rms) : 1;
    out->scale = form == FORM_EXPERT ? 1 : r->rms;
    if (form == FORM_SIGNS) out->scale *= r->left.gain[0] * r->right.gain[0];
    out->su = side_store(&r->right, form == FORM_SIGNS, share, memory);
    out->sv = side_store(&r->left, form == FORM_SIGNS, share, memory);
    return out->su && out->sv;
}

/* Sets each gamma to the root mean square of the tiles that it scales, with the `excess` of their columns,
 * times the gain. */
static void gammas_fit(const ldlq_args *s, const float *excess, f16 *gamma) {
    int tile_rows = s->m / TILE, tile_cols = s->n / TILE;
    for (int i = 0; i < tile_rows + tile_cols; i++)
        gamma[i] = f16_from_float(1); /* trellis_wave skips one entry */
    for (int diagonal = 0; diagonal < tile_rows + tile_cols - 1; diagonal++) {
        int first = MAX(diagonal - tile_rows + 1, 0), end = MIN(diagonal + 1, tile_cols);
        float lanes[TILE] = {0}, power = 0;
        for (int b = first; b < end; b++) {
            const float *z = s->z + (size_t)b * TILE * s->z_stride + (size_t)(diagonal - b) * TILE;
            for (int j = 0; j < TILE; j++, z += s->z_stride)
                for (int i = 0; i < TILE; i++) lanes[i] += z[i] * z[i];
            power += excess[b];
        }
        for (int i = 0; i < TILE; i++) power += lanes[i] / TILE_WEIGHTS;
        float rms = sqrtf(fmaxf(power, 0) / (float)(end - first));
        gamma[trellis_wave(diagonal - first, first, tile_rows, tile_cols)] =
            f16_from_float(fminf(fmaxf(rms * ldlq_gain(s), MIN_GAMMA), MAX_GAMMA));
    }
}

/* Error feedback raises the variance of the later tiles. Coding the first row of tiles estimates by how much.
 */
static bool gammas_choose(const encoder *e, ldlq_args *s, arena *memory) {
    float *excess = arena_alloc(memory, (size_t)s->n / TILE, sizeof *excess);
    f16 *gamma = arena_alloc(memory, (size_t)(s->m + s->n) / TILE, sizeof *gamma);
    if (!excess || !gamma) return false;
    s->gamma = gamma;
    gammas_fit(s, excess, gamma);
    if (!s->feedback) return true;
    if (!ldlq_estimate_excess(e, s, excess)) return false;
    gammas_fit(s, excess, gamma);
    return true;
}

mach_status trellis_encode(encoder *e, trellis_form form, const matrix *w, sensitivity costs, uint64_t seed,
                           arena *memory, trellis_matrix *out, mach_err *err) {
    bool expert = form == FORM_EXPERT;
    int m = form_padded(form, w->rows), n = form_padded(form, w->cols);
    const hessian *inputs = costs.inputs = hessian_usable(costs.inputs);
    size_t z_floats = (size_t)n * gemm_stride(m), h_floats = inputs ? (size_t)n * gemm_stride(n) : 0;
    if (!scratch_reserve(e, z_floats + h_floats)) return FAIL_MEMORY(err);
    float_rows z = {e->scratch, gemm_stride(m)}, h = {inputs ? e->scratch + z_floats : NULL, gemm_stride(n)};

    rotation r;
    *out = (trellis_matrix){.book = expert ? &e->books->expert : &e->books->spine, .m = m, .n = n};
    ldlq_args s = {
        .m = m, .n = n, .z = z.data, .z_stride = z.stride, .feedback = h.data, .feedback_stride = h.stride};
    s.tiles = arena_alloc(memory, (size_t)m * (size_t)n / TILE_WEIGHTS,
                          (size_t)out->book->words * sizeof(uint16_t));
    if (!s.tiles || !rotation_apply(e->threads, form, w, costs, seed, memory, &r, z, h) ||
        !scales_store(&r, form, memory, out))
        return FAIL_MEMORY(err);
    if (inputs) ldl_factor(e->threads, h, n, TILE, expert ? EXPERT_DAMPING : SPINE_DAMPING);
    if (expert && !gammas_choose(e, &s, memory)) return FAIL_MEMORY(err);

    out->tiles = s.tiles;
    out->gamma = s.gamma;
    if (expert && encoder_gpu_ldlq(e->gpu, &s)) return MACH_OK;
    return ldlq_run(e, &s) ? MACH_OK : FAIL_MEMORY(err);
}
