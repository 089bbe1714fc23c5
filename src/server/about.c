/* What the server says about itself: /v1/models, /v1/capabilities and /health. */
#include "server/endpoints.h"
#include "server/openai.h"

/* Clients look for the context length under either name. */
static void write_model(exchange *x) {
    int context = engine_context(x->service->model->engine);
    buffer_puts(&x->out, "{\"id\":");
    json_quote_text(&x->out, x->service->model_id);
    buffer_printf(&x->out,
                  ",\"object\":\"model\",\"created\":%lld,\"owned_by\":\"mach\",\"context_length\":%d,"
                  "\"max_model_len\":%d}",
                  x->service->started, context, context);
}

static mach_status list_models(exchange *x, field body) {
    (void)body;
    buffer_puts(&x->out, "{\"object\":\"list\",\"data\":[");
    write_model(x);
    buffer_puts(&x->out, "]}\n");
    return MACH_OK;
}

static mach_status show_model(exchange *x, field body) {
    if (!*x->operand) return list_models(x, body);
    if (strcmp(x->operand, x->service->model_id) != 0) {
        x->error.code = "model_not_found";
        return FAIL(&x->error.cause, MACH_ERR_NOT_FOUND, "this server has one model, named %s",
                    x->service->model_id);
    }
    write_model(x);
    buffer_puts(&x->out, "\n");
    return MACH_OK;
}

static void write_member(buffer *out, const char *name, const char *text) {
    buffer_printf(out, "\"%s\":", name);
    json_quote_text(out, text);
    buffer_puts(out, ",");
}

static mach_status show_capabilities(exchange *x, field body) {
    (void)body;
    const mach_model *m = x->service->model;
    const backend *b = engine_backend(m->engine);
    buffer *out = &x->out;
    buffer_puts(out, "{");
    write_member(out, "version", mach_version());
    write_member(out, "model", x->service->model_id);
    write_member(out, "architecture", b->weights->config.architecture);
    write_member(out, "packing", checkpoint_packing(m->checkpoint));
    buffer_puts(out, "\"serving\":{");
    write_member(out, "device", b->device);
    write_member(out, "decode_path", b->description);
    const char *chat = m->format.compiled ? "true" : "false";
    buffer_printf(out,
                  "\"context_length\":%d,\"max_streams\":%d,\"chat\":%s,\"reasoning\":%s,\"tools\":%s,"
                  "\"vision\":false}}\n",
                  engine_context(m->engine), engine_max_streams(m->engine), chat,
                  m->think_open >= 0 ? "true" : "false", chat);
    return MACH_OK;
}

static mach_status show_health(exchange *x, field body) {
    (void)body;
    mach_status status = engine_health(x->service->model->engine, &x->error.cause);
    if (status == MACH_OK)
        buffer_puts(&x->out, "{\"status\":\"ok\"}\n");
    else
        x->error.http_status = 503;
    return status;
}

const endpoint models_endpoint = {.begin = list_models, .write_error = openai_write_error};
const endpoint model_endpoint = {.begin = show_model, .write_error = openai_write_error};
const endpoint capabilities_endpoint = {.begin = show_capabilities, .write_error = openai_write_error};
const endpoint health_endpoint = {.begin = show_health, .write_error = openai_write_error};
