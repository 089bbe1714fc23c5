/* Which of a repository's files Mach needs, and whether a snapshot has them. */
#include "hub/selection.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/number.h"
#include "checkpoint/config.h"

#define SINGLE_FILE "model.safetensors"
#define SHARD_INDEX "model.safetensors.index.json"

typedef enum { PLAIN = 1, PACK = 2, ANY = PLAIN | PACK } layout;

static const struct rule {
    file_group group;
    layout layouts;
    const char *pattern; /* "#" stands for a number */
    const char *unless;  /* a file that makes it needless */
} rules[] = {
    {FILES_OUTLINE, ANY, "config.json", NULL},
    {FILES_OUTLINE, PLAIN, SHARD_INDEX, SINGLE_FILE},
    {FILES_OUTLINE, PACK, "packed/experts/codec.json", NULL},
    {FILES_TEXT, ANY, "generation_config.json", NULL},
    {FILES_TEXT, ANY, "tokenizer.json", NULL},
    {FILES_TEXT, ANY, "tokenizer_config.json", NULL},
    {FILES_TEXT, ANY, "chat_template.jinja", NULL},
    {FILES_TEXT, ANY, "chat_template.json", "chat_template.jinja"},
    {FILES_TEXT, ANY, "preprocessor_config.json", NULL},
    {FILES_WEIGHTS, PLAIN, SINGLE_FILE, NULL},
    {FILES_WEIGHTS, PACK, "extras.safetensors", NULL},
    {FILES_WEIGHTS, PACK, "packed/ne/L#.safetensors", NULL},
    {FILES_WEIGHTS, PACK, "packed/ne/tlut.safetensors", NULL},
    {FILES_WEIGHTS, PACK, "packed/ne/embed_int4.safetensors", NULL},
    {FILES_WEIGHTS, PACK, "packed/ne/embed_packed.safetensors", "packed/ne/embed_int4.safetensors"},
    {FILES_WEIGHTS, PACK, "packed/experts/L#.safetensors", NULL},
    {FILES_WEIGHTS, PACK, "packed/experts/codebook.safetensors", NULL},
    {FILES_WEIGHTS, PACK, "packed/head/head_c#of#.safetensors", NULL},
    {FILES_WEIGHTS, PACK, "vision.safetensors", NULL},
    {FILES_GOLDENS, PACK, "goldens/L0_e0_fp32.safetensors", NULL},
};

static bool matches(const char *pattern, const char *name) {
    for (; *pattern; pattern++) {
        size_t size = *pattern == '#' ? strspn(name, "0123456789") : *name == *pattern;
        if (size == 0) return false;
        name += size;
    }
    return *name == '\0';
}

static bool is_listed(const revision *r, const char *name) {
    return json_member(r->files, name) != NULL;
}

bool revision_is_packed(const revision *r) {
    return is_listed(r, "extras.safetensors") || is_listed(r, "packed/ne/tlut.safetensors");
}

static mach_status add_file(selection *s, const revision *r, const char *name, mach_error *err) {
    if (!array_reserve(&s->items, &s->capacity, s->count + 1, sizeof *s->items)) return FAIL_MEMORY(err);
    if (!revision_find(r, name, &s->items[s->count]))
        return FAIL(err, MACH_ERR_FORMAT, "the cache has no checksum for %s; run 'mach pull %s'", name,
                    r->repo->id);
    s->bytes += s->items[s->count++].size;
    return MACH_OK;
}

/* A shard is a file beside the index, so its name cannot lead out of the snapshot or change a URL's meaning.
 */
static bool shard_name_is_safe(const char *name) {
    for (const char *c = name; *c; c++)
        if ((unsigned char)*c < ' ' || strchr("/\\?\x7F", *c)) return false;
    return *name != '\0' && *name != '.';
}

/* Gathers the distinct shards of an index as the keys of `shards`. */
static mach_status read_index(const revision *r, json_object *index, json_object *shards, mach_error *err) {
    json_object *map = json_member(index, "weight_map");
    if (!json_object_is_type(map, json_type_object) || json_object_object_length(map) == 0)
        return FAIL(err, MACH_ERR_FORMAT, "the " SHARD_INDEX " of %s names no shards; tell its publisher",
                    r->repo->id);
    json_object_iter tensor;
    json_object_object_foreachC(map, tensor) {
        const char *shard = json_string(map, tensor.key);
        if (!shard || !shard_name_is_safe(shard) || !is_listed(r, shard))
            return FAIL(err, MACH_ERR_FORMAT,
                        "the " SHARD_INDEX
                        " of %s names '%s', which is no file beside it; tell its publisher",
                        r->repo->id, shard ? shard : "");
        if (json_object_object_add(shards, shard, NULL) != 0) return FAIL_MEMORY(err);
    }
    return MACH_OK;
}

static mach_status add_shards(selection *s, const revision *r, mach_error *err) {
    path name;
    json_object *index;
    TRY(path_format(&name, err, "%s/" SHARD_INDEX, r->snapshot.text));
    TRY(json_load(name.text, &index, err));
    json_object *shards = json_object_new_object();
    mach_status status = shards ? read_index(r, index, shards, err) : FAIL_MEMORY(err);
    json_object_iter file;
    json_object_object_foreachC(r->files, file) {
        if (status == MACH_OK && json_object_object_get_ex(shards, file.key, NULL))
            status = add_file(s, r, file.key, err);
    }
    json_object_put(shards);
    json_object_put(index);
    return status;
}

mach_status selection_add(selection *s, const revision *r, file_group group, mach_error *err) {
    layout kind = revision_is_packed(r) ? PACK : PLAIN;
    bool sharded = kind == PLAIN && !is_listed(r, SINGLE_FILE);
    if (sharded && !is_listed(r, SHARD_INDEX))
        return FAIL(err, MACH_ERR_UNSUPPORTED,
                    "%s holds neither " SINGLE_FILE
                    " nor a Mach-1 pack; choose a repository with one of them",
                    r->repo->id);
    if (!is_listed(r, "config.json"))
        return FAIL(err, MACH_ERR_UNSUPPORTED, "%s has no config.json; choose a repository with one",
                    r->repo->id);

    for (const struct rule *rule = rules; rule < rules + COUNT_OF(rules); rule++) {
        if (rule->group != group || !(rule->layouts & kind) || (rule->unless && is_listed(r, rule->unless)))
            continue;
        json_object_iter file;
        json_object_object_foreachC(r->files, file) {
            if (matches(rule->pattern, file.key)) TRY(add_file(s, r, file.key, err));
        }
    }
    return group == FILES_WEIGHTS && sharded ? add_shards(s, r, err) : MACH_OK;
}

mach_status revision_check_support(const revision *r, mach_error *err) {
    path name;
    settings_file config = {.name = name.text};
    TRY(path_format(&name, err, "%s/config.json", r->snapshot.text));
    TRY(json_load(name.text, &config.root, err));
    model_plan plan;
    mach_error fault = {0};
    config_read(&config, &plan, &fault);
    json_object_put(config.root);
    return fault.status == MACH_OK ? MACH_OK : FAIL(err, fault.status, "%s", fault.message);
}

bool revision_is_draft(const revision *r) {
    path name;
    json_object *config;
    if (path_format(&name, NULL, "%s/config.json", r->snapshot.text) != MACH_OK ||
        json_load(name.text, &config, NULL) != MACH_OK)
        return false;
    bool is_draft = json_member(config, "dflash_config") != NULL;
    json_object_put(config);
    return is_draft;
}

static bool snapshot_has(const revision *r, const char *name) {
    path file;
    return path_format(&file, NULL, "%s/%s", r->snapshot.text, name) == MACH_OK && path_is_file(file.text);
}

static bool snapshot_opens(const revision *r) {
    if (revision_is_draft(r)) return snapshot_has(r, SINGLE_FILE);
    checkpoint *c;
    if (!snapshot_has(r, "tokenizer.json") || checkpoint_open(r->snapshot.text, &c, NULL) != MACH_OK)
        return false;
    checkpoint_close(c);
    return true;
}

/* Goldens are left out: the model runs without them. */
bool revision_is_whole(const revision *r) {
    if (!r->files) return snapshot_opens(r);
    selection s = {0};
    bool whole = selection_add(&s, r, FILES_OUTLINE, NULL) == MACH_OK &&
                 selection_add(&s, r, FILES_TEXT, NULL) == MACH_OK &&
                 selection_add(&s, r, FILES_WEIGHTS, NULL) == MACH_OK;
    for (size_t i = 0; whole && i < s.count; i++) whole = revision_holds(r, &s.items[i]);
    free(s.items);
    return whole;
}

bool revision_open_whole(const repository *repo, revision *out) {
    if (revision_open_current(repo, out) && revision_is_whole(out)) return true;
    revision_close(out);
    path snapshots;
    DIR *folder = path_format(&snapshots, NULL, "%s/snapshots", repo->folder.text) == MACH_OK
                      ? opendir(snapshots.text)
                      : NULL;
    if (!folder) return false;
    time_t latest = -1;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        revision r;
        struct stat info;
        if (!hash_is_valid(entry->d_name, SHA1_DIGITS) ||
            revision_open(repo, entry->d_name, &r, NULL) != MACH_OK)
            continue;
        if (stat(r.snapshot.text, &info) == 0 && info.st_mtime > latest && revision_is_whole(&r)) {
            revision_close(out);
            *out = r;
            latest = info.st_mtime;
        } else {
            revision_close(&r);
        }
    }
    closedir(folder);
    return latest >= 0;
}
