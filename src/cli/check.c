/* `mach check`: whether a model is supported, fits in memory and decodes right, without loading it. Each
 * finding is a line of a label and a verdict. The command fails if any verdict is bad; `tight` is not. */
#include <stdio.h>

#include "base/log.h"
#include "base/progress.h"
#include "chat/format.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/draft.h"
#include "checkpoint/fault.h"
#include "checkpoint/goldens.h"
#include "cli/command.h"
#include "cli/fit.h"
#include "cli/published.h"
#include "hub/hub.h"
#include "text/json_writer.h"
#include "text/tokenizer.h"

typedef struct subject {
    hub_model_info found;
    checkpoint *checkpoint; /* NULL unless the weights are there */
    draft_model *draft;     /* that `serve` would take, or NULL */
    mach_err draft_fault;   /* why one that is there does not open */
    model_config config;
    size_t weight_bytes;
    int vocab;                    /* of the tokenizer */
    const vision_weights *vision; /* NULL if there is none that loads */
    mach_err vision_fault;        /* as from checkpoint_vision */
} subject;

static void subject_close(subject *s) {
    draft_close(s->draft);
    checkpoint_close(s->checkpoint);
}

static void label(const char *name) {
    printf("%-14s", name);
}

static mach_status check_tokenizer(subject *s, mach_err *err) {
    tokenizer *t;
    TRY(tokenizer_open(s->found.directory.text, &t, err));
    s->vocab = tokenizer_size(t);
    tokenizer_close(t);
    if (checkpoint_vision_for_tokenizer(s->checkpoint, s->vocab, &s->vision, &s->vision_fault) != MACH_OK)
        s->vision = NULL;
    if (s->vocab <= s->config.vocab) return MACH_OK;
    return FAIL(err, MACH_ERR_FORMAT,
                "%s/tokenizer.json has %d tokens for %d rows of weights; use the model's own",
                s->found.directory.text, s->vocab, s->config.vocab);
}

static mach_status examine(const char *model, subject *s, chat_format *format, mach_err *err) {
    TRY(hub_preview(model, &s->found, err));
    const char *directory = s->found.directory.text;
    s->weight_bytes = s->found.weight_bytes;
    if (!s->found.downloaded) {
        s->config = s->found.preview.config;
        s->vision_fault = s->found.preview.vision_fault;
        return fault_status(&s->found.refusal, err);
    }
    TRY(checkpoint_open(directory, &s->checkpoint, err));
    s->config = checkpoint_weights(s->checkpoint)->config;
    s->weight_bytes = checkpoint_weights(s->checkpoint)->bytes;
    TRY(check_tokenizer(s, err));
    return format_open(directory, NULL, format, err);
}

static const char *packing_of(const subject *s) {
    return s->checkpoint ? checkpoint_packing(s->checkpoint) : s->found.preview.packing;
}

static const char *refusal_word(mach_status status) {
    return status == MACH_ERR_UNSUPPORTED ? "unsupported" : "unreadable";
}

/* Fails if the model has a vision tower, and that will not load. */
static mach_status tower_status(const subject *s, mach_err *err) {
    return s->vision_fault.status == MACH_ERR_NOT_FOUND ? MACH_OK : fault_status(&s->vision_fault, err);
}

static mach_status report_support(const char *model, subject *s, mach_err *err) {
    chat_format format = {0};
    mach_status status = examine(model, s, &format, err);
    label("support");
    if (status != MACH_OK) {
        puts(refusal_word(status));
    } else {
        if (tower_status(s, NULL) != MACH_OK)
            printf("%s, in its vision tower; it would read only text\n",
                   refusal_word(s->vision_fault.status));
        else
            puts(s->checkpoint ? "supported" : "supported, as far as its settings tell");
        label("architecture");
        printf("%s, %d layers, up to %d tokens\n", s->config.architecture, s->config.layers,
               s->config.max_positions);
        label("weights");
        if (!s->weight_bytes)
            puts("none in the folder, so memory is not judged");
        else
            printf("%s, %s%s\n", packing_of(s), bytes_text(s->weight_bytes).text,
                   s->checkpoint ? "" : ", not downloaded");
    }
    if (status == MACH_OK && s->checkpoint) {
        label("chat");
        printf("%s%s\n", format.standard.compiled ? "ok" : "none, as ",
               format.standard.compiled ? "" : format.unusable.message);
    }
    format_close(&format);
    return status;
}

/* With the options that `serve` would give the engine. A draft that does not open is left out, as there. */
static fit_subject as_served(subject *s, const cli_options *options) {
    fit_subject served = {.config = &s->config,
                          .weight_bytes = s->weight_bytes,
                          .options = options_for_engine(options),
                          .reclaim = options->reclaim};
    if (!s->checkpoint) return served;
    path draft;
    served.weights = checkpoint_weights(s->checkpoint);
    served.options = options_with_draft(options, s->found.directory.text, &draft);
    served.options.backend.vocab = s->vocab;
    served.options.vision.weights = s->vision;
    if (served.options.speculation.draft_folder &&
        draft_open(served.options.speculation.draft_folder, served.weights,
                   served.options.speculation.draft_quant, &s->draft, &s->draft_fault) == MACH_OK)
        served.options.backend.draft = draft_model_weights(s->draft);
    served.options.speculation.draft_folder = NULL; /* which lay in `draft` */
    return served;
}

static mach_status report_memory(subject *s, const cli_options *options, mach_err *err) {
    fit_subject served = as_served(s, options);
    fit f;
    TRY(fit_choose(&served, &f, err));
    const mach_err *no_draft = s->draft ? &f.plan.no_draft : &s->draft_fault;
    if (no_draft->status != MACH_OK) log_warning(WITHOUT_DRAFT "%s", no_draft->message);
    label("memory");
    printf("%s on %s", fit_words[f.verdict], f.device.type->name);
    if (f.needed_bytes)
        printf(": about %s for %d tokens, and %s is free", bytes_text(f.needed_bytes).text, f.tokens,
               bytes_text(f.device.memory_free).text);
    if (f.verdict != FIT_NONE)
        printf("; it would serve a context of %d%s", f.plan.context,
               f.plan.uses_draft ? ", with the draft" : "");
    putchar('\n');
    if (f.verdict != FIT_NONE && f.device.type->is_gpu && (s->checkpoint || f.plan.host.pinned_bytes)) {
        label("placement");
        printf("%s%s%s\n", s->checkpoint ? "" : "by an estimate, ", host_weights_text(&f.plan.host).text,
               f.plan.host.expert_layers && f.plan.uses_tower ? "; --no-images would keep more on the GPU"
                                                              : "");
    }
    return fault_status(&f.refusal, err);
}

static mach_status report_goldens(const subject *s, mach_err *err) {
    label("goldens");
    if (!s->checkpoint || !goldens_exist(s->checkpoint)) {
        puts(s->checkpoint || !s->found.preview.packed ? "none" : "pending");
        return MACH_OK;
    }
    double error;
    mach_status status = goldens_compare(s->checkpoint, &error, err);
    if (status == MACH_OK)
        printf("ok, with a relative error of %.1e\n", error);
    else
        puts("failed");
    return status;
}

/* For --device, or else all that `auto` chooses among. */
static mach_status write_plans(buffer *out, subject *s, const cli_options *options, mach_err *err) {
    const device_type *named;
    device_info devices[MAX_DEVICE_TYPES];
    TRY(device_find(options->device, &named, err));
    if (named) TRY(device_probe(named->name, devices, err));
    int count = named ? 1 : device_list(devices);

    const footprint blocks = model_needs_estimate(&devices[0], &s->config, 0).alone;
    json_write_int(out, "state_bytes", (long long)blocks.block_bytes[BLOCK_STATE]);
    json_write_int(out, "token_bytes", (long long)(blocks.block_bytes[BLOCK_PAGE] / PAGE_TOKENS));
    fit_subject served = as_served(s, options);
    return fit_write_json(out, &served, devices, count, err);
}

static mach_status report_json(const cli_options *options, mach_err *err) {
    subject s = {0};
    chat_format format = {0};
    buffer out = {0};
    mach_status status = examine(options->model, &s, &format, err);
    if (status == MACH_OK) {
        const char *draft = published_draft(options->model, &s.config);
        json_begin_object(&out, NULL);
        json_write_string(&out, "architecture", s.config.architecture);
        json_write_string(&out, "packing", packing_of(&s));
        json_write_bool(&out, "downloaded", s.checkpoint != NULL);
        json_write_bool(&out, "chat", format.standard.compiled != NULL);
        json_write_int(&out, "max_context", s.config.max_positions);
        json_write_int(&out, "weight_bytes", (long long)s.weight_bytes);
        json_write_string(&out, "draft", draft ? draft : "");
        status = write_plans(&out, &s, options, err);
        json_write_string(&out, "draft_refusal", s.draft_fault.message);
        json_end_object(&out);
    }
    if (status == MACH_OK) status = print_json_line(&out, err);
    buffer_free(&out);
    format_close(&format);
    subject_close(&s);
    return status;
}

mach_status command_check(const cli_options *options, mach_err *err) {
    if (options->json) return report_json(options, err);
    subject s = {0};
    mach_status status = report_support(options->model, &s, err);
    if (status == MACH_OK && s.weight_bytes) {
        mach_status memory = report_memory(&s, options, err);
        status = report_goldens(&s, err); /* of several failures, this is the one to tell */
        if (status == MACH_OK) status = memory;
    }
    if (status == MACH_OK) status = tower_status(&s, err);
    subject_close(&s);
    fflush(stdout); /* so that the findings come before main's message where both go to one file */
    return status;
}
