/* Opens a DFlash draft: reads what its config adds to Qwen3's, and checks it against the target. */
#include "checkpoint/draft.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/model_source.h"
#include "checkpoint/plain_reader.h"
#include "checkpoint/plain_source.h"
#include "checkpoint/quantize.h"
#include "checkpoint/section.h"
#include "checkpoint/synthetic.h"

#define ONLY_DFLASH ", but Mach supports only DFlash and DFlash 2; choose another draft"

struct draft_model {
    draft_weights weights;
    arena memory;
    folder files;         /* of a stored draft */
    random_array *arrays; /* of a synthetic one */
    quantized_memory quantized;
    mach_err fault;
};

/* The first revision keeps some of its own keys at the top level. */
typedef struct draft_settings {
    section top;
    section own; /* dflash_config */
} draft_settings;

static const section *section_of(const draft_settings *s, const char *key) {
    return section_with(key, &s->own, &s->top);
}

static bool has_key(const draft_settings *s, const char *key) {
    return json_member(section_of(s, key)->object, key) != NULL;
}

/* Or NULL. */
static const char *architecture_of(const draft_settings *s) {
    json_object *list = json_member(s->top.object, "architectures");
    return json_object_is_type(list, json_type_array)
               ? json_object_get_string(json_object_array_get_idx(list, 0))
               : NULL;
}

static bool is_dflash2(const draft_settings *s) {
    const char *name = architecture_of(s);
    return (name && strcmp(name, "DFlash2DraftModel") == 0) || has_key(s, "conv_kernel_size") ||
           has_key(s, "conv_group_size") || has_key(s, "selector_rank") || has_key(s, "selector_top_k");
}

static void refuse_other_drafts(const draft_settings *s) {
    const char *name = architecture_of(s), *file = s->top.file;
    if (json_member(s->top.object, "speculators_config"))
        FAULT(s->top.fault, MACH_ERR_UNSUPPORTED,
              "%s describes a draft in the speculators format" ONLY_DFLASH, file);
    /* Any name will do if DFlash's settings are there. Without them, the name tells the user what this is. */
    if (name && strcmp(name, "DFlashDraftModel") != 0 && !is_dflash2(s) && !has_key(s, "target_layer_ids"))
        FAULT(s->top.fault, MACH_ERR_UNSUPPORTED, "%s describes a %.60s" ONLY_DFLASH, file, name);
}

static double number_of(const draft_settings *s, const char *key, double fallback, double low, double high) {
    return section_number(section_of(s, key), key, fallback, low, high);
}

static int whole_number_of(const draft_settings *s, const char *key, int low, int high) {
    const double x = number_of(s, key, REQUIRED, low, high);
    if (x != (int)x) section_reject(section_of(s, key), key, "a whole number");
    return (int)x;
}

static int size_of(const draft_settings *s, const char *key, int limit) {
    return section_size(section_of(s, key), key, REQUIRED, limit);
}

static void require_one(const draft_settings *s, const char *key) {
    if (number_of(s, key, 1, -DBL_MAX, DBL_MAX) != 1) section_refuse(section_of(s, key), key, "1");
}

/* All but the first would change how the selector weighs a logit against its own score. */
static void read_multipliers(const draft_settings *s, model_plan *plan) {
    plan->config.embedding_scale = (float)number_of(s, "input_embedding_scale", 1, FLT_MIN, FLT_MAX);
    require_one(s, "output_multiplier");
    require_one(s, "logit_scale");
    if (number_of(s, "final_logit_softcapping", 0, -DBL_MAX, DBL_MAX) > 0)
        section_refuse(section_of(s, "final_logit_softcapping"), "final_logit_softcapping", "null");
}

/* Other engines read these. Mach runs only what their defaults mean. */
static void refuse_variants(const draft_settings *s) {
    static const char *const defaults[][2] = {{"attention_sink_bias", "false"},
                                              {"sample_from_anchor", "false"},
                                              {"use_aux_hidden_state", "true"},
                                              {"use_swa", "false"}};
    for (size_t i = 0; i < COUNT_OF(defaults); i++)
        section_require(section_of(s, defaults[i][0]), defaults[i][0], defaults[i][1]);
}

static void read_dflash2(const draft_settings *s, model_plan *plan, selector_weights *selector) {
    const int hidden = plan->config.hidden, taps = size_of(s, "conv_kernel_size", MAX_BLOCK_CONV_TAPS);
    const int group = size_of(s, "conv_group_size", MAX_WIDTH);
    if (hidden % group != 0 || CONV_SIDES * taps * (hidden / group) > MAX_WIDTH)
        section_reject(section_of(s, "conv_group_size"), "conv_group_size",
                       "a divisor of hidden_size that leaves a kernel at most 65536 values");
    for (sublayer_plan *m = plan->sublayers; m < plan->sublayers + plan->sublayer_count; m++) {
        m->conv_taps = taps;
        m->conv_group = group;
    }
    plan->selector_rank = size_of(s, "selector_rank", MAX_SELECTOR_RANK);
    selector->candidates = size_of(s, "selector_top_k", MAX_CANDIDATES);
}

static void match_target(const section *s, const char *key, int target) {
    int stated = section_size(s, key, target, INT_MAX);
    if (stated != target)
        FAULT(s->fault, MACH_ERR_FORMAT,
              "%s: %s is %d, but the model's is %d; choose the draft that was made for this model", s->file,
              key, stated, target);
}

/* Unless the config says otherwise, a layer is causal if and only if it has a window. */
static void read_masks(const draft_settings *s, model_plan *plan) {
    const section *swa = section_of(s, "swa_window_size");
    for (sublayer_plan *m = plan->sublayers; m < plan->sublayers + plan->sublayer_count; m++) {
        if (m->window) m->window = section_size(swa, "swa_window_size", m->window, MAX_POSITIONS);
        m->bidirectional =
            !section_flag(&s->top, "is_causal", section_flag(&s->own, "causal", m->window > 0));
    }
}

static void read_target_layers(const section *s, const model_config *target, draft_weights *out) {
    json_object *list = json_member(s->object, "target_layer_ids");
    size_t count = json_object_is_type(list, json_type_array) ? json_object_array_length(list) : 0;
    bool valid = count >= 1 && count <= MAX_AUX_LAYERS && count * target->hidden <= MAX_WIDTH;
    for (size_t i = 0; valid && i < count; i++) {
        json_object *id = json_object_array_get_idx(list, i);
        int layer = out->aux_layers[out->aux_count++] = json_object_get_int(id);
        valid = json_object_is_type(id, json_type_int) && layer > (i ? out->aux_layers[i - 1] : -1) &&
                layer < target->layers;
    }
    char expected[80];
    snprintf(expected, sizeof expected, "an ascending list of 1 to %d of the layers 0 to %d",
             MIN(MAX_AUX_LAYERS, MAX_WIDTH / target->hidden), target->layers - 1);
    if (!valid) section_reject(s, "target_layer_ids", expected);
}

static void read_settings(const settings_file *file, const model_config *target, model_plan *plan,
                          draft_model *d) {
    draft_settings s = {.top = {.object = file->root, .file = file->name, .fault = &d->fault}};
    s.own = section_member(&s.top, "dflash_config");
    refuse_other_drafts(&s);
    config_read_draft(file, plan, &d->fault);
    match_target(&s.top, "hidden_size", target->hidden);
    match_target(&s.top, "vocab_size", target->vocab);
    match_target(section_of(&s, "num_target_layers"), "num_target_layers", target->layers);
    read_masks(&s, plan);

    draft_weights *w = &d->weights;
    read_target_layers(section_of(&s, "target_layer_ids"), target, w);
    w->block = whole_number_of(&s, "block_size", 2, 1024);
    w->mask_token = whole_number_of(&s, "mask_token_id", 0, target->vocab - 1);
    read_multipliers(&s, plan);
    refuse_variants(&s);
    if (is_dflash2(&s)) read_dflash2(&s, plan, &w->selector);
}

/* Quantises the draft and hands it over, or else its fault. */
static mach_status finish_open(draft_model *d, const weights *target, draft_quant quant, draft_model **out,
                               mach_err *err) {
    d->weights.decoder.embedding = target->embedding;
    d->weights.decoder.head = target->head;
    mach_status status = fault_status(&d->fault, err);
    if (status == MACH_OK && quant != DRAFT_QUANT_NONE)
        status =
            quantize_draft(&d->weights, quant == DRAFT_QUANT_W8 ? MATRIX_W8 : MATRIX_W4, &d->quantized, err);
    *out = status == MACH_OK ? d : NULL;
    if (!*out) draft_close(d);
    return status;
}

mach_status draft_open(const char *directory, const weights *target, draft_quant quant, draft_model **out,
                       mach_err *err) {
    draft_model *d = *out = calloc(1, sizeof *d);
    if (!d) return FAIL_MEMORY(err);
    d->files = folder_make(directory, &d->memory, &d->fault);
    d->files.stamp = checkpoint_stamp(directory);
    source_open(&d->files);
    path name = {""};
    settings_file settings = {.name = name.text, .root = folder_load_json(&d->files, CONFIG_FILE, &name)};
    model_plan plan = {0};
    read_settings(&settings, &target->config, &plan, d);
    json_object_put(settings.root);
    plain_open_weights(&d->files);
    const char *const prefixes[] = {"", NULL};
    plain_reader reader = plain_reader_make(&d->files, &plan, prefixes);
    if (!failed(&d->fault)) plain_reader_load_draft(&reader, &d->weights);
    return finish_open(d, target, quant, out, err);
}

static void describe_synthetic(const synthetic_draft_options *o, const model_config *target, buffer *text) {
    static const int published_layers[] = {1, 6, 11, 16, 22, 27, 32, 37};
    enum { PUBLISHED_TARGET_LAYERS = 40 };
    const int layers = o->layers ? o->layers : 6, window = o->dflash2 ? 2048 : 4096;
    buffer_printf(text,
                  "{\"hidden_size\": %d, \"vocab_size\": %d, \"num_hidden_layers\": %d,"
                  " \"num_attention_heads\": %d, \"num_key_value_heads\": %d, \"intermediate_size\": %d,"
                  " \"sliding_window\": %d, \"max_position_embeddings\": 262144, \"mask_token_id\": %d,"
                  " \"rope_parameters\": {\"rope_theta\": 1e7, \"rope_type\": \"%s\", \"factor\": 64,"
                  " \"original_max_position_embeddings\": 4096}, %s, \"layer_types\": [",
                  target->hidden, target->vocab, layers, o->heads ? o->heads : 32,
                  o->kv_heads ? o->kv_heads : 8, o->mlp_width ? o->mlp_width : 6144,
                  o->window ? o->window : window, target->vocab - 1, o->yarn ? "yarn" : "default",
                  o->dflash2 ? "\"block_size\": 8, \"is_causal\": false, \"conv_kernel_size\": 2,"
                               " \"conv_group_size\": 16, \"selector_rank\": 256, \"selector_top_k\": 16"
                             : "\"block_size\": 16");
    for (int i = 1; i < MIN(layers, MAX_LAYERS); i++) buffer_printf(text, "\"sliding_attention\", ");
    buffer_printf(text, "\"%s_attention\"], \"target_layer_ids\": [", o->dflash2 ? "sliding" : "full");
    for (int i = 0, last = -1; i < (int)COUNT_OF(published_layers); i++) {
        int layer = published_layers[i] * target->layers / PUBLISHED_TARGET_LAYERS;
        if (layer > last) buffer_printf(text, "%s%d", i ? ", " : "", layer);
        last = layer;
    }
    buffer_printf(text, "]}");
}

mach_status draft_synthesize(const synthetic_draft_options *options, const weights *target, draft_quant quant,
                             draft_model **out, mach_err *err) {
    draft_model *d = *out = calloc(1, sizeof *d);
    if (!d) return FAIL_MEMORY(err);
    buffer text = {0};
    settings_file settings = {.name = "the synthetic draft"};
    model_plan plan = {0};
    describe_synthetic(options, &target->config, &text);
    if (text.failed)
        (void)FAIL_MEMORY(&d->fault);
    else if (json_parse(text.data, text.size, &settings.root, &d->fault) == MACH_OK)
        read_settings(&settings, &target->config, &plan, d);
    json_object_put(settings.root);
    buffer_free(&text);
    if (!failed(&d->fault)) synthetic_make_draft(&plan, &d->memory, &d->arrays, &d->weights, &d->fault);
    return finish_open(d, target, quant, out, err);
}

void draft_close(draft_model *d) {
    if (!d) return;
    quantized_memory_free(&d->quantized);
    synthetic_release(d->arrays);
    folder_close(&d->files);
    arena_free(&d->memory);
    free(d);
}

const draft_weights *draft_model_weights(const draft_model *d) {
    return &d->weights;
}

const folder *draft_model_files(const draft_model *d) {
    return &d->files;
}
