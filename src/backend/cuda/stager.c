/* Copying experts to the GPU ahead of a prefill. A wait is for what its event held when the wait was
 * enqueued, so two events serve every layer. */
#include "backend/cuda/stager.h"

mach_status stager_open(expert_stager *s, const device_model *m, const device_queue *q, mach_err *err) {
    *s = (expert_stager){.model = m, .kernels = q->stream, .layer = -1};
    if (!m->staging) return MACH_OK;
    TRY(device_check(cudaStreamCreateWithFlags(&s->copies, cudaStreamNonBlocking), "start", err));
    TRY(device_event_open(&s->released, err));
    return device_event_open(&s->filled, err);
}

void stager_close(expert_stager *s) {
    if (!s->copies) return;
    cudaStreamSynchronize(s->copies);
    if (s->filled) cudaEventDestroy(s->filled);
    if (s->released) cudaEventDestroy(s->released);
    cudaStreamDestroy(s->copies);
}

/* Copies the first pinned layer from `layer` on, once the kernels so far have ended. */
static void stage_next(expert_stager *s, int layer) {
    const pinned_weights *pinned = &s->model->pinned;
    while (layer < s->end_layer && !pinned->experts[layer]) layer++;
    s->layer = layer < s->end_layer ? layer : -1;
    if (s->layer < 0) return;
    cudaEventRecord(s->released, s->kernels);
    cudaStreamWaitEvent(s->copies, s->released, 0);
    cudaMemcpyAsync(s->model->staging, pinned->experts[layer], pinned->sizes->expert_bytes[layer],
                    cudaMemcpyHostToDevice, s->copies);
    cudaEventRecord(s->filled, s->copies);
}

void stager_begin(expert_stager *s, const step *st, bool use_graph) {
    const model_config *c = s->model->config;
    const bool pays = s->copies && !use_graph && !st->draft && staging_pays(c, st->rows);
    s->end_layer = !pays ? 0 : st->output_count ? c->layers : c->layers - 1; /* only outputs need the last */
    stage_next(s, 0);
}

device_mlp stager_acquire(expert_stager *s, const device_sublayer *l) {
    device_mlp experts = l->routed;
    if (l->host->layer != s->layer) return experts;
    cudaStreamWaitEvent(s->kernels, s->filled, 0);
    device_matrix *const stacks[] = {&experts.gate, &experts.up, &experts.down};
    for (size_t i = 0; i < COUNT_OF(stacks); i++)
        stacks[i]->data = s->model->staging + (stacks[i]->data - s->model->pinned.experts[s->layer]);
    return experts;
}

void stager_release(expert_stager *s, const device_sublayer *l) {
    if (l->host->layer == s->layer) stage_next(s, s->layer + 1);
}
