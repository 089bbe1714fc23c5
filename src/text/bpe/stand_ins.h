/* Makes PCRE2 classify characters as the regular expressions of the `tokenizers` library do. */
#pragma once

#include "base/buffer.h"

/* Returns the text to match in place of valid UTF-8 `text`, with the same offsets: `text` itself, or a copy
 * in `scratch` where each disputed character has made way for one of the right class. NULL when out of
 * memory. */
const char *stand_ins_apply(const char *text, size_t size, buffer *scratch);
