/* Routing in the persistent kernel. Every block with experts repeats it, with a warp for each row, and then
 * lists its own tasks. */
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

/* The last warps route, since the first may still be posting. */
DEVICE void route(const Schedule &s) {
    const int row = WARPS - 1 - warp_index();
    if (row < s.args.rows) choose_experts(s, row);
}

static_assert(MAX_PAIRS == 2 * WARP && UNGROUPED_ROWS * MAX_TOP_K <= WARP);

/* Which group each pair is in. A lane has two pairs, a warp apart, and a mask has a bit for each pair. */
struct Groups {
    int count;
    int of_pair[2] = {lane_index(), WARP + lane_index()};
    int place[2] = {}; /* in the group */
    int size[2] = {1, 1};

    /* Every pair starts in a group of its own. */
    DEVICE explicit Groups(int pairs) : count(pairs) {}

    DEVICE static uint64_t mask_of(bool first, bool second) {
        return __ballot_sync(ALL_LANES, first) | (uint64_t)__ballot_sync(ALL_LANES, second) << WARP;
    }
    DEVICE static int count_before(uint64_t mask, int pair) {
        return __popcll(mask & ((1ULL << pair) - 1));
    }

    /* Joins the pairs of each expert, up to `max_size`, which is a power of two. */
    DEVICE void join(int max_size) {
        const uint64_t present = ~0ULL >> (MAX_PAIRS - count);
        const int experts[] = {expert_at(min(of_pair[0], count - 1)), expert_at(min(of_pair[1], count - 1))};
        uint64_t alike[] = {present, present};
        UNROLL for (int bit = 1; bit < CHUNK; bit *= 2) {
            const uint64_t set = mask_of(experts[0] & bit, experts[1] & bit);
            UNROLL for (int i = 0; i < 2; i++) alike[i] &= experts[i] & bit ? set : ~set;
        }
        UNROLL for (int i = 0; i < 2; i++) {
            const int earlier = count_before(alike[i], of_pair[i]);
            NO_UNROLL for (int k = earlier & -max_size; k > 0; k--) alike[i] &= alike[i] - 1;
            place[i] = earlier & (max_size - 1), size[i] = min(__popcll(alike[i]), max_size);
        }
        const uint64_t leaders = mask_of(place[0] == 0, place[1] == 0) & present;
        UNROLL for (int i = 0; i < 2; i++) of_pair[i] = __popcll(leaders & (alike[i] - 1) & ~alike[i]);
        count = __popcll(leaders);
    }
};

/* The blocks share the groups' strips evenly. But a second group costs a block about a round, so it may take
 * that much more to keep to one. */
template <bool MANY> DEVICE void list_routed_tasks(const Schedule &s, int matrix, Task *tasks) {
    const Job &job = s.jobs[matrix];
    const int pairs = s.args.rows * s.args.top_k;
    Groups groups(pairs);
    if (MANY) groups.join(job.group);

    const int strips = s.args.matrices[matrix].strips;
    auto ceil_div = [](int a, int b) { return quotient(a + b - 1, b); };
    const int even = ceil_div(groups.count * strips, job.blocks),
              apart = ceil_div(strips, max(quotient(job.blocks, groups.count), 1));
    const bool keeps_apart = groups.count <= job.blocks && apart <= even + job.round_strips;
    const int block_strips = keeps_apart ? apart : even,
              group_strips = keeps_apart ? ceil_div(strips, apart) * apart : strips,
              begin = (block_index(s) - job.first_block) * block_strips;
    UNROLL for (int i = 0; i < (MANY ? 2 : 1); i++) {
        const int pair = i * WARP + lane_index(), index = groups.of_pair[i] - quotient(begin, group_strips);
        const int first = begin - groups.of_pair[i] * group_strips, end = min(first + block_strips, strips);
        if (pair >= pairs || index < 0 || end <= 0) continue;
        Task &task = tasks[index];
        task.pairs[groups.place[i]] = pair, task.rows[groups.place[i]] = quotient(pair, s.args.top_k);
        if (groups.place[i] == 0)
            task.first_strip = max(first, 0), task.end_strip = end, task.count = groups.size[i];
    }
}

/* These have no strips. They only make the inputs of the shared expert's down matrix, for the mailbox. */
DEVICE void list_shared_tasks(const Schedule &s, Task *tasks) {
    const int size = min(WARPS >> s.jobs[W_SHARED_DOWN].chunk_bits, MAX_GROUP), row = lane_index();
    if (!s.args.matrices[W_SHARED_DOWN].m || row >= s.args.rows) return;
    Task &task = tasks[row >> log2_of_count(size)];
    task.pairs[row & (size - 1)] = row;
    if ((row & (size - 1)) == 0) task.count = min(s.args.rows - row, size);
}

/* Two warps do it, which have no codebook to load. Unless pairs are grouped, they need not await the routing.
 */
template <bool MANY> DEVICE void list_tasks(const Schedule &s) {
    if (MANY) __syncthreads();
    if (warp_index() / 2 != CODEBOOK_THREADS / WARP / 2) return;
    const bool down = warp_index() % 2;
    Task *const tasks = shared().tasks + down * UP_TASKS;
    if (lane_index() < (down ? DOWN_TASKS : UP_TASKS)) tasks[lane_index()] = {};
    __syncwarp();
    if (block_index(s) < (down ? s.down_blocks : s.up_blocks))
        list_routed_tasks<MANY>(s, down ? W_DOWN : up_matrix(s), tasks);
    else if (down && block_index(s) == (int)gridDim.x - 1)
        list_shared_tasks(s, tasks);
}

} // namespace
