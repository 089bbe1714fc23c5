/* The vision tower of the CPU back ends. */
#pragma once

#include "backend/tower.h"

mach_status cpu_open_tower(backend *b, const vision_weights *v, int patches, tower **out, mach_error *err);
