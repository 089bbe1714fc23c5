/* Studio's settings and conversations, on disk. */
#include "studio/documents.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "chat/json_text.h"

enum { VERSION = 1, LONGEST_ID = 64 };

#define ID_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-"

static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER; /* from reading a document to replacing it */

/* A file that is not there is an empty document. The caller releases `*out`, even after a failure. */
static mach_status load(const char *name, json_object **out, mach_error *err) {
    *out = NULL;
    if (access(name, F_OK) != 0 && errno == ENOENT)
        return (*out = json_object_new_object()) ? MACH_OK : FAIL_MEMORY(err);
    TRY(json_load(name, out, err));
    int version = json_object_get_int(json_member(*out, "version"));
    if (version == VERSION) return MACH_OK;
    return FAIL(err, MACH_ERR_UNSUPPORTED,
                "%s has version %d of the format, not %d; update Mach, or move it away", name, version,
                VERSION);
}

static mach_status save(const char *name, json_object *document, mach_error *err) {
    if (!json_put(document, "version", json_object_new_int(VERSION))) return FAIL_MEMORY(err);
    TRY(directory_make_above(name, err));
    buffer text = {0};
    json_write(&text, document);
    mach_status status = text.failed ? FAIL_MEMORY(err) : file_write(name, text.data, text.size, err);
    buffer_free(&text);
    return status;
}

static mach_status merge(json_object *settings, json_object *changes, mach_error *err) {
    json_object_object_foreach(changes, key, value) {
        if (!value)
            json_object_object_del(settings, key);
        else if (!json_put(settings, key, json_object_get(value)))
            return FAIL_MEMORY(err);
    }
    return MACH_OK;
}

mach_status settings_update(const char *folder, json_object *changes, buffer *out, mach_error *err) {
    path name;
    TRY(path_format(&name, err, "%s/settings.json", folder));
    json_object *settings;
    pthread_mutex_lock(&writing);
    mach_status status = load(name.text, &settings, err);
    if (status == MACH_OK && changes) status = merge(settings, changes, err);
    if (status == MACH_OK && changes) status = save(name.text, settings, err);
    pthread_mutex_unlock(&writing);
    if (status == MACH_OK) json_write(out, settings);
    json_object_put(settings);
    return status;
}

static mach_status locate(const char *folder, const char *id, path *out, mach_error *err) {
    size_t size = strspn(id, ID_CHARACTERS);
    if (size == 0 || size > LONGEST_ID || id[size])
        return FAIL(err, MACH_ERR_ARGUMENT, "a chat's id is up to %d small letters, digits and dashes",
                    LONGEST_ID);
    return path_format(out, err, "%s/chats/%s.json", folder, id);
}

static void summarize(const char *folder, const char *id, buffer *out) {
    path name;
    mach_error failure;
    json_object *chat = NULL;
    bool read = locate(folder, id, &name, &failure) == MACH_OK && load(name.text, &chat, &failure) == MACH_OK;
    const char *title = json_string(chat, "title");
    buffer_printf(out, "{\"id\":\"%s\",\"updated\":%lld,\"title\":", id,
                  (long long)json_object_get_int64(json_member(chat, "updated")));
    json_quote_text(out, title ? title : "");
    buffer_puts(out, ",\"error\":");
    json_quote_text(out, read ? "" : failure.message);
    buffer_puts(out, "}");
    json_object_put(chat);
}

mach_status chats_list(const char *folder, buffer *out, mach_error *err) {
    path name;
    TRY(path_format(&name, err, "%s/chats", folder));
    DIR *listing = opendir(name.text);
    if (!listing && errno != ENOENT) return file_error("read", name.text, err);
    const char *separator = "";
    buffer_puts(out, "[");
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        size_t size = strspn(entry->d_name, ID_CHARACTERS);
        if (size == 0 || size > LONGEST_ID || strcmp(entry->d_name + size, ".json") != 0) continue;
        char id[LONGEST_ID + 1] = "";
        memcpy(id, entry->d_name, size);
        buffer_puts(out, separator);
        summarize(folder, id, out);
        separator = ",";
    }
    buffer_puts(out, "]");
    if (listing) closedir(listing);
    return MACH_OK;
}

mach_status chat_read(const char *folder, const char *id, buffer *out, mach_error *err) {
    path name;
    TRY(locate(folder, id, &name, err));
    if (!path_is_file(name.text)) return FAIL(err, MACH_ERR_NOT_FOUND, "that chat has been deleted");
    json_object *chat;
    mach_status status = load(name.text, &chat, err);
    if (status == MACH_OK) json_write(out, chat);
    json_object_put(chat);
    return status;
}

static int64_t revision_of(json_object *chat) {
    return json_object_get_int(json_member(chat, "revision"));
}

mach_status chat_write(const char *folder, const char *id, json_object *chat, mach_error *err) {
    path name;
    TRY(locate(folder, id, &name, err));
    json_object *stored;
    pthread_mutex_lock(&writing);
    mach_status status = load(name.text, &stored, err);
    if (status == MACH_OK && revision_of(chat) != revision_of(stored) + 1)
        status = FAIL(err, MACH_ERR_BUSY, "another window has changed this chat");
    if (status == MACH_OK) status = save(name.text, chat, err);
    pthread_mutex_unlock(&writing);
    json_object_put(stored);
    return status;
}

mach_status chat_remove(const char *folder, const char *id, mach_error *err) {
    path name;
    TRY(locate(folder, id, &name, err));
    return unlink(name.text) == 0 || errno == ENOENT ? MACH_OK : file_error("remove", name.text, err);
}
