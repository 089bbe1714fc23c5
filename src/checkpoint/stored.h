/* The weights in a model's folder. Faults follow fault.h. */
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/folder.h"

#define HEAD_NAME "lm_head.weight"
#define EMBEDDING_NAME "embed_tokens.weight"

/* What precedes "layers." in the names of an open model's tensors. */
const char *stored_prefix(const folder *f);

/* Says what is wrong if it is no folder, lacks config.json, or holds a format that Mach does not read. */
void stored_check_folder(folder *f);

/* The views last until the folder closes. Returns how the weights are stored, for people. */
const char *stored_read(folder *f, const model_plan *plan, weights *out);
void stored_read_draft(folder *f, const model_plan *plan, draft_weights *out); /* as draft_assemble */
