/* A model folder, opened: a Mach-1 pack or a plain checkpoint. Read-only once open, so any thread may use it.
 */
#pragma once

#include "base/buffer.h"
#include "checkpoint/file_list.h"
#include "checkpoint/vision.h"
#include "checkpoint/weights.h"

typedef struct checkpoint checkpoint;

enum { MAX_END_TOKENS = 16 };

/* What generation_config.json advises; neutral where it is silent. */
typedef struct generation_defaults {
    float temperature;
    int top_k;
    float top_p;
    float min_p;
    float repetition_penalty;
    float presence_penalty;
    float frequency_penalty;
    int end_count;
    int32_t end_tokens[MAX_END_TOKENS]; /* from that file and config.json */
} generation_defaults;

/* Maps and validates the files. It is quick, since it reads a large tensor only to decompress, realign or
 * convert it, or to compare a tied head with the embedding. */
mach_status checkpoint_open(const char *directory, checkpoint **out, mach_err *err);

/* What its settings tell of a model whose weights need not be there. */
typedef struct model_preview {
    model_config config;
    const char *packing; /* for people */
    bool packed;
    mach_err vision_fault; /* as from checkpoint_vision */
} model_preview;

/* Reads only the JSON files that say what a model is: enough to refuse it before its weights are there. */
mach_status checkpoint_preview(const char *directory, model_preview *out, mach_err *err);

/* Adds the full paths of the files that decide what a model or a draft computes: its settings and weights. */
mach_status checkpoint_list_files(const char *directory, file_list *out, mach_err *err);

/* A hash of those files' identities and times, which any change to one of them alters. */
uint64_t checkpoint_stamp(const char *directory);

/* Each is empty if the model has none. */
typedef struct chat_templates {
    buffer standard;
    buffer tool_use;
} chat_templates;

/* From a file of Jinja, or from JSON that has a `chat_template`. Free them even after a failure. */
mach_status chat_templates_read(const char *file, chat_templates *out, mach_err *err);
void chat_templates_free(chat_templates *t);

/* Also sets `*tokenizer_config` to that file or to NULL. The caller releases all, even after a failure. */
struct json_object;
mach_status checkpoint_chat_templates(const char *directory, struct json_object **tokenizer_config,
                                      chat_templates *out, mach_err *err);

typedef enum {
    SYNTHETIC_PUBLISHED,   /* a pack in the published layout, with 1.5-bit experts */
    SYNTHETIC_OFF_LATTICE, /* the same, but no integer lattice fits its codebooks */
    SYNTHETIC_CONVERTED,   /* a converted pack, with 4-bit experts */
    SYNTHETIC_PLAIN,       /* BF16 */
} synthetic_format;

/* Seeded random weights, made in memory. Zero keeps a size of the published 35B geometry. */
typedef struct synthetic_options {
    const char *config; /* the text of a config.json, in place of that geometry; or NULL */
    int layers;
    int experts;
    int vocab;
    synthetic_format format;
} synthetic_options;
mach_status checkpoint_synthesize(const synthetic_options *options, checkpoint **out, mach_err *err);

void checkpoint_close(checkpoint *c);

/* All borrowed until the checkpoint closes. */
const weights *checkpoint_weights(const checkpoint *c);
const generation_defaults *checkpoint_defaults(const checkpoint *c);
const struct folder *checkpoint_files(const checkpoint *c); /* see folder.h; of a stored model */
const char *checkpoint_packing(const checkpoint *c);        /* for people: "Mach-1 pack", "BF16" */

bool checkpoint_is_packed(const checkpoint *c);

/* Fails with MACH_ERR_NOT_FOUND if the model has no vision tower, or else with what is wrong with it. Neither
 * keeps the model from reading text. */
mach_status checkpoint_vision(const checkpoint *c, const vision_weights **out, mach_err *err);

/* The same, but it also fails if a tokenizer of this size lacks the tokens that stand for an image. */
mach_status checkpoint_vision_for_tokenizer(const checkpoint *c, int tokenizer_size,
                                            const vision_weights **out, mach_err *err);
