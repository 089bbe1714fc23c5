/* What Studio keeps for its page: settings.json, and chats/ID.json for each conversation. Each is an object
 * with a "version", and is replaced whole or not at all. One that is damaged, or is from a later version, is
 * never written over. Any thread may call these. */
#pragma once

#include "base/file.h"
#include "base/json.h"

enum { MAX_DOCUMENT_BYTES = 32 << 20 };

/* Sets the members of `changes`, which may be NULL, and appends all the settings. A damaged file is
 * renamed, so that only this call fails for it. */
mach_status settings_update(const char *folder, json_object *changes, buffer *out, mach_error *err);

/* Appends an array with each chat's id, title and time, or its error. */
mach_status chats_list(const char *folder, buffer *out, mach_error *err);

mach_status chat_read(const char *folder, const char *id, buffer *out, mach_error *err);

/* The chat's "revision" must be one more than the stored one's, or else another window has changed that, and
 * this fails with MACH_ERR_BUSY. */
mach_status chat_write(const char *folder, const char *id, json_object *chat, mach_error *err);

mach_status chat_remove(const char *folder, const char *id, mach_error *err);
