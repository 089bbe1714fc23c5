/* Times each stage of `mach convert` on one layer of the 35B geometry, with random BF16 weights, and projects
 * the whole conversion. It uses a GPU if there is one.
 *
 *     bench_convert [PARTS [THREADS]]
 *
 * With PARTS, it takes only one in so many of the experts and of the tokens. Each expert still gets its usual
 * number of samples, so the work is in proportion. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/device.h"
#include "base/platform.h"
#include "base/progress.h"
#include "checkpoint/checkpoint.h"
#include "convert/calibration.h"
#include "convert/encoder/gpu.h"
#include "convert/encoder/head.h"

enum {
    LAYERS = 40,
    EXPERTS = 256,
    VOCAB = 248320,
    TEXT_TOKENS = 1 << 17,
    WINDOW = 512
}; /* as in the real one */
enum { SAMPLE_VOCAB = 8192, MAX_PARTS = 32, MAX_THREADS = 256 };

static const weights *model;
static arena memory;
static mach_err err;
static calibration *inputs; /* or NULL */
static codebooks books;
static encoder whole, workers[MAX_THREADS];
static double total_minutes;

static void must(bool done) {
    if (done) return;
    fprintf(stderr, "%s\n", *err.message ? err.message : "out of memory");
    exit(1);
}

static bool never(void) {
    return false;
}

static void encoder_start(const device_info *device, int threads, encoder *e) {
    must(encoder_open(&books, threads, never, e, &err) == MACH_OK);
    must(!device->type->encodes_trellis ||
         encoder_gpu_open(books.shapes, e->threads, &e->gpu, &err) == MACH_OK);
}

/* Prints what a stage took since `started`, and what `times` as much would. */
static void report(const char *stage, double started, double times) {
    const double seconds = platform_seconds() - started;
    printf("  %-30s %7.3f s here, %6.1f min in all\n", stage, seconds, seconds * times / 60);
    fflush(stdout);
    total_minutes += seconds * times / 60;
}

static void matrix_code(encoder *e, trellis_form form, const matrix *w) {
    arena scratch = {0};
    must(trellis_encode(e, form, w, (sensitivity){.inputs = calibration_hessian(inputs, w)}, 0, &scratch,
                        &(trellis_matrix){0}, &err) == MACH_OK);
    arena_free(&scratch);
}

static void expert_code(void *context, int index, int thread) {
    (void)context;
    const mlp_weights *w = &layer_ffn(model, 0)->moe.experts[index];
    matrix_code(&workers[thread], FORM_EXPERT, &w->gate);
    matrix_code(&workers[thread], FORM_EXPERT, &w->up);
    matrix_code(&workers[thread], FORM_EXPERT, &w->down);
}

static void spine_code(void *context, const matrix_site *site) {
    (void)context;
    const role_info *role = &role_table[site->role];
    if (!role->routed && !role->stays_plain) matrix_code(&whole, FORM_SIGNS, site->w);
}

/* The head borrows the router's inputs. */
static void spine_and_head_time(void) {
    double started = platform_seconds();
    for_each_matrix(model->sublayers, LAYER_SUBLAYERS, spine_code, NULL);
    report("the spine", started, LAYERS);
    started = platform_seconds();
    head_rows head = {&model->head, model->final_norm,
                      calibration_hessian(inputs, &layer_ffn(model, 0)->moe.router), false};
    must(head_encode(&whole, &head, &memory, &(row_run){0}, &err) == MACH_OK);
    report("the head", started, (double)VOCAB / SAMPLE_VOCAB);
}

int main(int argc, char **argv) {
    const int parts = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 1;
    const int threads = argc > 2 ? (int)strtol(argv[2], NULL, 10) : MIN(platform_cores(), MAX_THREADS);
    if (parts < 1 || parts > MAX_PARTS || EXPERTS % parts || threads < 1 || threads > MAX_THREADS)
        return fputs("usage: bench_convert [PARTS [THREADS]], where PARTS divides 32\n", stderr), 2;
    device_info device;
    must(codebooks_open(&books, &err) == MACH_OK && device_probe(NULL, &device, &err) == MACH_OK);
    encoder_start(&device, threads, &whole);
    for (int i = 0; i < threads; i++) encoder_start(&device, 1, &workers[i]);
    checkpoint *source;
    const synthetic_options sizes = {
        .layers = 1, .experts = EXPERTS / parts, .vocab = SAMPLE_VOCAB, .format = SYNTHETIC_PLAIN};
    must(checkpoint_synthesize(&sizes, &source, &err) == MACH_OK);
    model = checkpoint_weights(source);
    corpus text = {.count = TEXT_TOKENS / parts, .window = WINDOW};
    must((text.ids = arena_alloc(&memory, (size_t)text.count, sizeof *text.ids)));
    for (int i = 0; i < text.count; i++) text.ids[i] = (int32_t)(random_word(0, (uint64_t)i) % SAMPLE_VOCAB);

    printf("%d threads%s, %d experts, %d tokens\nthe rough pack\n", threads, whole.gpu ? " and a GPU" : "",
           sizes.experts, text.count);
    spine_and_head_time();
    pool_run(whole.threads, MIN(threads, sizes.experts), expert_code, NULL); /* untimed: it starts the GPU */
    double started = platform_seconds();
    pool_run(whole.threads, sizes.experts, expert_code, NULL);
    report("the experts", started, LAYERS * parts);

    puts("the pack");
    started = platform_seconds();
    must(calibration_open(model, &text, "", &whole, workers, &inputs, &err) == MACH_OK);
    must(calibration_measure(inputs, 0, &err) == MACH_OK);
    report("calibration and tuned experts", started, LAYERS * parts);
    spine_and_head_time();
    const calibration_size needs = calibration_needs(model, text.count, true);
    printf("%.0f min in all, without the embedding, the text's writing, the checks and the disk; calibration "
           "holds %s here\n",
           total_minutes, bytes_text(needs.residual + needs.layer).text);
    return 0;
}
