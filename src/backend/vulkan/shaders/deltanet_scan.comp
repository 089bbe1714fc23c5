// The second of DeltaNet's three shaders for long spans: the recurrence. Heads alone would not fill a GPU, so
// the grid's z is a run of SCAN_COLUMNS columns. A workgroup loads the next SLOTS tokens while it takes
// these.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

ARGUMENTS(deltanet_args);

const uint SLOTS = 16;

#include "deltanet.glsl"

const uint LOADS = (SLOTS * PREPARED_QUADS + 4 * SCAN_COLUMNS - 1) / (4 * SCAN_COLUMNS);

vec4 next[LOADS];

// Past the span's end, its last quad repeats.
void load_slots(uint first) {
    UNROLLED (k, LOADS)
        next[k] = load_vec4(prepared_at(0), min(first * PREPARED_QUADS + k * THREADS + THREAD,
                                                span.rows * PREPARED_QUADS - 1));
}

void main() {
    begin_head();
    state_column column = load_column(gl_WorkGroupID.z * SCAN_COLUMNS + THREAD / 4);
    load_slots(0);
    ROLLED (uint first = 0; first < span.rows; first += SLOTS) {
        barrier();
        UNROLLED (k, LOADS)
            if (k * THREADS + THREAD < SLOTS * PREPARED_QUADS) prepared[k * THREADS + THREAD] = next[k];
        barrier();
        load_slots(first + SLOTS);
        uint t = 0, count = min(SLOTS, span.rows - first);
        ROLLED (; t + 4 <= count; t += 4) { // so that one token's end overlaps the next's start
            vec4 o;
            UNROLLED (i, 4) o[i] = delta_rule(t + i, column);
            store_float(mixer_out_at(first + t + THREAD % 4), column.index, o[THREAD % 4]);
        }
        ROLLED (; t < count; t++) {
            float o = delta_rule(t, column);
            if (THREAD % 4 == 0) store_float(mixer_out_at(first + t), column.index, o);
        }
    }
    if (!verifies()) store_column(column);
}
