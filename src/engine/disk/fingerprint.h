/* A digest of all that decides the bits of a block, apart from the tokens: the model's files, the device, and
 * the code that computes on it. Nobody has to remember to change it. */
#pragma once

#include "backend/backend.h"
#include "engine/disk/digest.h"

/* Reads every .safetensors and .json file under the folder. */
mach_status fingerprint_make(const backend *b, const char *model_folder, digest *out, mach_error *err);
