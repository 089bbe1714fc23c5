/* libFuzzer's entry point, and what its targets share. */
#include "fuzz.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    log_set_level(LOG_ERROR);
    fuzz_one((fuzz_bytes){(const char *)data, size});
    return 0;
}

void fuzz_fail(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: expected %s\n", file, line, condition);
    abort();
}

fuzz_bytes fuzz_take(fuzz_bytes *input) {
    fuzz_bytes part = {input->data, strnlen(input->data, input->size)};
    size_t taken = MIN(part.size + 1, input->size);
    *input = (fuzz_bytes){input->data + taken, input->size - taken};
    return part;
}

size_t fuzz_choose(fuzz_bytes *input, size_t count) {
    if (!input->size) return 0;
    input->size--;
    return (uint8_t)(*input->data++ - '0') % count;
}

bool fuzz_is_json(const char *text, size_t size) {
    json_object *value;
    if (json_parse(text, size, &value, NULL) != MACH_OK) return false;
    json_object_put(value);
    return true;
}

/* file_write would wait for the disk each time. */
static void write_parts(const char *name, const fuzz_bytes *parts, size_t count) {
    unlink(name);
    int file = open(name, O_WRONLY | O_CREAT, 0600);
    REQUIRE(file >= 0);
    for (size_t i = 0; i < count; i++)
        REQUIRE(file_append(file, name, parts[i].data, parts[i].size, NULL) == MACH_OK);
    close(file);
}

void fuzz_write(const char *name, fuzz_bytes contents) {
    write_parts(name, &contents, 1);
}

void fuzz_write_safetensors(const char *name, fuzz_bytes header, fuzz_bytes data) {
    uint64_t size = header.size;
    write_parts(name, (fuzz_bytes[]){{(const char *)&size, sizeof size}, header, data}, 3);
}

const tokenizer *fuzz_tokenizer(void) {
    static tokenizer *t;
    if (!t) REQUIRE(tokenizer_open(FUZZ_PACK, &t, NULL) == MACH_OK);
    return t;
}
