/* Finding a model that the original Mach downloaded. */
#include "hub/original.h"

#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "hub/environment.h"
#include "hub/name.h"
#include "hub/selection.h"

mach_status original_downloads(path *out, mach_err *err) {
    const char *chosen = environment_settings()->cache_dir;
    path cache;
    TRY(environment_expand(chosen ? chosen : "~/.cache/mach", &cache, err));
    return path_format(out, err, "%s/raw", cache.text);
}

/* The commit in a folder's name, or NULL if the folder is of another repository or revision. */
static const char *commit_of(const char *name, const repository *repo) {
    const char *dashed = strrchr(repo->folder.text, '/') + 1 + strlen(REPOSITORY_PREFIX);
    size_t size = strlen(dashed), wanted = strlen(repo->revision);
    if (strncasecmp(name, dashed, size) != 0 || name[size] != '@') return NULL;
    const char *commit = name + size + 1;
    if (commit[strspn(commit, "0123456789abcdef")]) return NULL; /* such as one that is still arriving */
    size_t shared = wanted < strlen(commit) ? wanted : strlen(commit);
    bool named = shared >= SHORT_COMMIT_DIGITS && strncmp(commit, repo->revision, shared) == 0;
    return named || strcmp(repo->revision, MAIN_REVISION) == 0 ? commit : NULL;
}

bool original_find(const repository *repo, bool must_be_usable, revision *out) {
    path downloads;
    DIR *dir = original_downloads(&downloads, NULL) == MACH_OK ? opendir(downloads.text) : NULL;
    if (!dir) return false;
    time_t latest = -1;
    for (const struct dirent *entry; (entry = readdir(dir));) {
        const char *commit = commit_of(entry->d_name, repo);
        revision r = {.repo = repo};
        struct stat info;
        if (!commit || path_format(&r.snapshot, NULL, "%s/%s", downloads.text, entry->d_name) != MACH_OK ||
            stat(r.snapshot.text, &info) != 0 || info.st_mtime <= latest ||
            (must_be_usable && !revision_is_usable(&r)))
            continue;
        snprintf(r.commit, sizeof r.commit, "%.40s", commit);
        *out = r;
        latest = info.st_mtime;
    }
    closedir(dir);
    return latest >= 0;
}
