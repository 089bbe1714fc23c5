/* Opens a checkpoint, and owns all that its views point to. */
#include "checkpoint/checkpoint.h"

#include <stdlib.h>

#include "checkpoint/pack.h"
#include "checkpoint/stored.h"
#include "checkpoint/synthetic.h"
#include "checkpoint/vision_reader.h"

struct checkpoint {
    weights weights;
    generation_defaults defaults;
    const char *packing;
    arena memory;
    folder files;         /* of a stored model */
    random_array *arrays; /* of a synthetic one */
    mach_error fault;
    vision_weights vision;
    mach_error vision_fault;
};

static void read_settings(folder *f, model_plan *plan, generation_defaults *defaults) {
    path config_name = {""}, generation_name = {""};
    settings_file config = {config_name.text, folder_load_json(f, "config.json", &config_name)};
    settings_file generation = {generation_name.text, NULL};
    config_read(&config, plan, f->fault);
    if (folder_has(f, "generation_config.json"))
        generation.root = folder_load_json(f, "generation_config.json", &generation_name);
    config_read_defaults(&config, &generation, plan->config.vocab, defaults, f->fault);
    json_object_put(generation.root);
    json_object_put(config.root);
}

/* Hands over the checkpoint, or its fault. */
static mach_status conclude(checkpoint *c, checkpoint **out, mach_error *err) {
    mach_status status = fault_status(&c->fault, err);
    if (status == MACH_OK)
        *out = c;
    else
        checkpoint_close(c);
    return status;
}

mach_status checkpoint_open(const char *directory, checkpoint **out, mach_error *err) {
    checkpoint *c = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    c->files = (folder){.directory = directory, .memory = &c->memory, .fault = &c->fault};
    model_plan plan = {0};
    stored_check_folder(&c->files);
    read_settings(&c->files, &plan, &c->defaults);
    if (!failed(&c->fault)) c->packing = stored_read(&c->files, &plan, &c->weights);
    c->files.fault = &c->vision_fault;
    if (!failed(&c->fault)) vision_read(&c->files, &plan.config, &c->vision);
    c->files.fault = &c->fault;
    return conclude(c, out, err);
}

mach_status checkpoint_preview(const char *directory, model_config *out, mach_error *err) {
    mach_error fault = {0};
    folder files = {.directory = directory, .fault = &fault};
    model_plan plan = {0};
    generation_defaults defaults;
    stored_check_folder(&files);
    read_settings(&files, &plan, &defaults);
    pack_check_codec(&files);
    *out = plan.config;
    return fault_status(&fault, err);
}

mach_status checkpoint_synthesize(const synthetic_options *options, checkpoint **out, mach_error *err) {
    checkpoint *c = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    c->packing = "Mach-1 pack, random weights";
    synthetic_make(options, &c->memory, &c->arrays, &c->weights, &c->defaults, &c->fault);
    return conclude(c, out, err);
}

void checkpoint_close(checkpoint *c) {
    if (!c) return;
    synthetic_release(c->arrays);
    folder_close(&c->files);
    arena_free(&c->memory);
    free(c);
}

const weights *checkpoint_weights(const checkpoint *c) {
    return &c->weights;
}

const generation_defaults *checkpoint_defaults(const checkpoint *c) {
    return &c->defaults;
}

const folder *checkpoint_files(const checkpoint *c) {
    return &c->files;
}

const char *checkpoint_packing(const checkpoint *c) {
    return c->packing;
}

mach_status checkpoint_vision(const checkpoint *c, const vision_weights **out, mach_error *err) {
    TRY(fault_status(&c->vision_fault, err));
    *out = &c->vision;
    return c->vision.blocks ? MACH_OK : FAIL(err, MACH_ERR_NOT_FOUND, "a synthetic model reads only text");
}
