/* The order of a step's operations. */
#include "backend/decoder.h"

static mach_status check_size(const backend *b, const step *s, mach_err *err) {
    if (s->rows < 1 || s->rows > b->max_rows || s->span_count > b->max_outputs ||
        s->output_count > b->max_outputs)
        return FAIL(err, MACH_ERR_ARGUMENT,
                    "a step has %d rows, %d spans and %d outputs; %s takes 1 to %d rows and %d of the others",
                    s->rows, s->span_count, s->output_count, b->device.type->name, b->max_rows,
                    b->max_outputs);
    return MACH_OK;
}

mach_status decoder_forward(backend *b, const step *s, step_watch watch, mach_err *err) {
    const weights *w = step_decoder(b, s);
    const draft_weights *reader = s->draft ? NULL : b->draft; /* of this step's hidden states */
    TRY(check_size(b, s, err));
    decoder_begin(b, s);
    for (int i = 0, aux = 0; i < w->sublayer_count; i++) {
        const sublayer *now = &w->sublayers[i];
        b->ops->run(b, now);
        const bool last = i + 1 == w->sublayer_count;
        if (!last && now[1].layer == now->layer) continue;
        if (reader && aux < reader->aux_count && reader->aux_layers[aux] == now->layer)
            b->ops->save_aux_hidden(b, aux++);
        if (!last && watch.stop && watch.stop(watch.self, (double)now[1].layer / w->config.layers))
            return FAIL(err, MACH_ERR_CANCELLED, "the step was cancelled");
    }
    b->ops->logits(b);
    return MACH_OK;
}
