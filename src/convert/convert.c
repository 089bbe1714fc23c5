/* A conversion from end to end: check all that can be checked, find a text, write the pack, measure it,
 * publish it. */
#include "convert/convert.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "base/log.h"
#include "base/platform.h"
#include "checkpoint/model_source.h"
#include "convert/audit.h"
#include "convert/encoder/gpu.h"
#include "convert/encoder/viterbi.h"
#include "convert/held_out.h"
#include "convert/part.h"
#include "convert/self_generate.h"
#include "convert/staging.h"

/* Change it with anything that bears on a pack's bytes or on the files kept for resuming. */
enum { RECIPE_VERSION = 6 };

/* An expert sees only a few of every hundred tokens, so a model with experts reads more. */
enum { WINDOW = 512, DENSE_TOKENS = 1 << 15, ROUTED_TOKENS = 1 << 17 };

/* Calibration has been seen to divide a divergence by up to 3.4, and with tuning by 6.3. They will not save a
 * rough pack that is this many times over the limit. */
enum { MAX_CALIBRATION_GAIN = 8 };

typedef struct job {
    const convert_options *options;
    checkpoint *source;
    inventory inv;
    tokenizer *tokenizer;
    corpus text; /* no tokens without calibration */
    corpus held_out;
    codebooks books;
    conversion c;
    staging stage;
} job;

static bool generates_text(const job *j) {
    return !j->options->uncalibrated && !j->options->text;
}

/* Whether the experts have 1.5 bits only so long as the pack turns out well. */
static bool on_trial(const job *j) {
    return j->inv.published_layout && j->options->expert_bits == EXPERT_BITS_AUTO;
}

/* Whether a rough pack, made without calibration, comes before the real one. Sampling reads all the weights
 * for every token, and the plain model may not fit in memory, so that pack generates the text. It also gives
 * the first sign of how 1.5 bits will do. */
static bool has_rough_pack(const job *j) {
    return generates_text(j) || (j->options->text && on_trial(j));
}

/* Reads the user's text, or allocates room for self-generated text. */
static mach_status text_prepare(job *j, mach_err *err) {
    const convert_options *o = j->options;
    const model_config *config = &j->inv.model->config;
    if (o->uncalibrated) return MACH_OK;
    int max_tokens = o->tokens ? o->tokens : config->experts ? ROUTED_TOKENS : DENSE_TOKENS;
    int window = MAX(MIN(WINDOW, config->max_positions), 2);
    if (o->text) return corpus_read(o->text, j->tokenizer, config->vocab, window, max_tokens, &j->text, err);
    j->text =
        (corpus){.ids = calloc((size_t)max_tokens, sizeof(int32_t)), .count = max_tokens, .window = window};
    return j->text.ids ? MACH_OK : FAIL_MEMORY(err);
}

static mach_status encoder_start(job *j, const device_info *device, int threads, encoder *e, mach_err *err) {
    TRY(encoder_open(&j->books, threads, j->options->cancelled, e, err));
    return device->type->encodes_trellis ? encoder_gpu_open(j->books.shapes, e->threads, &e->gpu, err)
                                         : MACH_OK;
}

static mach_status workers_open(job *j, mach_err *err) {
    const convert_options *o = j->options;
    device_info device;
    TRY(device_probe(o->device, &device, err));
    j->c = (conversion){.inv = &j->inv};
    int threads = o->threads ? o->threads : platform_cores();
    TRY(encoder_start(j, &device, threads, &j->c.encoder, err));
    if (!(j->c.workers = calloc((size_t)threads, sizeof *j->c.workers))) return FAIL_MEMORY(err);
    for (encoder *e = j->c.workers; j->inv.published_layout && e < j->c.workers + threads; e++)
        TRY(encoder_start(j, &device, 1, e, err));
    return MACH_OK;
}

/* A vision tower that will not load is only a warning, as it is for the server. */
static void tower_check(const checkpoint *source) {
    const vision_weights *unused;
    mach_err why;
    mach_status found = checkpoint_vision(source, &unused, &why);
    if (found != MACH_OK && found != MACH_ERR_NOT_FOUND)
        log_warning("the pack will take no images: %s", why.message);
}

static mach_status job_open(job *j, mach_err *err) {
    const convert_options *o = j->options;
    TRY(checkpoint_open(o->source, &j->source, err));
    TRY(inventory_take(j->source, o->expert_bits, &j->inv, err));
    tower_check(j->source);
    TRY(tokenizer_open(o->source, &j->tokenizer, err));
    TRY(text_prepare(j, err));
    TRY(held_out_read(j->tokenizer, &j->inv.model->config, &j->held_out, err));
    TRY(codebooks_open(&j->books, err));
    return workers_open(j, err);
}

static void job_close(job *j) {
    calibration_close(j->c.calibration);
    for (int i = 0; j->c.workers && i < pool_threads(j->c.encoder.threads); i++)
        encoder_close(&j->c.workers[i]);
    free(j->c.workers);
    encoder_close(&j->c.encoder);
    codebooks_close(&j->books);
    free(j->held_out.ids);
    free(j->text.ids);
    tokenizer_close(j->tokenizer);
    inventory_free(&j->inv);
    checkpoint_close(j->source);
}

static uint64_t file_stamp(uint64_t so_far, const char *name) {
    struct stat info = {0};
    stat(name, &info);
    return random_word(random_word(so_far, (uint64_t)info.st_size), (uint64_t)info.st_mtime);
}

/* Two fine-tunes of one model have files of one size, and archives and images may give them one time. */
static uint64_t weights_stamp(uint64_t so_far, const tensor_list *list) {
    enum { SAMPLES = 256 };
    for (size_t i = 0; list->count && i < SAMPLES; i++) {
        const tensor *t = &list->items[i * list->count / SAMPLES];
        uint64_t first = 0;
        memcpy(&first, t->data, MIN(sizeof first, t->bytes));
        so_far = random_word(so_far, first);
    }
    return so_far;
}

/* What a conversion must share with the one that it resumes. */
static mach_status recipe_write(const job *j, buffer *out, mach_err *err) {
    path config;
    TRY(path_format(&config, err, "%s/" CONFIG_FILE, j->options->source));
    uint64_t model = file_stamp(0, config.text), text = 0;
    for (size_t i = 0; i < j->inv.files->file_count; i++)
        model = file_stamp(model, j->inv.files->files[i]->path);
    model = weights_stamp(model, &j->inv.coded);
    for (int i = 0; j->options->text && i < j->text.count; i++)
        text = random_word(text, (uint64_t)j->text.ids[i]);
    buffer_printf(out, "mach %s, recipe %d\nmodel %016llx\ntext %016llx, %d tokens\nlayout %s\n",
                  MACH_VERSION, RECIPE_VERSION, (unsigned long long)model, (unsigned long long)text,
                  j->text.count,
                  on_trial(j)               ? "either"
                  : j->inv.published_layout ? "published"
                                            : "converted");
    return out->failed ? FAIL_MEMORY(err) : MACH_OK;
}

/* The rough pack is gone before the real one is begun, so the disk need hold only one. */
static mach_status room_check(const job *j, convert_report *report, mach_err *err) {
    pack_size whole, written;
    bool needs_rough_pack = has_rough_pack(j) && !path_is_file(j->stage.tokens.text);
    TRY(pack_measure(&j->inv, needs_rough_pack ? j->stage.rough.text : j->stage.pack.text, &whole, &written,
                     err));
    *report = (convert_report){.weights = whole.weights, .bytes = whole.bytes};
    calibration_size needs = j->text.count
                                 ? calibration_needs(j->inv.model, j->text.count, j->inv.published_layout)
                                 : (calibration_size){0};
    TRY(staging_room(
        &j->stage,
        whole.bytes - written.bytes + (path_is_file(j->stage.residual.text) ? 1 : 2) * needs.residual, err));
    size_t available = platform_memory_available();
    if (needs.residual + needs.layer <= available) return MACH_OK;
    return FAIL(err, MACH_ERR_MEMORY,
                "calibration needs %s of memory for its text and %s for a layer, and %s is available; "
                "calibrate on fewer tokens, or on none",
                bytes_text(needs.residual).text, bytes_text(needs.layer).text, bytes_text(available).text);
}

static bool text_restore(job *j) {
    mapping file;
    if (file_map(j->stage.tokens.text, &file, NULL) != MACH_OK) return false;
    bool whole = file.size == (size_t)j->text.count * sizeof *j->text.ids;
    if (whole) memcpy(j->text.ids, file.data, file.size);
    file_unmap(&file);
    for (int i = 0; whole && i < j->text.count; i++)
        whole = j->text.ids[i] >= 0 && j->text.ids[i] < j->inv.model->config.vocab;
    return whole;
}

/* It runs on the CPU, which can page a source that exceeds the memory, and so that --device has no say in the
 * experts' bits. */
static mach_status pack_evaluate(const job *j, const path *pack, evaluation *out, mach_err *err) {
    evaluate_options options = {.model = pack->text,
                                .reference = j->options->source,
                                .opened = j->source,
                                .encoded = &j->held_out,
                                .window = j->held_out.window,
                                .tokens = j->held_out.count,
                                .backend = {.device = "cpu", .threads = j->options->threads},
                                .paged = true,
                                .cancelled = j->options->cancelled};
    return evaluate_run(&options, out, err);
}

/* Sets `rejected` if the experts are on trial and fail it. */
static void trial_judge(const job *j, const char *what, double divergence, double limit, bool *rejected) {
    *rejected = on_trial(j) && divergence >= limit;
    if (*rejected)
        log_info("not using 1.5 bits for the experts: %s has a KL divergence of %.2f nats, and must stay "
                 "under %g; starting again with 4 bits",
                 what, divergence, limit);
}

/* The text's file, even if the text is the user's, tells a resumed conversion that this is done. */
static mach_status rough_pack_run(job *j, bool *rejected, mach_err *err) {
    if (!text_restore(j)) {
        evaluation rough = {0};
        TRY(pack_write(&j->c, j->stage.rough.text, "packing a rough copy", err));
        if (on_trial(j)) TRY(pack_evaluate(j, &j->stage.rough, &rough, err));
        trial_judge(j, "the rough copy", rough.divergence, MAX_CALIBRATION_GAIN * MAX_DIVERGENCE, rejected);
        if (*rejected) return MACH_OK;
        if (generates_text(j))
            TRY(self_generate_text(j->stage.rough.text, j->tokenizer, j->options, &j->text, err));
        TRY(file_write(j->stage.tokens.text, j->text.ids, (size_t)j->text.count * sizeof *j->text.ids, err));
    }
    return path_is_directory(j->stage.rough.text) ? directory_remove(j->stage.rough.text, err) : MACH_OK;
}

/* Writes and measures the pack that the inventory describes, unless it is `rejected` on the way. */
static mach_status attempt(job *j, const char *recipe, convert_report *report, bool *rejected,
                           mach_err *err) {
    const encoder *e = &j->c.encoder;
    *rejected = false;
    TRY(room_check(j, report, err));
    log_info("packing %s into %s: %d threads, %s%s, %d tokens of calibration",
             j->inv.model->config.architecture, bytes_text(report->bytes).text, pool_threads(e->threads),
             viterbi_kernel_name(j->books.spine_search), e->gpu ? ", CUDA" : "", j->text.count);
    if (!j->stage.resumable) {
        TRY(audit_run(&j->inv, e->threads, e->cancelled, err));
        TRY(staging_begin(&j->stage, recipe, err));
    }
    if (has_rough_pack(j)) TRY(rough_pack_run(j, rejected, err));
    if (*rejected) return MACH_OK;
    if (j->text.count)
        TRY(calibration_open(j->inv.model, &j->text, j->stage.residual.text, e,
                             j->inv.published_layout ? j->c.workers : NULL, &j->c.calibration, err));
    TRY(pack_write(&j->c, j->stage.pack.text, "converting", err));
    calibration_close(j->c.calibration);
    j->c.calibration = NULL;
    TRY(pack_evaluate(j, &j->stage.pack, &report->quality, err));
    trial_judge(j, "the pack", report->quality.divergence, MAX_DIVERGENCE, rejected);
    return MACH_OK;
}

/* The second attempt shares nothing with the first, so it gives the bytes of EXPERT_BITS_4. */
static mach_status staged_work(job *j, const char *recipe, convert_report *report, mach_err *err) {
    bool rejected = j->stage.second_attempt;
    if (j->stage.resumable)
        log_info("resuming%s", rejected ? " with 4 bits for the experts, since 1.5 diverged too much" : "");
    if (!rejected) TRY(attempt(j, recipe, report, &rejected, err));
    if (!rejected) return MACH_OK;
    TRY(staging_retry(&j->stage, err));
    inventory_free(&j->inv);
    TRY(inventory_take(j->source, EXPERT_BITS_4, &j->inv, err));
    return attempt(j, recipe, report, &rejected, err);
}

mach_status convert_run(const convert_options *options, convert_report *report, mach_err *err) {
    job j = {.options = options};
    buffer recipe = {0};
    mach_status status = job_open(&j, err);
    if (status == MACH_OK) status = recipe_write(&j, &recipe, err);
    if (status == MACH_OK) status = staging_open(options->target, recipe.data, &j.stage, err);
    if (status == MACH_OK) status = staging_close(&j.stage, staged_work(&j, recipe.data, report, err), err);
    buffer_free(&recipe);
    job_close(&j);
    return status;
}
