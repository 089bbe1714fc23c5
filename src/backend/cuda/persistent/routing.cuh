/* Routing in the persistent kernel. Every block with experts repeats it, with a warp for each row. */
#pragma once

#include "backend/cuda/persistent/shared.cuh"

namespace {

DEVICE const uint4 *logits_of(const Schedule &s, int row) {
    return (const uint4 *)s.jobs[W_ROUTER].out + row * (s.args.matrices[W_ROUTER].m / 4);
}

DEVICE void choose_experts(const Schedule &s, int row) {
    const int lane = lane_index();
    const Piece logits[] = {receive_piece((const float *)logits_of(s, row), s.args.experts, lane)};
    const uint32_t key = top_k(logits, s.args.experts, s.args.top_k);
    if (lane < s.args.top_k) shared().topk_keys[row * s.args.top_k + lane] = key;
}

/* The first half of the routed blocks have the gate matrices, and the second up. */
DEVICE int up_matrix(const Schedule &s) {
    return block_index(s) < s.jobs[W_UP].first_block ? W_GATE : W_UP;
}

/* The block's `index`-th task on a routed matrix. */
DEVICE Task routed_task(const Schedule &s, int matrix, int index) {
    const Job &job = s.jobs[matrix];
    const unsigned begin = (block_index(s) - job.first_block) * job.block_strips,
                   pair = begin / job.pair_strips + index;
    const int first = begin - pair * job.pair_strips,
              end = min(first + job.block_strips, s.args.matrices[matrix].strips);
    if ((int)pair >= s.args.rows * s.args.top_k || end <= 0) return {};
    return {(uint16_t)max(first, 0), (uint16_t)end, (uint8_t)pair, (uint8_t)(pair / s.args.top_k), 1};
}

/* These have no strips. They only make the inputs of the shared expert's down matrix, for the mailbox. */
DEVICE Task shared_task(const Schedule &s, int index) {
    const int group = s.jobs[W_SHARED_DOWN].group, row = index * group;
    if (!s.args.matrices[W_SHARED_DOWN].m || row >= s.args.rows) return {};
    return {0, 0, (uint8_t)row, (uint8_t)row, (uint8_t)min(s.args.rows - row, group)};
}

DEVICE void list_task(const Schedule &s, int place) {
    const bool down = place >= UP_TASKS;
    const int index = place - down * UP_TASKS;
    Task task = {};
    if (block_index(s) < (down ? s.down_blocks : s.up_blocks))
        task = routed_task(s, down ? W_DOWN : up_matrix(s), index);
    else if (down && block_index(s) == (int)gridDim.x - 1)
        task = shared_task(s, index);
    if (lane_index() == 0) shared().tasks[place] = task;
}

/* The last warps route, since the first may still be posting. Those list the block's tasks meanwhile. */
DEVICE void route(const Schedule &s) {
    const int warp = warp_index(), row = WARPS - 1 - warp;
    if (warp < MAX_TASKS) list_task(s, warp);
    if (row < s.args.rows) choose_experts(s, row);
}

} // namespace
