/* The table of model sources, and the files that all of them share. */
#include "checkpoint/model_source.h"

#include "checkpoint/checkpoint.h"

#include "checkpoint/fallbacks.h"
#include "checkpoint/vision_reader.h"

enum { MAX_TEMPLATE_BYTES = 1 << 20 };

/* In order of preference. */
static const model_source *const sources[] = {&pack_source, &plain_source};

const model_source *source_detect(const folder *f) {
    for (size_t i = 0; i < COUNT_OF(sources); i++)
        if (sources[i]->detect(f)) return sources[i];
    return NULL;
}

static void check_directory(folder *f) {
    if (path_is_file(f->directory)) {
        const char *extension = strrchr(f->directory, '.');
        if (extension && strcmp(extension, ".gguf") == 0)
            FAULT(f->fault, MACH_ERR_UNSUPPORTED, "%s is a GGUF file" USE_SAFETENSORS, f->directory);
        FAULT(f->fault, MACH_ERR_ARGUMENT,
              "%s is a file; name the folder that holds " CONFIG_FILE " and the weights", f->directory);
    }
    if (!path_is_directory(f->directory))
        FAULT(f->fault, MACH_ERR_NOT_FOUND, "there is no folder %s; check the path", f->directory);
}

static void refuse_other_formats(folder *f) {
    static const struct {
        const char *pattern;
        const char *format;
    } others[] = {{"*.gguf", "GGUF"},
                  {"pytorch_model*.bin", "PyTorch pickle"},
                  {"*.pth", "PyTorch pickle"},
                  {"*.onnx", "ONNX"}};
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        const char *name = file_list_match(&f->listing, others[i].pattern);
        if (name)
            FAULT(f->fault, MACH_ERR_UNSUPPORTED, "%s/%s is a %s file" USE_SAFETENSORS, f->directory, name,
                  others[i].format);
    }
}

const model_source *source_open(folder *f) {
    check_directory(f);
    file_list_add_folder(&f->listing, f->directory, "", f->fault);
    file_list_add_folder(&f->listing, f->directory, NAMED_TEMPLATES, f->fault);
    for (size_t i = 0; i < COUNT_OF(sources); i++)
        for (const char *const *subfolder = sources[i]->subfolders; *subfolder; subfolder++)
            file_list_add_folder(&f->listing, f->directory, *subfolder, f->fault);
    file_list_sort(&f->listing);

    const model_source *s = source_detect(f);
    if (!s) refuse_other_formats(f);
    if (!folder_has(f, CONFIG_FILE))
        FAULT(f->fault, MACH_ERR_NOT_FOUND,
              "%s/" CONFIG_FILE " is missing; name the folder that holds it, or download the model again",
              f->directory);
    return s ? s : &plain_source;
}

void source_files(const model_source *s, folder *f, file_group group, file_list *out) {
    if (group == FILES_CONFIG) {
        folder_select(f, CONFIG_FILE, out);
        folder_select(f, PREPROCESSOR_FILE, out);
    } else if (group == FILES_TOKENIZER) {
        folder_select(f, GENERATION_FILE, out);
        folder_select(f, TOKENIZER_FILE, out);
        folder_select(f, TOKENIZER_CONFIG_FILE, out);
        folder_select(f, folder_has(f, TEMPLATE_FILE) ? TEMPLATE_FILE : TEMPLATE_JSON_FILE, out);
        folder_select(f, TOOL_TEMPLATE_FILE, out);
    }
    s->files(f, group, out);
}

/* generation_config.json, or else the family's. NULL if there is neither. */
static json_object *load_generation_config(folder *f, const model_config *config, path *name) {
    if (folder_has(f, GENERATION_FILE)) return folder_load_json(f, GENERATION_FILE, name);
    const char *text = failed(f->fault) ? NULL : family_fallbacks_for(config).generation_config;
    json_object *root = NULL;
    if (text) json_parse(text, strlen(text), &root, f->fault);
    return root;
}

void source_config(const model_source *s, folder *f, model_plan *plan, generation_defaults *defaults) {
    path config_name = {""}, generation_name = {""};
    settings_file config = {.name = config_name.text, .root = folder_load_json(f, CONFIG_FILE, &config_name)};
    *plan = (model_plan){0};
    s->config(f, &config, plan);
    if (defaults) {
        settings_file generation = {.name = generation_name.text,
                                    .root = load_generation_config(f, &plan->config, &generation_name)};
        config_read_defaults(&config, &generation, plan->config.vocab, defaults, f->fault);
        json_object_put(generation.root);
    }
    json_object_put(config.root);
}

void source_preview(const model_source *s, folder *f, model_preview *out) {
    model_plan plan;
    source_config(s, f, &plan, NULL);
    *out = (model_preview){.config = plan.config, .packing = s->name, .packed = s->packed};
    if (failed(f->fault)) return;
    mach_err *fault = f->fault;
    f->fault = &out->vision_fault;
    vision_preview(f, &plan.config, !s->packed);
    f->fault = fault;
}

/* `chat_template` is a string, or a list of named ones. NULL if `settings` has none of that name. */
static const char *embedded_template(json_object *settings, const char *wanted) {
    json_object *list = json_member(settings, "chat_template");
    if (!json_object_is_type(list, json_type_array))
        return strcmp(wanted, "default") == 0 ? json_string(settings, "chat_template") : NULL;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        json_object *entry = json_object_array_get_idx(list, i);
        const char *name = json_string(entry, "name");
        if (name && strcmp(name, wanted) == 0) return json_string(entry, "template");
    }
    return NULL;
}

mach_status chat_templates_read(const char *file, chat_templates *out, mach_err *err) {
    TRY(file_read_text(file, JSON_MAX_FILE_BYTES, &out->standard, err));
    json_object *settings = json_parse_object(out->standard.data, out->standard.size);
    if (settings) {
        const char *standard = embedded_template(settings, "default"),
                   *tool_use = embedded_template(settings, "tool_use");
        buffer_truncate(&out->standard, 0);
        if (standard) buffer_puts(&out->standard, standard);
        if (tool_use) buffer_puts(&out->tool_use, tool_use);
        json_object_put(settings);
    }
    if (out->standard.failed || out->tool_use.failed) return FAIL_MEMORY(err);
    if (MAX(out->standard.size, out->tool_use.size) > MAX_TEMPLATE_BYTES)
        return FAIL(err, MACH_ERR_FORMAT, "the template in %s is longer than %d MiB; is it the right file?",
                    file, MAX_TEMPLATE_BYTES >> 20);
    if (out->standard.size && (strstr(out->standard.data, "{{") || strstr(out->standard.data, "{%")))
        return MACH_OK;
    return FAIL(err, MACH_ERR_FORMAT, "%s holds no Jinja; give a file such as " TEMPLATE_FILE, file);
}

void chat_templates_free(chat_templates *t) {
    buffer_free(&t->standard);
    buffer_free(&t->tool_use);
}

/* A pack may have been downloaded without its template. A plain checkpoint without one is a base model. */
static const char *fallback_template(const model_source *s, folder *f) {
    if (!s->packed) return NULL;
    model_plan plan;
    source_config(s, f, &plan, NULL);
    return failed(f->fault) ? NULL : family_fallbacks_for(&plan.config).chat_template;
}

static void read_template(folder *f, json_object *tokenizer_config, const char *file, const char *wanted,
                          buffer *out) {
    path name;
    if (folder_has(f, file)) {
        if (folder_locate(f, file, &name)) file_read_text(name.text, MAX_TEMPLATE_BYTES, out, f->fault);
        return;
    }
    json_object *separate = folder_load_optional_json(f, TEMPLATE_JSON_FILE, &name);
    const char *text = embedded_template(separate, wanted);
    if (!text) text = embedded_template(tokenizer_config, wanted);
    if (text) buffer_puts(out, text);
    json_object_put(separate);
}

void source_chat_templates(const model_source *s, folder *f, json_object **tokenizer_config,
                           chat_templates *out) {
    path name;
    *tokenizer_config = folder_load_optional_json(f, TOKENIZER_CONFIG_FILE, &name);
    read_template(f, *tokenizer_config, TEMPLATE_FILE, "default", &out->standard);
    read_template(f, *tokenizer_config, TOOL_TEMPLATE_FILE, "tool_use", &out->tool_use);
    const char *fallback = out->standard.data ? NULL : fallback_template(s, f);
    if (fallback) buffer_puts(&out->standard, fallback);
    if (out->standard.failed || out->tool_use.failed) (void)FAIL_MEMORY(f->fault);
}
