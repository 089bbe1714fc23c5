/* From a part of a message to an image's bytes. What a request says of their type is ignored, since it is
 * often wrong. */
#include "server/images.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "base/platform.h"
#include "server/fetch.h"

bool is_image(field part) {
    return strstr(field_word(field_member(part, "type")), "image") != NULL;
}

/* Of the standard alphabet or the one for URLs; else -1. */
static int base64_digit(int c) {
    if (c >= 'A' && c <= 'Z') return c - 'A';
    if (c >= 'a' && c <= 'z') return c - 'a' + 26;
    if (c >= '0' && c <= '9') return c - '0' + 52;
    return c == '+' || c == '-' ? 62 : c == '/' || c == '_' ? 63 : -1;
}

/* The next byte of a URL's text, in which any may be spelled %XX. */
static int next_byte(const char **text) {
    const unsigned char *c = (const unsigned char *)(*text)++;
    if (*c != '%' || !isxdigit(c[1]) || !isxdigit(c[2])) return *c;
    *text += 2;
    return (int)strtol((char[]){(char)c[1], (char)c[2], 0}, NULL, 16);
}

/* Blanks and line breaks may stand anywhere, and padding is optional. `text` ends with a NUL at `end`. */
static mach_status decode_text(const char *text, const char *end, bool base64, buffer *out, mach_error *err) {
    if (!array_reserve(&out->data, &out->capacity, (size_t)(end - text) + 1, 1)) return FAIL_MEMORY(err);
    uint32_t bits = 0;
    for (int held = 0; text < end;) {
        int byte = next_byte(&text), digit = base64 ? base64_digit(byte) : byte, width = base64 ? 6 : 8;
        if (digit < 0 && byte != '=' && !isspace(byte))
            return FAIL(err, MACH_ERR_ARGUMENT, "is not valid base64");
        if (byte == '=' && base64) held = 0;
        if (digit < 0) continue;
        bits = bits << width | (uint32_t)digit;
        if ((held += width) >= 8) out->data[out->size++] = (char)(bits >> (held -= 8));
    }
    return MACH_OK;
}

static mach_status download(const char *url, const conversation *c, buffer *out, mach_error *err) {
    if (c->fetch_deadline) return fetch_url(url, c->fetch_deadline - platform_seconds(), out, err);
    return FAIL(err, MACH_ERR_ARGUMENT,
                "is remote; send it as a data: URL, or start the server with --allow-remote-images");
}

/* Some clients put a whole data: URL where base64 belongs, and some bare base64 where a URL does. A dot
 * tells a file's name from that. */
static mach_status read_bytes(field source, const conversation *c, buffer *out, mach_error *err) {
    size_t size;
    const char *text = field_text(source, &size), *end = text + size;
    text += strspn(text, " \t\r\n");
    if (strncasecmp(text, "http://", 7) == 0 || strncasecmp(text, "https://", 8) == 0)
        return download(text, c, out, err);
    if (!strpbrk(text, ":.")) return decode_text(text, end, true, out, err);
    const char *comma = strchr(text, ',');
    if (strncasecmp(text, "data:", 5) != 0 || !comma)
        return FAIL(err, MACH_ERR_ARGUMENT, "needs a URL of the form data:image/png;base64,...");
    return decode_text(comma + 1, end, comma - text >= 6 && strncasecmp(comma - 6, "base64", 6) == 0, out,
                       err);
}

mach_status read_image(field part, conversation *c, mach_error *err) {
    if (prompt_is_overfull(c)) return MACH_OK;
    field holder = field_within(field_within(part, "image_url"), "source");
    field source = field_within(field_within(holder, "url"), "data");
    if (!field_is(source, json_type_string))
        return FAIL(err, MACH_ERR_ARGUMENT, "has no data and no URL; this server stores no files");
    buffer file = {0};
    mach_status status = read_bytes(source, c, &file, err);
    if (status == MACH_OK) status = prompt_add_image(c, file.data, file.size, err);
    buffer_free(&file);
    return status;
}
