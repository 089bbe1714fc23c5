// Ends one sublayer of the vision tower and begins the next. A workgroup is a row.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "row.glsl"

ARGUMENTS(layer_norm_args);

void main() {
    uint width = args.width;
    address stream = row_at(args.stream, gl_WorkGroupID.x, width);
    precise vec4 sum = vec4(0);
    UNROLLED (k, HELD) {
        row[k] =
            load_quad(stream, k, width) + load_quad(row_at(args.change, gl_WorkGroupID.x, width), k, width);
        sum += row[k];
    }
    float mean = reduce(sum_of(sum), false) / float(width);
    store_row(stream, width);
    UNROLLED (k, HELD) row[k] = quad(k) < width / 4 ? row[k] - mean : vec4(0);
    float scale = inversesqrt(mean_square(width) + args.epsilon);
    UNROLLED (k, HELD)
        row[k] = row[k] * scale * load_quad(args.weight, k, width) + load_quad(args.bias, k, width);
    store_row(row_at(args.normed, gl_WorkGroupID.x, width), width);
}
