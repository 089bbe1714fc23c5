/* The files of running servers. Each is named HOST.PID, since machines may share a home folder. */
#include "cli/registry.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "text/json_writer.h"

enum { MAX_RECORD_BYTES = 1 << 16, HOST_BYTES = 256 };

const char *const server_state_names[SERVER_STATES] = {"loading", "ready", "unloaded"};

static mach_status locate(path *folder, char host[HOST_BYTES], mach_err *err) {
    path cache;
    TRY(directory_of_user("XDG_CACHE_HOME", ".cache", &cache, err));
#ifdef __APPLE__ /* where the name changes with the network */
    snprintf(host, HOST_BYTES, "mac");
#else
    if (gethostname(host, HOST_BYTES) != 0) return file_error("read", "this machine's name", err);
#endif
    return path_format(folder, err, "%s/servers", cache.text);
}

static bool registration_open(registration *r) {
    path folder, name;
    char host[HOST_BYTES];
    if (locate(&folder, host, NULL) != MACH_OK || directory_make(folder.text, NULL) != MACH_OK ||
        path_format(&name, NULL, "%s/%s.%ld", folder.text, host, (long)getpid()) != MACH_OK)
        return false;
    int file = open(name.text, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0) return false;
    if (fcntl(file, F_SETLK, &(struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET}) != 0 ||
        ftruncate(file, 0) != 0) {
        close(file);
        return false;
    }
    *r = (registration){.name = name, .file = file};
    return true;
}

/* The file must stay the same one to stay locked, so a record is written over the last, in one piece. */
void registration_update(registration *r, const server_record *record) {
    if (!*r->name.text && !registration_open(r)) return;
    buffer text = {0};
    json_begin_object(&text, NULL);
    json_write_int(&text, "port", record->port);
    json_write_string(&text, "url", record->url);
    json_write_int(&text, "state", record->state);
    json_write_string(&text, "model", record->model_id.text);
    json_write_string(&text, "repository", record->repository.text);
    json_write_string(&text, "directory", record->directory.text);
    json_write_int(&text, "stamp", (long long)record->stamp);
    json_write_bool(&text, "no_images", record->no_images);
    json_write_string(&text, "device", record->device);
    json_write_int(&text, "context", record->context);
    json_end_object(&text);
    while (!text.failed && text.size < r->size) buffer_puts(&text, " ");
    if (!text.failed && pwrite(r->file, text.data, text.size, 0) > 0) r->size = text.size;
    buffer_free(&text);
}

void registration_close(registration *r) {
    if (!*r->name.text) return;
    unlink(r->name.text);
    close(r->file);
}

static void copy_text(char *to, size_t size, json_object *from, const char *key) {
    const char *text = json_string(from, key);
    snprintf(to, size, "%s", text ? text : "");
}

static bool parse_record(const buffer *text, server_record *out) {
    json_object *record = json_parse_object(text->data, text->size);
    out->port = json_object_get_int(json_member(record, "port"));
    out->context = json_object_get_int(json_member(record, "context"));
    out->state = (unsigned)json_object_get_int(json_member(record, "state")) % SERVER_STATES;
    out->stamp = (uint64_t)json_object_get_int64(json_member(record, "stamp"));
    out->no_images = json_object_get_boolean(json_member(record, "no_images"));
    copy_text(out->repository.text, sizeof out->repository.text, record, "repository");
    copy_text(out->url, sizeof out->url, record, "url");
    copy_text(out->model_id.text, sizeof out->model_id.text, record, "model");
    copy_text(out->directory.text, sizeof out->directory.text, record, "directory");
    copy_text(out->device, sizeof out->device, record, "device");
    json_object_put(record);
    return out->port > 0;
}

/* A server locks before it writes, so a file that has text and then no lock is a dead one's. */
static bool read_record(server_record *out) {
    buffer text = {0};
    if (file_read(out->file.text, MAX_RECORD_BYTES, &text, NULL) != MACH_OK) return false;
    int file = open(out->file.text, O_RDONLY | O_CLOEXEC);
    struct flock holder = {.l_type = F_RDLCK, .l_whence = SEEK_SET};
    bool known = file >= 0 && text.size && fcntl(file, F_GETLK, &holder) == 0;
    if (known && holder.l_type == F_UNLCK) unlink(out->file.text);
    out->pid = holder.l_pid;
    bool alive = known && holder.l_type != F_UNLCK && out->pid > 0 && parse_record(&text, out);
    if (file >= 0) close(file);
    buffer_free(&text);
    return alive;
}

static int compare_ports(const void *a, const void *b) {
    return ((const server_record *)a)->port - ((const server_record *)b)->port;
}

mach_status registry_list(server_record **records, size_t *count, mach_err *err) {
    *records = NULL;
    *count = 0;
    path folder;
    char host[HOST_BYTES];
    TRY(locate(&folder, host, err));
    DIR *dir = opendir(folder.text);
    if (!dir) return errno == ENOENT ? MACH_OK : file_error("read", folder.text, err);
    size_t capacity = 0, host_size = strlen(host);
    bool room = true;
    for (const struct dirent *entry; room && (entry = readdir(dir));) {
        if (strncmp(entry->d_name, host, host_size) != 0 ||
            strrchr(entry->d_name, '.') != entry->d_name + host_size)
            continue;
        room = array_reserve(records, &capacity, *count + 1, sizeof **records);
        if (room &&
            path_format(&(*records)[*count].file, NULL, "%s/%s", folder.text, entry->d_name) == MACH_OK)
            *count += read_record(&(*records)[*count]);
    }
    closedir(dir);
    if (room && *count) qsort(*records, *count, sizeof **records, compare_ports);
    return room ? MACH_OK : FAIL_MEMORY(err);
}

bool registry_is_alive(const server_record *record) {
    return read_record(&(server_record){.file = record->file});
}

void registry_await_end(const server_record *record) {
    int file = open(record->file.text, O_RDONLY | O_CLOEXEC);
    if (file < 0) return;
    fcntl(file, F_SETLKW, &(struct flock){.l_type = F_RDLCK, .l_whence = SEEK_SET});
    close(file);
}
