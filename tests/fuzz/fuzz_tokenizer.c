/* A tokenizer.json, a NUL and a text. Without the first, the pack's tokenizer, which gives ASCII back whole.
 */
#include "fuzz.h"

static void encode(const tokenizer *t, fuzz_bytes text, buffer *spelled) {
    token_list tokens = {0};
    if (tokenizer_encode(t, text.data, text.size, NULL, &tokens, NULL) != MACH_OK) tokens.count = 0;
    for (size_t i = 0; i < tokens.count; i++) {
        REQUIRE(tokens.ids[i] >= 0 && tokens.ids[i] < tokenizer_size(t));
        size_t size;
        const char *bytes = tokenizer_bytes(t, tokens.ids[i], &size);
        buffer_append(spelled, bytes, size);
    }
    free(tokens.ids);
}

static bool is_ascii(fuzz_bytes text) {
    for (size_t i = 0; i < text.size; i++)
        if (text.data[i] & 0x80) return false;
    return true;
}

void fuzz_one(fuzz_bytes input) {
    fuzz_bytes description = fuzz_take(&input);
    buffer spelled = {0};
    if (description.size) {
        tokenizer *t = NULL;
        fuzz_write("tokenizer.json", description);
        if (tokenizer_open(".", &t, NULL) == MACH_OK) encode(t, input, &spelled);
        tokenizer_close(t);
    } else if (input.size) {
        encode(fuzz_tokenizer(), input, &spelled);
        if (is_ascii(input))
            REQUIRE(spelled.size == input.size && !memcmp(spelled.data, input.data, input.size));
    }
    buffer_free(&spelled);
}
