/* What libFuzzer's targets share. Each runs in a temporary folder that holds a copy of the tiny pack, which
 * run.py provides. */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/number.h"
#include "text/tokenizer.h"

#define FUZZ_PACK "pack"

typedef struct fuzz_bytes {
    const char *data;
    size_t size;
} fuzz_bytes;

/* Each target defines this. */
void fuzz_one(fuzz_bytes input);

#define REQUIRE(holds) ((holds) ? (void)0 : fuzz_fail(#holds, __FILE__, __LINE__))
_Noreturn void fuzz_fail(const char *condition, const char *file, int line);

/* Takes the input's next part, which ends at a NUL or with the input. */
fuzz_bytes fuzz_take(fuzz_bytes *input);

/* Takes a number below `count` from the input's first byte, counting from '0'. */
size_t fuzz_choose(fuzz_bytes *input, size_t count);

bool fuzz_is_json(const char *text, size_t size);
void fuzz_write(const char *name, fuzz_bytes contents);
void fuzz_write_safetensors(const char *name, fuzz_bytes header, fuzz_bytes data);

const tokenizer *fuzz_tokenizer(void); /* the pack's */
