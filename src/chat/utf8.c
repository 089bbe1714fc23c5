/* Bytes that arrive in pieces, turned into whole, valid UTF-8. */
#include "chat/utf8.h"

#include <string.h>

/* The size of the character that `lead` starts, or 0 if it starts none. */
static int character_size(uint8_t lead) {
    if (lead < 0x80) return 1;
    if (lead < 0xC2 || lead > 0xF4) return 0;
    return 2 + (lead >= 0xE0) + (lead >= 0xF0);
}

/* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
static bool continues(const utf8_decoder *d, uint8_t byte) {
    switch (d->size == 1 ? d->bytes[0] : 0) {
    case 0xE0: return byte >= 0xA0 && byte <= 0xBF;
    case 0xED: return byte >= 0x80 && byte <= 0x9F;
    case 0xF0: return byte >= 0x90 && byte <= 0xBF;
    case 0xF4: return byte >= 0x80 && byte <= 0x8F;
    default: return byte >= 0x80 && byte <= 0xBF;
    }
}

static size_t drain(utf8_decoder *d, char *out) {
    static const utf8_decoder replacement = {{0xEF, 0xBF, 0xBD}, 3};
    if (!d->size) return 0;
    utf8_decoder whole = d->size == character_size(d->bytes[0]) ? *d : replacement;
    memcpy(out, whole.bytes, whole.size);
    d->size = 0;
    return whole.size;
}

size_t utf8_push(utf8_decoder *d, char byte, char out[UTF8_MAX_OUTPUT]) {
    size_t size = continues(d, (uint8_t)byte) ? 0 : drain(d, out);
    d->bytes[d->size++] = (uint8_t)byte;
    return d->size < character_size(d->bytes[0]) ? size : size + drain(d, out + size);
}

size_t utf8_flush(utf8_decoder *d, char out[UTF8_MAX_OUTPUT]) {
    return drain(d, out);
}
