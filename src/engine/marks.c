/* Chooses among a prompt's boundaries: all near its end, and ever fewer before. */
#include "engine/marks.h"

/* A long run of text with no boundary gets marks this far from the prompt's end, for prompts that differ only
 * there, such as questions about one document. */
static const int FILL_DISTANCES[] = {65536, 8192, 1024, 128};

/* The index of the first mark that is not after `position`. */
static int index_of(const marks *m, int position) {
    int i = 0;
    while (i < m->count && m->items[i].position > position) i++;
    return i;
}

bool marks_add(marks *m, mark added) {
    int i = index_of(m, added.position);
    if (i < m->count && m->items[i].position == added.position) {
        m->items[i].role = MAX(m->items[i].role, added.role);
        return true;
    }
    if (m->count == MAX_MARKS) return false;
    memmove(&m->items[i + 1], &m->items[i], (size_t)(m->count++ - i) * sizeof *m->items);
    m->items[i] = added;
    return true;
}

/* Where a prompt that parts at `position` could resume, as things stand. */
static int mark_before(const marks *m, int position, int start) {
    int i = index_of(m, position);
    return i < m->count ? m->items[i].position : start;
}

static void plan_spares(marks *m, const engine_request *r, int start) {
    int end = r->prompt_count;
    for (int i = 0; i < r->boundary_count; i++) {
        int position = r->boundaries[i].position,
            after = i + 1 < r->boundary_count ? r->boundaries[i + 1].position : end;
        if (worth_a_snapshot(mark_before(m, position, start), position, after, end))
            marks_add(m, (mark){position, SNAPSHOT_SPARE});
    }
    for (size_t i = 0; i < COUNT_OF(FILL_DISTANCES); i++) {
        int distance = FILL_DISTANCES[i], position = end - distance;
        if (position - mark_before(m, position, start) >= 3 * distance)
            marks_add(m, (mark){position, SNAPSHOT_SPARE});
    }
}

/* A prompt's last token must be computed to get its logits, so a retry resumes just before it. So does a next
 * turn in which that token has merged with the reply's first. */
void marks_plan(marks *m, const engine_request *r, int start, bool spares) {
    m->count = 0;
    for (int tip = MAX(r->prompt_count - 1, start + 1); tip <= r->prompt_count; tip++)
        marks_add(m, (mark){tip, SNAPSHOT_TIP});
    for (int i = 0; i < r->boundary_count; i++) {
        boundary b = r->boundaries[i];
        if (b.lasting && b.position > start && b.position >= LEAST_GAIN)
            marks_add(m, (mark){b.position, SNAPSHOT_LASTING});
    }
    if (spares) plan_spares(m, r, start);
}
