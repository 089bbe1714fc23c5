/* Which draft model a command line means. */
#pragma once

#include "base/file.h"
#include "cli/options.h"

/* A draft's keys and values can halve the context. One that nobody asked for must leave an agent this much.
 */
enum { CONTEXT_BEFORE_SPEED = 65536 };

/* The repository id of the draft that is published for MODEL, or NULL. A copy of a model under another name
 * is known by its `config`, which may be NULL. */
const char *published_draft(const char *model, const model_config *config);

/* Puts the draft's folder in `directory` and returns its text, or returns NULL to go without. A draft that
 * was asked for and cannot be had gets one warning. */
const char *choose_draft(const cli_options *options, const char *model_folder, path *directory);
