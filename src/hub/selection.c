/* Which of a repository's files Mach needs, and whether a snapshot has them. */
#include "hub/selection.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/number.h"
#include "checkpoint/checkpoint.h"
#include "hub/name.h"

/* Sets `f` to the snapshot as it will be once the repository's files have arrived, or as it is if the
 * revision has no listing. The caller closes `f`. Faults follow checkpoint/fault.h. */
static const model_source *open_source(const revision *r, folder *f, mach_err *fault) {
    *f = folder_make(r->snapshot.text, NULL, fault);
    if (!r->files) return source_open(f);
    json_object_iter file;
    json_object_object_foreachC(r->files, file) {
        file_list_add(&f->listing, file.key, fault);
    }
    file_list_sort(&f->listing);
    const model_source *source = source_detect(f);
    if (!source && file_list_match(&f->listing, "*.gguf"))
        FAULT(fault, MACH_ERR_UNSUPPORTED, "%s holds GGUF files" USE_SAFETENSORS, r->repo->id);
    if (!source)
        FAULT(fault, MACH_ERR_UNSUPPORTED,
              "%s holds neither model.safetensors nor a Mach-1 pack; choose a repository with one of them",
              r->repo->id);
    if (!folder_has(f, CONFIG_FILE))
        FAULT(fault, MACH_ERR_UNSUPPORTED, "%s has no " CONFIG_FILE "; choose a repository with one",
              r->repo->id);
    return source ? source : &plain_source;
}

/* An index may call a shard anything, but a name must not lead out of the snapshot or change a URL's meaning.
 */
static bool name_is_safe(const char *name) {
    for (const char *c = name; *c; c++)
        if ((unsigned char)*c < ' ' || strchr("\\?\x7F", *c)) return false;
    return !strchr("./", *name) && !strstr(name, "/.") && !strstr(name, "//");
}

static mach_status add_file(selection *s, const revision *r, const char *name, mach_err *err) {
    if (!name_is_safe(name) || !json_member(r->files, name))
        return FAIL(err, MACH_ERR_FORMAT,
                    "the index of %s names '%s', which is no file inside the repository; tell its publisher",
                    r->repo->id, name);
    if (!array_reserve(&s->items, &s->capacity, s->count + 1, sizeof *s->items)) return FAIL_MEMORY(err);
    if (!revision_find(r, name, &s->items[s->count]))
        return FAIL(err, MACH_ERR_FORMAT, "the cache has no checksum for %s; run 'mach pull %s'", name,
                    r->repo->id);
    s->bytes += s->items[s->count++].size;
    return MACH_OK;
}

mach_status selection_add(selection *s, const revision *r, file_group group, mach_err *err) {
    mach_err fault = {0};
    folder f;
    s->source = open_source(r, &f, &fault);
    size_t first = s->names.count;
    source_files(s->source, &f, group, &s->names);
    folder_close(&f);
    TRY(fault_status(&fault, err));
    for (size_t i = first; i < s->names.count; i++) TRY(add_file(s, r, s->names.names[i], err));
    return MACH_OK;
}

void selection_free(selection *s) {
    free(s->items);
    file_list_free(&s->names);
}

mach_status revision_preview(const revision *r, model_preview *out, mach_err *err) {
    mach_err fault = {0};
    folder f;
    source_preview(open_source(r, &f, &fault), &f, out);
    folder_close(&f);
    return fault_status(&fault, err);
}

bool revision_is_draft(const revision *r) {
    path name;
    json_object *config;
    if (path_format(&name, NULL, "%s/" CONFIG_FILE, r->snapshot.text) != MACH_OK ||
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

/* A draft opens only beside its target, so its files' presence has to do. */
static bool snapshot_has_draft(const revision *r) {
    mach_err fault = {0};
    file_list names = {0};
    folder f;
    source_files(open_source(r, &f, &fault), &f, FILES_WEIGHTS, &names);
    bool whole = !failed(&fault);
    for (size_t i = 0; whole && i < names.count; i++) whole = snapshot_has(r, names.names[i]);
    file_list_free(&names);
    folder_close(&f);
    return whole;
}

static bool snapshot_opens(const revision *r) {
    if (revision_is_draft(r)) return snapshot_has_draft(r);
    checkpoint *c;
    if (!snapshot_has(r, TOKENIZER_FILE) || checkpoint_open(r->snapshot.text, &c, NULL) != MACH_OK)
        return false;
    checkpoint_close(c);
    return true;
}

static bool holds_substitute(const revision *r, const model_source *source, const char *name) {
    const char *other = source->substitute ? source->substitute(name) : NULL;
    hub_file file;
    return other && !snapshot_has(r, name) && revision_find(r, other, &file) && revision_holds(r, &file);
}

/* Goldens are left out: the model runs without them. */
static bool holds_all(const revision *r, bool substitutes) {
    if (!r->files) return snapshot_opens(r);
    selection s = {0};
    bool held = selection_add(&s, r, FILES_CONFIG, NULL) == MACH_OK &&
                selection_add(&s, r, FILES_TOKENIZER, NULL) == MACH_OK &&
                selection_add(&s, r, FILES_WEIGHTS, NULL) == MACH_OK;
    for (size_t i = 0; held && i < s.count; i++)
        held =
            revision_holds(r, &s.items[i]) || (substitutes && holds_substitute(r, s.source, s.items[i].name));
    selection_free(&s);
    return held;
}

bool revision_is_whole(const revision *r) {
    return holds_all(r, false);
}

bool revision_is_usable(const revision *r) {
    return holds_all(r, true);
}

bool revision_open_usable(const repository *repo, revision *out) {
    if (revision_open_current(repo, out) && revision_is_usable(out)) return true;
    revision_close(out);
    const char *start = strcmp(repo->revision, MAIN_REVISION) == 0 ? "" : repo->revision;
    if (*start && strlen(start) < SHORT_COMMIT_DIGITS) return false;
    path snapshots;
    DIR *dir = path_format(&snapshots, NULL, "%s/snapshots", repo->folder.text) == MACH_OK
                   ? opendir(snapshots.text)
                   : NULL;
    if (!dir) return false;
    time_t latest = -1;
    for (const struct dirent *entry; (entry = readdir(dir));) {
        revision r;
        struct stat info;
        if (!hash_is_valid(entry->d_name, SHA1_DIGITS) || strncmp(entry->d_name, start, strlen(start)) != 0 ||
            revision_open(repo, entry->d_name, &r, NULL) != MACH_OK)
            continue;
        if (stat(r.snapshot.text, &info) == 0 && info.st_mtime > latest && revision_is_usable(&r)) {
            revision_close(out);
            *out = r;
            latest = info.st_mtime;
        } else {
            revision_close(&r);
        }
    }
    closedir(dir);
    return latest >= 0;
}
