/* Where a model's scratch lies. */
#pragma once

#include "backend/cuda/model.h"

/* Fills m->work. The matrices' shapes must be known. */
void workspace_carve(device_model *m, device_arena *arena);

/* What each further output of a step adds, at most. */
size_t workspace_output_bytes(const device_model *m);
