/* From a text file, however an editor saved it, to windows of tokens. */
#include "convert/corpus.h"

#include <stdlib.h>

#include "base/file.h"
#include "text/unicode.h"

#define NOT_TEXT "%s is not text in UTF-8 or UTF-16, from byte %zu on; save it as UTF-8"

static int32_t unit_at(mapping file, size_t at, bool big) {
    return at + 1 < file.size ? file.data[at + !big] << 8 | file.data[at + big] : 0;
}

static mach_status utf16_decode(const char *name, mapping file, size_t at, bool big, buffer *out,
                                mach_error *err) {
    for (; at < file.size; at += 2) {
        int32_t c = unit_at(file, at, big), next = unit_at(file, at + 2, big);
        bool pair = (c & 0xFC00) == 0xD800 && (next & 0xFC00) == 0xDC00;
        if (c == 0 || (!pair && (c & 0xF800) == 0xD800))
            return FAIL(err, MACH_ERR_FORMAT, NOT_TEXT, name, at);
        utf8_append(out, pair ? 0x10000 + (c - 0xD800) * 1024 + next - 0xDC00 : c);
        if (pair) at += 2;
    }
    return MACH_OK;
}

/* Without its mark, UTF-16 shows by a first character below U+0100. */
static mach_status text_decode(const char *name, mapping file, buffer *out, mach_error *err) {
    if (file.size > MAX_TEXT_BYTES)
        return FAIL(err, MACH_ERR_FORMAT, "%s is larger than the limit of %d MiB; use a part of it", name,
                    MAX_TEXT_BYTES >> 20);
    for (int big = 0; big < 2; big++) {
        int32_t first = unit_at(file, 0, big);
        if (first == 0xFEFF || (first > 0 && first < 0x100))
            return utf16_decode(name, file, first == 0xFEFF ? 2 : 0, big, out, err);
    }
    const char *text = file.size ? (const char *)file.data : "";
    size_t mark = bytes_bom_size(text, file.size), valid = strnlen(text, utf8_valid_prefix(text, file.size));
    if (valid < file.size) return FAIL(err, MACH_ERR_FORMAT, NOT_TEXT, name, valid);
    buffer_append(out, text + mark, file.size - mark);
    return MACH_OK;
}

static void returns_drop(buffer *text) {
    size_t size = 0;
    for (size_t i = 0; i < text->size; i++)
        if (text->data[i] != '\r' || text->data[i + 1] != '\n') text->data[size++] = text->data[i];
    buffer_truncate(text, size);
}

static mach_status tokens_read(const char *name, const tokenizer *t, token_list *out, mach_error *err) {
    mapping file;
    TRY(file_map(name, &file, err));
    buffer text = {0};
    buffer_puts(&text, "");
    mach_status status = text_decode(name, file, &text, err);
    file_unmap(&file);
    if (status == MACH_OK && text.failed) status = FAIL_MEMORY(err);
    if (status == MACH_OK) {
        returns_drop(&text);
        status = tokenizer_encode(t, text.data, text.size, NULL, out, err);
    }
    buffer_free(&text);
    return status;
}

/* Each window starts with `begin`, unless that is -1. */
static mach_status windows_cut(const token_list *all, int32_t begin, int window, int most, corpus *out,
                               mach_error *err) {
    size_t lead = begin >= 0, body = (size_t)window - lead, there = CEIL_DIV(all->count, body);
    size_t taken = MIN(there, (size_t)CEIL_DIV(most, window));
    *out = (corpus){.ids = calloc(taken * (size_t)window, sizeof *out->ids), .window = window};
    if (!out->ids) return FAIL_MEMORY(err);
    for (size_t i = 0; i < taken; i++) {
        size_t first = i * there / taken * body, count = MIN(body, all->count - first);
        if (lead) out->ids[out->count++] = begin;
        memcpy(out->ids + out->count, all->ids + first, count * sizeof *out->ids);
        out->count += (int)count;
    }
    out->count = MIN(out->count, most);
    return MACH_OK;
}

mach_status corpus_read(const char *name, const tokenizer *t, int vocab, int window, int most, corpus *out,
                        mach_error *err) {
    token_list all = {0};
    *out = (corpus){0};
    mach_status status = tokens_read(name, t, &all, err);
    if (status == MACH_OK && all.count < 2)
        status = FAIL(err, MACH_ERR_FORMAT, "%s has fewer than two tokens; name a longer text", name);
    if (status == MACH_OK) status = windows_cut(&all, tokenizer_begin_token(t), window, most, out, err);
    free(all.ids);
    for (int i = 0; status == MACH_OK && i < out->count; i++)
        if (out->ids[i] >= vocab)
            status = FAIL(
                err, MACH_ERR_FORMAT,
                "%s has token %d, which the tokenizer knows and the model does not; are they one model's?",
                name, out->ids[i]);
    return status;
}
