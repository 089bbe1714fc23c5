/* A conversion from end to end: size the pack, make room for it, write its files one by one, publish it. */
#include "convert/convert.h"

#include <sys/stat.h>

#include "base/log.h"
#include "base/platform.h"
#include "convert/codebook.h"
#include "convert/part.h"
#include "convert/staging.h"
#include "text/tokenizer.h"

static const part *const parts[] = {&extras_part, &codebook_part, &layer_part, &head_part, &embedding_part};

/* Copied where the source has them. */
static const char *const companions[] = {
    "config.json",         "generation_config.json", "tokenizer.json",          "tokenizer_config.json",
    "chat_template.jinja", "chat_template.json",     "special_tokens_map.json", "LICENSE",
};

mach_status conversion_advance(conversion *c, const matrix *done, mach_error *err) {
    if (c->encoder.cancelled())
        return FAIL(err, MACH_ERR_CANCELLED, "interrupted; no pack was written, so run the command again");
    if (c->stock->model->mapped) platform_evict(done->plain.data, matrix_bytes(done));
    progress_update(&c->bar, c->bar.done + (uint64_t)done->rows * (uint64_t)done->cols);
    return MACH_OK;
}

static mach_status pack_measure(const inventory *stock, const char *source, convert_report *size,
                                mach_error *err) {
    *size = (convert_report){0};
    for (size_t i = 0; i < COUNT_OF(companions); i++) {
        path name;
        struct stat info;
        TRY(path_format(&name, err, "%s/%s", source, companions[i]));
        if (stat(name.text, &info) == 0) size->bytes += (uint64_t)info.st_size;
    }
    for (size_t p = 0; p < COUNT_OF(parts); p++) {
        for (int index = 0; index < parts[p]->count(stock); index++) {
            layout l = {0};
            uint64_t bytes;
            size->weights += parts[p]->declare(stock, index, &l).weights;
            mach_status status = layout_size(&l, &bytes, err);
            layout_free(&l);
            TRY(status);
            size->bytes += bytes;
        }
    }
    return MACH_OK;
}

static mach_status companion_copy(const char *source, const char *target, const char *name, mach_error *err) {
    path from, to;
    TRY(path_format(&from, err, "%s/%s", source, name));
    TRY(path_format(&to, err, "%s/%s", target, name));
    if (!path_is_file(from.text)) return MACH_OK;
    mapping contents;
    TRY(file_map(from.text, &contents, err));
    mach_status status = file_write(to.text, contents.data, contents.size, err);
    file_unmap(&contents);
    return status;
}

static mach_status part_write(conversion *c, const part *kind, int index, const char *target,
                              mach_error *err) {
    layout l = {0};
    part_file file = kind->declare(c->stock, index, &l);
    path name;
    writer w;
    mach_status status = path_format(&name, err, "%s/%s", target, file.name);
    if (status == MACH_OK) status = directory_make_above(name.text, err);
    if (status == MACH_OK) status = writer_open(name.text, &l, &w, err);
    layout_free(&l);
    TRY(status);

    arena memory = {0};
    status = kind->fill(c, index, &memory, &w, err);
    arena_free(&memory);
    return writer_close(&w, status, err);
}

static mach_status pack_write(conversion *c, const char *source, const char *target, mach_error *err) {
    for (size_t p = 0; p < COUNT_OF(parts); p++)
        for (int index = 0; index < parts[p]->count(c->stock); index++)
            TRY(part_write(c, parts[p], index, target, err));
    for (size_t i = 0; i < COUNT_OF(companions); i++) TRY(companion_copy(source, target, companions[i], err));
    return MACH_OK;
}

static mach_status pack_make(conversion *c, const convert_options *options, convert_report *report,
                             mach_error *err) {
    staging stage;
    TRY(pack_measure(c->stock, options->source, report, err));
    TRY(staging_open(options->target, report->bytes, &stage, err));
    log_info("packing %s into %s: %d threads, %s", c->stock->model->config.architecture,
             bytes_text(report->bytes).text, pool_threads(c->encoder.threads),
             viterbi_kernel_name(c->encoder.search));
    c->bar = progress_start("converting", PROGRESS_PERCENT, 0, report->weights);
    mach_status status = pack_write(c, options->source, stage.folder.text, err);
    progress_finish(&c->bar);
    return staging_close(&stage, status, err);
}

mach_status convert_run(const convert_options *options, convert_report *report, mach_error *err) {
    checkpoint *source;
    TRY(checkpoint_open(options->source, &source, err));
    inventory stock;
    pool *threads = NULL;
    viterbi *search = NULL;
    float values[SPINE_ENTRIES * SPINE_WIDTH];
    codebook_values(values);

    mach_status status = inventory_take(source, &stock, err);
    if (status == MACH_OK) status = tokenizer_check(options->source, err);
    if (status == MACH_OK)
        status = pool_open(options->threads ? options->threads : platform_cores(), &threads, err);
    if (status == MACH_OK) status = viterbi_open(values, VITERBI_FASTEST, &search, err);
    if (status == MACH_OK) {
        conversion c = {.stock = &stock, .encoder = {threads, search, options->cancelled}};
        status = pack_make(&c, options, report, err);
    }
    viterbi_close(search);
    pool_close(threads);
    inventory_free(&stock);
    checkpoint_close(source);
    return status;
}
